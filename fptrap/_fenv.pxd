from libc.stdint cimport uint64_t, uintptr_t


cdef extern from "fptrap/_native/traps.h":
    cdef struct fp_operation:
        unsigned char decoded, has_rm, vex, map, opcode, prefix, wide, broadcast, is_signed, bytes
        uint64_t lanes
        unsigned char reg[64]
        unsigned char vvvv[64]
        unsigned char rm[64]
        unsigned char xmm1[8]

    cdef struct fp_event:
        int kinds, cause, unfinished, examined, in_interpreter, thread, offset, depth
        uint64_t serial
        const void *frame
        uintptr_t addresses[64]
        fp_operation operation

    cdef struct fp_wakers:
        void (*now)(int may_hold_operands) noexcept
        int (*soon)(void *) noexcept


cpdef enum Cause:
    # The first five are those of traps.h.
    ARITHMETIC
    COMPARISON
    CONVERSION
    RAISED
    INTEGER_DIVISION
    # A status flag was found set.
    FLAG
    # A value was found to be bad.
    VALUE


cdef class Event:
    cdef fp_event raw
    cdef readonly str kind
    cdef readonly Cause cause
    cdef public object value
    cdef public dict facts
    cdef public bint claimed


cpdef int fetestexcept(int flags) noexcept
cdef list flag_events(int flags)
cdef list own_events()
cdef void drop_own_events() noexcept
cdef bint has_division() noexcept
cdef bint is_only_loading() noexcept
cdef bint has_unseen_workers() noexcept
cdef uint64_t see_workers(bint returning_from_call) noexcept
cdef list worker_events(uint64_t seen)
cdef int sweep_flags(int kinds) noexcept
cdef void restore_flags(int flags) noexcept
cdef bint install(const fp_wakers *wakers, bint may_step) noexcept
cdef bint needs_attention() noexcept nogil
cdef bint needs_refresh() noexcept
cdef unsigned mute() noexcept
cdef int unmute(unsigned saved) noexcept
cdef void rearm() noexcept
cpdef bint is_paused() noexcept
cpdef unsigned pause() noexcept
cpdef void resume(unsigned saved) noexcept
cdef void redirect_within(
    const char *file, const char *name, void *replacement, void **original
) noexcept
