"""Knowing when training on the host has become routine, so that each step can do less.

A node's outputs need no scan where only a trap can spoil them, and the gradients are checked.
What raises no trap in a backward pass is a NaN that the forward pass has saved, so any sign of a
NaN ends the routine.
"""

from cpython.pythread cimport PyThread_get_thread_ident

from fptrap cimport _fenv

from fptrap.adapters.torch._hot import count_of_nans
from fptrap.runtime import scope
from fptrap.runtime.scope import present_blocks
from fptrap.runtime.sensing import moment


cdef enum:
    # After any sign of a NaN, this many passes have each node's outputs scanned.
    SCANNED_PASSES = 2
    # This many passes may take for granted what one has found out about the program.
    MOST_SHORT_PASSES = 64


cdef class Routine:
    cdef object blocks, moment, nans
    cdef size_t thread
    cdef int clean_passes, short_passes

    def end(self):
        self.blocks, self.clean_passes, self.short_passes = None, 0, 0

    cdef bint is_unchanged(self) except -1:
        if self.thread != <size_t>PyThread_get_thread_ident() or self.nans != count_of_nans():
            return False
        return self.blocks is present_blocks() and not self.has_new_origin()

    cpdef bint has_new_origin(self) except -1:
        return self.moment is not moment()

    def is_settled(self):
        """Asked by each pass that goes the long way."""
        watch = scope.watch_for()[0]
        is_trapping = watch is not None and watch.backend == "trap" and not watch.by_value
        self.clean_passes = self.clean_passes + 1 if is_trapping and self.is_unchanged() else 0
        self.blocks, self.thread = present_blocks(), PyThread_get_thread_ident()
        self.nans, self.moment = count_of_nans(), moment()
        return self.clean_passes >= SCANNED_PASSES

    def allow_short_passes(self, bint allowed):
        self.short_passes = MOST_SHORT_PASSES if allowed else 0

    def count_pass(self):
        self.short_passes -= 1

    def holds(self):
        """Whether nothing has changed since a pass that allowed for short ones."""
        return self.short_passes > 0 and self.is_unchanged() and not _fenv.is_paused()


routine = Routine()
