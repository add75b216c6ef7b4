from fptrap.cpython.bytecode cimport CodeMap, Instruction


# The listener may run next to the recursion limit, and imports modules when it first reports.
cdef enum:
    HEADROOM = 250


# Each method returns the exception to raise in the frame, or None.
cdef class Listener:
    cdef object instruction(self, frame, CodeMap mapped, int offset)
    cdef object started(self, frame)
    cdef object raised(self, frame, error)
    # `value` is the exception if `unwinding`.
    cdef object left(self, frame, value, bint unwinding)
    # One of the above has raised.
    cdef object failed(self, failure)
    # Whether the hooks are to stay on for this frame, and for this instruction.
    cdef bint polls(self, frame, CodeMap mapped) except -1
    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept
    cdef bint is_idle(self) noexcept
    # Without running Python code: whether `polls` may say yes, and `started` may have work.
    # After a no, the hooks may not ask again until `forget_code`.
    cdef bint may_poll(self, code) noexcept
    cdef bint meets(self, code) noexcept
    # Whether this once neither `started` nor `polls` need be asked. The map may be None.
    cdef bint ignores_start(self, CodeMap mapped) noexcept


cdef int listen(Listener listener) except -1
cdef int expect_instruction(CodeMap mapped, int offset) except -1
cdef int expect_quietly(CodeMap mapped, int offset) except -1
cdef void keep(Instruction *instruction) noexcept
cdef int expect_leaving(CodeMap mapped) except -1
cdef int set_polling(bint wanted) except -1
cdef int poll_again(frame) except -1
cdef bint is_polled(CodeMap mapped) noexcept
cdef int poll_anew(CodeMap mapped) except -1
cdef int forget_code() except -1
cdef int rest() except -1
cdef list innermost_frames()
