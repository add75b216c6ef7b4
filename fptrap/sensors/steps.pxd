cimport cython
from libc.stdint cimport uint64_t

from fptrap.cpython.bytecode cimport CodeMap, Instruction


cpdef enum Until:
    # The frame's next instruction, whichever it is.
    NEXT
    # The end of one particular instruction, which is still to come.
    DONE
    # The frame's return, yield or unwinding.
    EXIT
    # The handler of an exception that was raised under a borrowed exception table.
    HANDLER


@cython.final
cdef class Step:
    cdef readonly object frame
    cdef readonly CodeMap map
    cdef readonly Until until
    cdef readonly int offset
    cdef readonly Py_ssize_t serial
    #: Its serial if it was made before its instruction began, and otherwise 0.
    cdef readonly Py_ssize_t began
    cdef readonly list events, candidates
    #: The instruction's operands, if they could be held.
    cdef public list operands
    #: What a starred call calls. Its operands cannot be held.
    cdef readonly object starred_callee
    #: Whether its values are to be checked, and whether flags would show a birth in it.
    cdef public bint is_checked, is_unflagged
    #: Whether it has run unwatched by the flags backend, and whether what came before it has.
    cdef readonly bint is_hot, ends_hot_code
    #: If it may write into its operands: a Before, which says what they held.
    cdef public object before
    #: What to raise in the frame: an object whose take() gives the exception once.
    cdef public object delivery
    cdef public object memo
    cdef readonly int traits
    # Whether nothing has happened in it, so that the hooks need not be on in the calls it makes.
    cdef bint is_quiet
    # Workers' events with a higher serial may belong to it.
    cdef bint has_workers
    cdef uint64_t workers_seen
    # The flags that were taken from the callbacks of a ufunc that it calls.
    cdef int owed
    # Whether it runs without traps, and the state to go back to.
    cdef bint is_muted
    cdef unsigned unmuted
    # The Tally that holds if its result is clean.
    cdef object tally


@cython.final
cdef class Waiting:
    cdef dict by_frame
    # How many steps are not quiet, and how many owe flags.
    cdef Py_ssize_t loud, owing, serials


cdef Waiting waiting
cdef object NO_RESULT

cdef Step make_step(frame, CodeMap mapped, Until until, int offset)
cpdef Step wait(frame, Until until, int offset=*)
cdef Step wait_quietly(frame, CodeMap mapped, Instruction *instruction)
cdef Step wait_briefly(frame, CodeMap mapped, Instruction *instruction, Until until)
cdef int remove(Step step) except -1
cdef Step tie(frame, int offset, bint may_hold_operands)
cdef int take_worker_events(Step step) except -1
cdef object callee_of(frame, Instruction *about_to_run)
cdef object top_of_stack(frame, Instruction *about_to_run)
