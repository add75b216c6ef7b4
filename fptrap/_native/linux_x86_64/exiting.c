/* When the interpreter exits, it frees the states of daemon threads that are still in a call. A
   handler may lose the CPU between testing for that and reading its state, so the exit waits. */
#include "internal.h"

#include <unistd.h>

#define MOST_WAITS 2000
#define WAIT_MICROSECONDS 1000

static atomic_int readers, exiting_thread;

void fp_begin_reading(void) { readers++; }
void fp_end_reading(void) { readers--; }

int fp_is_exiting(void)
{
    int exiting = exiting_thread;
    return fp_is_finalizing() || (exiting && exiting != fp_tid());
}

void fp_before_exit(void)
{
    exiting_thread = fp_tid();
    for (int waits = 0; readers && waits < MOST_WAITS; waits++)
        usleep(WAIT_MICROSECONDS);
}

void fp_cancel_exit(void) { exiting_thread = 0; }

void fp_exiting_after_fork(void) { readers = exiting_thread = 0; }
