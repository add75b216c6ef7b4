/* The native stack of an event, as raw addresses, out to the first frame of the interpreter. */
#include "internal.h"

#include <sched.h>
#include <setjmp.h>
#include <unwind.h>

/* One thread unwinds at a time. That keeps the guard below simple, and lets fork wait until
   nobody holds the unwinder's own locks. */
#define MOST_WAITS 100000
static atomic_int unwinding_thread;

/* Hand-written assembly can have wrong unwind tables, which lead the unwinder into unmapped
   memory. The jump leaves only the unwinder, never the program's own code. */
static sigjmp_buf way_out;
static struct sigaction their_segv;

static int try_lock(void)
{
    return atomic_compare_exchange_strong(&unwinding_thread, &(int){0}, fp_tid());
}

void fp_unwind_lock(void)
{
    while (!try_lock())
        sched_yield();
}

void fp_unwind_unlock(void) { unwinding_thread = 0; }

static void on_segv(int number, siginfo_t *info, void *context)
{
    if (unwinding_thread == fp_tid())
        siglongjmp(way_out, 1);
    /* Another thread's crash: it happens again, under the program's own handler. */
    sigaction(SIGSEGV, &their_segv, NULL);
    if (info->si_code <= 0)
        raise(SIGSEGV);
}

struct walk {
    struct fp_event *event;
    int passed_ours;
};

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *argument)
{
    struct walk *walk = argument;
    struct fp_event *event = walk->event;
    int exact;
    uintptr_t address = _Unwind_GetIPInfo(context, &exact);
    if (!address)
        return _URC_END_OF_STACK;
    address -= !exact; /* A return address may already belong to the next line or function. */
    if (!walk->passed_ours) {
        walk->passed_ours = address == event->addresses[0];
        return _URC_NO_REASON;
    }
    event->addresses[event->depth++] = address;
    int last = event->depth == FP_NATIVE_DEPTH || fp_in_interpreter(address);
    return last ? _URC_END_OF_STACK : _URC_NO_REASON;
}

void fp_unwind(struct fp_event *event)
{
    if (event->in_interpreter)
        return;
    for (int waits = 0; !try_lock(); waits++) {
        if (waits == MOST_WAITS)
            return;
        sched_yield();
    }
    struct sigaction guard = {.sa_sigaction = on_segv, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    struct sigaction found;
    sigaction(SIGSEGV, &guard, &their_segv);
    if (!sigsetjmp(way_out, 0))
        _Unwind_Backtrace(visit, &(struct walk){event});
    sigaction(SIGSEGV, &their_segv, &found);
    if (found.sa_sigaction != on_segv) /* Somebody set a handler meanwhile. */
        sigaction(SIGSEGV, &found, NULL);
    fp_unwind_unlock();
}
