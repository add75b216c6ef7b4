"""What has to be done whole, although a signal handler may raise between two Python instructions.

Compiled code is never interrupted in that way. It keeps the counts, and runs Python code that can
be run again until it has come to its end.
"""

from contextvars import ContextVar

cimport cython

from . cimport _fenv
from .cpython.frames cimport PyThreadState_Get, fp_extend_recursion

from .sensors import steps


cdef enum:
    MOST_ATTEMPTS = 8
    # A block that could be opened can be closed, also next to the recursion limit.
    HEADROOM = 100

#: The blocks that this thread or task is inside of, outermost first.
blocks = ContextVar("fptrap_blocks", default=())


cdef class Paused:
    """Hide this thread's arithmetic from the sensors, and its flags from the program."""

    cdef unsigned saved

    def __enter__(self):
        self.saved = _fenv.pause()

    def __exit__(self, kind, error, traceback):
        _fenv.resume(self.saved)


cdef class Block:
    """A context manager that is in `blocks` while it is open."""

    def __enter__(self):
        blocks.set((*blocks.get(), self))

    def __exit__(self, kind, error, traceback):
        leave(self)


cdef int leave(Block block) except -1:
    # No token: a generator may end its block out of order, or in another context.
    cdef tuple inside = blocks.get()
    for index in reversed(range(len(inside))):
        if inside[index] is block:
            blocks.set(inside[:index] + inside[index + 1:])
            break
    return 0


cdef class Switch(Block):
    """A block that holds something on for as long as any thread is inside.

    A subclass has `_switch()`, which makes that match `depth` from any half-way state; `_settle()`,
    which comes before leaving; and `_raise_owed(error)`, which comes last.
    """

    cdef readonly int depth

    def __enter__(self):
        blocks.set((*blocks.get(), self))
        try:
            self.move(1, 1)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, error, traceback):
        if not self.depth:
            return
        try:
            self._settle()
        finally:
            self.close()
        self._raise_owed(error)

    cdef int close(self) except -1:
        leave(self)
        return self.move(-1, MOST_ATTEMPTS)

    cdef int move(self, int change, int attempts) except -1:
        with cython.critical_section(self):
            self.depth += change
        first = None
        cdef unsigned saved = _fenv.pause()
        fp_extend_recursion(PyThreadState_Get(), HEADROOM)
        try:
            for _ in range(attempts):
                try:
                    self._switch()
                    break
                except BaseException as error:
                    first = error if first is None else first
        finally:
            _fenv.resume(saved)
            steps.set_flags_aside()
            fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
        if first is not None:
            raise first
        return 0
