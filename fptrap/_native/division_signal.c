/* Integer division where the trap sensor does not work. Nobody needs waking: the hooks that poll
   the flags find the event. Where the instruction cannot be skipped, or the thread runs no Python
   code, the line is printed and the signal takes its usual course. */
#include "divisions.h"

volatile int fp_has_skipped_divisions;

#ifdef _WIN32

void fp_catch_divisions(int open) {}
struct fp_event *fp_skipped_division(void) { return NULL; }
void fp_forget_division(void) {}

#else

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>

static struct sigaction theirs;
/* NULL while no watch is open. */
static PyThreadState *volatile opener;

/* Not thread-local: the trap sensor puts this library's share in glibc's scarce static block. */
static struct slot {
    _Atomic(PyThreadState *) owner;
    int skips;
    struct fp_event event;
} slots[64];

/* Signal-safe. This thread's slot; with `claim`, a free one will do. */
static struct slot *own_slot(int claim)
{
    PyThreadState *thread = PyGILState_GetThisThreadState();
    struct slot *end = slots + (thread ? sizeof slots / sizeof *slots : 0);
    for (struct slot *slot = slots; slot < end; slot++)
        if (slot->owner == thread)
            return slot;
    for (struct slot *slot = slots; claim && slot < end; slot++)
        if (atomic_compare_exchange_strong(&slot->owner, &(PyThreadState *){NULL}, thread))
            return slot;
    return NULL;
}

struct fp_event *fp_skipped_division(void)
{
    struct slot *slot = own_slot(0);
    return slot ? &slot->event : NULL;
}

void fp_forget_division(void)
{
    struct slot *slot = own_slot(0);
    slot->skips = 0;
    slot->owner = NULL;
}

#if FP_CAN_SKIP_DIVISION
/* Signal-safe. */
static int report(const struct fp_operation *operation, uintptr_t address)
{
    struct slot *slot = own_slot(0);
    struct fp_place place = {0};
    fp_announce_division(NULL, NULL, 0);
    fp_thread_place(slot->owner, 0, &place);
    slot->event = (struct fp_event){
        .cause = FP_INTEGER_DIVISION,
        .frame = place.frame,
        .offset = place.offset,
        .operation = *operation,
    };
    return fp_has_skipped_divisions = 1;
}
#endif

/* Signal-safe. Returns whether the program can go on. */
static int handle_division(void *context)
{
#if FP_CAN_SKIP_DIVISION
    struct slot *slot = own_slot(1);
    if (slot && fp_skip_division(context, &slot->skips, report))
        return 1;
    if (slot) /* valgrind, for one, does not say which instruction it was. */
        fp_forget_division();
#endif
    fp_announce_division(opener, NULL, 0);
    return 0;
}

static void on_fpe(int number, siginfo_t *info, void *context)
{
    int saved_errno = errno;
    int is_division = info->si_code == FPE_INTDIV || info->si_code == FPE_INTOVF;
    if (!(is_division && opener && !fp_is_finalizing() && handle_division(context))) {
        /* A division runs again and meets their handler; any other signal has to be sent anew. */
        sigaction(SIGFPE, &theirs, NULL);
        if (!is_division)
            raise(SIGFPE);
    }
    errno = saved_errno;
}

/* faulthandler and signal.signal only tell of the signal. A runtime such as the JVM relies on it. */
static int may_displace(void (*handler)(int))
{
    Dl_info found, interpreter;
    return handler == SIG_DFL || handler == SIG_IGN
           || (dladdr((void *)handler, &found) && dladdr((void *)PyFloat_Type.tp_repr, &interpreter)
               && found.dli_fbase == interpreter.dli_fbase);
}

void fp_catch_divisions(int open)
{
    struct sigaction found, ours = {.sa_sigaction = on_fpe, .sa_flags = SA_SIGINFO};
    opener = !open ? NULL : opener ? opener : PyThreadState_Get();
    sigaction(SIGFPE, NULL, &found);
    if (found.sa_sigaction == on_fpe && !open)
        sigaction(SIGFPE, &theirs, NULL);
    else if (found.sa_sigaction != on_fpe && open && may_displace(found.sa_handler))
        sigaction(SIGFPE, &ours, &theirs);
}

#endif
