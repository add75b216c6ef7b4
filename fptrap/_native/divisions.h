/* Integer division that the CPU refuses, with or without the trap sensor. */
#ifndef FPTRAP_DIVISIONS_H
#define FPTRAP_DIVISIONS_H

#include "../cpython/frames.h"
#include "traps.h"

/* announce.c; signal-safe. A thread that runs no Python code is given the line of `opener`.
   `library` may be NULL. */
void fp_announce_division(PyThreadState *opener, const char *library, uintptr_t offset);

/* linux_x86_64/division.c; signal-safe. Steps over the division of a ucontext_t, and reports it if
   `skips` is still 0. Both functions return 0 if the program cannot go on. */
typedef int (*fp_division_reporter)(const struct fp_operation *operation, uintptr_t address);
int fp_skip_division(void *context, int *skips, fp_division_reporter report);

/* division_signal.c, for where the trap sensor does not work. */
void fp_catch_divisions(int open);
/* Whether any thread ever has; cheaper to test than what follows. */
extern volatile int fp_has_skipped_divisions;
/* The division that this thread has skipped, or NULL. It stays until fp_forget_division. */
struct fp_event *fp_skipped_division(void);
void fp_forget_division(void);

#endif
