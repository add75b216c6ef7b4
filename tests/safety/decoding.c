/* Calls the decoder on bytes, with general register n holding REGISTER_STEP * (n + 1). */
#include "fptrap/_native/linux_x86_64/decode.c"

#define REGISTER_STEP 0x1000003000

/* `found` gets: size, reg, vvvv, rm, mask, address, bytes in memory, broadcast, cause. */
int decode(const uint8_t *code, int64_t *found)
{
    static const int order[16] = {
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
        REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    };
    ucontext_t context;
    struct fp_operation operation;
    struct fp_x86 x = {&operation};
    for (int number = 0; number < 16; number++)
        context.uc_mcontext.gregs[order[number]] = REGISTER_STEP * (number + 1);
    context.uc_mcontext.gregs[REG_RIP] = (greg_t)code;
    if (!fp_decode(&context, &x))
        return 0;
    int64_t fields[] = {x.size, x.reg, x.vvvv, x.rm, x.mask, x.address,
                        operation.bytes, operation.broadcast, fp_cause_of(&operation)};
    memcpy(found, fields, sizeof fields);
    return 1;
}
