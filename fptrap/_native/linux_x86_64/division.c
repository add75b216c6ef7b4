/* Integer division cannot be masked, so it is skipped: quotient 0 and remainder = dividend, as on
   aarch64. The code may still crash on that, so the location is written out first. */
#include "internal.h"

#include <unistd.h>

/* A loop that waits for a remainder to shrink never ends. This many skips take a few seconds. */
#define MOST_SKIPS 1000000
#define MOST_FRAMES 200

struct line {
    char text[1024];
    size_t length;
};

static void add(struct line *line, const char *text)
{
    for (; *text && line->length < sizeof line->text - 1; text++)
        line->text[line->length++] = (unsigned char)*text < ' ' || *text == 0x7f ? '?' : *text;
}

static void add_number(struct line *line, uintptr_t number, unsigned base)
{
    if (number >= base)
        add_number(line, number / base, base);
    add(line, (char[]){"0123456789abcdef"[number % base], 0});
}

static void add_name(struct line *line, PyObject *name)
{
    for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(name); index++) {
        Py_UCS4 letter = PyUnicode_READ_CHAR(name, index);
        add(line, (char[]){letter < 0x80 ? (char)letter : '?', 0});
    }
}

static void send_line(struct line *line)
{
    line->text[line->length++] = '\n';
    ssize_t unused = write(STDERR_FILENO, line->text, line->length);
    (void)unused;
}

/* The real test of user code needs Python; this one only has to serve if the process dies. */
static int looks_installed(PyCodeObject *code)
{
    struct line path = {0};
    add_name(&path, code->co_filename);
    return strstr(path.text, "-packages/") || strstr(path.text, "/lib/python3")
           || strstr(path.text, "<frozen");
}

static void add_python_line(struct line *line)
{
    PyThreadState *thread = PyGILState_GetThisThreadState();
    /* A worker's caller is most likely the opener, waiting for it. That one may have ended. */
    PyThreadState *alive = PyInterpreterState_ThreadHead(fp_process.interpreter);
    for (; !thread && alive; alive = PyThreadState_Next(alive))
        thread = alive == fp_process.opener ? alive : NULL;
    struct fp_place place;
    if (!thread || !fp_thread_place(thread, 0, &place))
        return;
    for (int depth = 1; depth < MOST_FRAMES && looks_installed(place.code); depth++)
        if (!fp_thread_place(thread, depth, &place))
            break;
    add(line, " at ");
    add_name(line, place.code->co_filename);
    add(line, ":");
    add_number(line, PyCode_Addr2Line(place.code, place.offset), 10);
    add(line, " in ");
    add_name(line, place.code->co_name);
}

static void announce(uintptr_t address)
{
    struct line line = {0};
    uintptr_t bias;
    const char *library = fp_library_at(address, &bias);
    add(&line, "fptrap: integer division refused by the CPU");
    add_python_line(&line);
    if (library) {
        const char *slash = strrchr(library, '/');
        add(&line, " (");
        add(&line, slash ? slash + 1 : library);
        add(&line, "+0x");
        add_number(&line, address - bias, 16);
        add(&line, ")");
    }
    send_line(&line);
}

static void copy_division_operands(const ucontext_t *context, const struct fp_x86 *instruction)
{
    struct fp_operation *operation = instruction->operation;
    uint64_t low = fp_general_register(context, 0), high = fp_general_register(context, 2);
    int bytes = operation->bytes, rm = instruction->rm;
    operation->is_signed = (instruction->reg & 7) == 7;
    memcpy(operation->reg, &low, 8);
    if (bytes > 1)
        memcpy(operation->reg + bytes, &high, 8);
    if (rm >= 0) {
        int second_byte = bytes == 1 && !instruction->rex && rm >= 4; /* ah, ch, dh, bh */
        uint64_t divisor = fp_general_register(context, rm - 4 * second_byte) >> 8 * second_byte;
        memcpy(operation->rm, &divisor, 8);
    }
    operation->has_rm = rm >= 0 || fp_read_memory(operation->rm, instruction->address, bytes);
}

static void set_results(greg_t *registers, int bytes)
{
    uint64_t dividend = registers[REG_RAX];
    if (bytes == 1) {
        registers[REG_RAX] = (dividend & ~0xffffUL) | (dividend & 0xff) << 8;
    } else if (bytes == 2) {
        registers[REG_RAX] = dividend & ~0xffffUL;
        registers[REG_RDX] = (registers[REG_RDX] & ~0xffffUL) | (dividend & 0xffff);
    } else {
        registers[REG_RAX] = 0;
        registers[REG_RDX] = bytes == 4 ? (uint32_t)dividend : dividend;
    }
}

int fp_skip_division(ucontext_t *context)
{
    greg_t *registers = context->uc_mcontext.gregs;
    struct fp_operation operation;
    struct fp_x86 instruction = {&operation};
    if (!fp_decode(context, &instruction) || operation.map != 0)
        return 0;
    if (fp_thread.skips == MOST_SKIPS) {
        struct line line = {0};
        add(&line, "fptrap: the division keeps repeating, so the program cannot go on");
        send_line(&line);
        return 0;
    }
    if (fp_thread.skips++ == 0) {
        announce(registers[REG_RIP]);
        struct fp_event *event = fp_begin_event(0, FP_INTEGER_DIVISION, registers[REG_RIP]);
        if (!event)
            return 0; /* A made-up quotient must never pass unreported. */
        copy_division_operands(context, &instruction);
        event->operation = operation;
        fp_unwind(event);
        fp_publish(event);
    }
    set_results(registers, operation.bytes);
    registers[REG_RIP] += instruction.size;
    return 1;
}
