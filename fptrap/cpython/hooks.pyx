"""Getting a call at a frame's next instruction, by sys.monitoring.

Switching a hook on or off costs far more than an idle event. So a hook stays on until it has used
up a credit of idle events, and then takes itself off. The `expect_` functions run no Python code.
"""

import weakref
from sys import monitoring

from cpython.exc cimport PyErr_SetObject
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from fptrap.cpython.bytecode cimport CodeMap, Instruction, code_map, frame_map, known_map
from fptrap.cpython.frames cimport (
    FP_FREE_THREADED,
    PyEval_GetFrame,
    PyFrameObject,
    PyInterpreterState_Get,
    PyInterpreterState_ThreadHead,
    PyThreadState,
    PyThreadState_Get,
    PyThreadState_GetFrame,
    PyThreadState_Next,
    fp_extend_recursion,
    fp_is_finalizing,
)


cdef extern from "Python.h":
    int METH_FASTCALL
    ctypedef struct PyMethodDef:
        const char *ml_name
        void *ml_meth
        int ml_flags
    object PyCFunction_New(PyMethodDef *definition, PyObject *self)


cdef enum:
    CODE_CREDIT = 1000
    GLOBAL_CREDIT = 50000
    SCOUTS_CREDIT = 5000


cdef class Listener:
    cdef object instruction(self, frame, CodeMap mapped, int offset):
        pass

    cdef object started(self, frame):
        pass

    cdef object raised(self, frame, error):
        pass

    cdef object left(self, frame, value, bint unwinding):
        pass

    cdef object failed(self, failure):
        pass

    cdef bint polls(self, frame, CodeMap mapped) except -1:
        return False

    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept:
        return False

    cdef bint is_idle(self) noexcept:
        return True

    cdef bint may_poll(self, code) noexcept:
        return False

    cdef bint meets(self, code) noexcept:
        return False

    cdef bint ignores_start(self, CodeMap mapped) noexcept:
        return False


cdef Listener listener = Listener()
cdef bint polling = False
cdef int global_credit = 0, polling_round = 0


cdef int listen(Listener new_listener) except -1:
    global listener
    claim_tools()
    listener = new_listener
    return 0


cdef int expect_instruction(CodeMap mapped, int offset) except -1:
    """Have the instruction at `offset` reported, or for -1 whichever runs next."""
    cdef Instruction *instruction
    monitor_globally(True)
    if offset < 0:
        mapped.credit = CODE_CREDIT
        monitor(mapped, INSTRUCTIONS, mapped.any_disabled)
    else:
        instruction = mapped.at(offset)
        instruction.credit = CODE_CREDIT
        monitor(mapped, INSTRUCTIONS, instruction.disabled)
    return 0


cdef int expect_quietly(CodeMap mapped, int offset) except -1:
    """The same from a hook in that frame, and without any cost to the calls made meanwhile."""
    return monitor(mapped, INSTRUCTIONS, mapped.at(offset).disabled)


cdef void keep(Instruction *instruction) noexcept:
    instruction.credit = CODE_CREDIT


cdef int expect_leaving(CodeMap mapped) except -1:
    mapped.credit = CODE_CREDIT
    monitor(mapped, EXITS, False)
    return monitor_globally(True)


cdef list innermost_frames():
    """Without a GIL only this thread's. The others then show themselves, through on_line."""
    if FP_FREE_THREADED:
        return [<object>PyEval_GetFrame()]
    cdef list frames = []
    cdef PyFrameObject *frame
    cdef PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get())
    while thread:
        frame = PyThreadState_GetFrame(thread)
        if frame:
            frames.append(<object>frame)
            Py_DECREF(<object>frame)
        thread = PyThreadState_Next(thread)
    return frames


cdef int set_polling(bint wanted) except -1:
    """Keep the hooks on in each frame that the listener polls, present and future."""
    global polling, global_credit
    polling = wanted
    if not wanted:
        return 0
    if FP_FREE_THREADED and not monitoring.get_events(tool):
        global_credit = 0  # Two threads may have counted it down at once.
    scout_ahead()
    for frame in innermost_frames():
        while frame is not None:
            poll(frame, frame_map(frame))
            frame = frame.f_back
    return monitor_globally(True) if FP_FREE_THREADED else 0


cdef int poll_again(frame) except -1:
    """The listener polls more than it did: in hot code, or in libraries."""
    global polling_round
    polling_round += 1
    monitor_globally(True)
    while frame is not None:
        poll(frame, frame_map(frame))
        frame = frame.f_back
    return 0


cdef int poll_anew(CodeMap mapped) except -1:
    """Code that had become hot is to be polled once more."""
    return monitor(mapped, INSTRUCTIONS, mapped.any_disabled)


cdef int forget_code() except -1:
    """The listener may now poll code that it has turned down."""
    if is_scouting:
        monitoring.restart_events()
    return 0


cdef inline bint keeps_all() noexcept:
    """Without a GIL each switch stops every thread, so none is made while there is credit."""
    return FP_FREE_THREADED and global_credit > 0


cdef bint is_polled(CodeMap mapped) noexcept:
    """Whether `poll` would have nothing to do for code that the listener polls."""
    if FP_FREE_THREADED or mapped.needs_renewal or not mapped.events & INSTRUCTIONS:
        return False
    return mapped.round == polling_round


cdef int poll(frame, CodeMap mapped) except -1:
    if not listener.polls(frame, mapped):
        return 0
    cdef bint renew = mapped.any_disabled and mapped.round != polling_round
    renew |= mapped.needs_renewal
    mapped.round = polling_round
    return monitor(mapped, INSTRUCTIONS | EXITS if keeps_all() else INSTRUCTIONS, renew)


cdef int rest() except -1:
    """Take off now what would slow down the code after a block."""
    return 0 if keeps_all() else monitor_globally(False)


cdef enum Happening:
    INSTRUCTION, STARTED, FOUND_RUNNING, RAISED, RETURNED, UNWOUND


cdef object tell(Happening what, PyFrameObject *raw_frame, int offset, value):
    """Tell the listener. Returns the exception that the frame is to get, or None."""
    # Late in the interpreter's exit the modules are empty, ours among them.
    if not raw_frame or fp_is_finalizing():
        return None
    frame = <object>raw_frame
    cdef PyThreadState *thread = PyThreadState_Get()
    fp_extend_recursion(thread, HEADROOM)
    try:
        if what == INSTRUCTION:
            return listener.instruction(frame, frame_map(frame), offset)
        if what == RAISED:
            return listener.raised(frame, value)
        if what == RETURNED or what == UNWOUND:
            return listener.left(frame, value, what == UNWOUND)
        error = listener.started(frame) if what == STARTED else None
        if polling:
            poll(frame, frame_map(frame))
        return error
    except BaseException as failure:
        return listener.failed(failure)
    finally:
        fp_extend_recursion(thread, -HEADROOM)


cdef int fail_with(error) noexcept:
    if error is None:
        return 0
    PyErr_SetObject(type(error), error)
    return -1


cdef object tool, DISABLE
# A second tool meets each code object once, and hears of exceptions. So the first can do without
# events in all code, which it would get at every call.
cdef object scout
cdef bint is_scouting = False
cdef int scouts_credit = 0
# The code in which instructions were switched off between two watches.
cdef list neglected = []
cdef int INSTRUCTIONS, EXITS, GLOBAL_EVENTS, SCOUTS_EVENTS
cdef PyMethodDef callbacks[7]


cdef int claim_tools() except -1:
    global tool, scout, DISABLE, INSTRUCTIONS, EXITS, GLOBAL_EVENTS, SCOUTS_EVENTS
    # The other ids are set aside for debuggers, coverage, profilers and optimizers.
    free = [number for number in (4, 3, 5, 2) if monitoring.get_tool(number) is None]
    if len(free) < 2:
        raise RuntimeError("other tools have taken all of sys.monitoring")
    tool, scout, DISABLE, events = free[0], free[1], monitoring.DISABLE, monitoring.events
    monitoring.use_tool_id(tool, "fptrap")
    monitoring.use_tool_id(scout, "fptrap scout")
    INSTRUCTIONS = events.INSTRUCTION
    EXITS = events.PY_RETURN | events.PY_YIELD
    GLOBAL_EVENTS = events.PY_START | events.PY_RESUME
    SCOUTS_EVENTS = GLOBAL_EVENTS | events.RAISE | events.PY_UNWIND
    register(0, tool, <void *>on_instruction, [events.INSTRUCTION])
    register(1, tool, <void *>on_start, [events.PY_START, events.PY_RESUME])
    register(2, tool, <void *>on_exit, [events.PY_RETURN, events.PY_YIELD])
    register(3, scout, <void *>on_first_start, [events.PY_START, events.PY_RESUME])
    register(4, scout, <void *>on_raise, [events.RAISE])
    register(5, scout, <void *>on_unwind, [events.PY_UNWIND])
    if FP_FREE_THREADED:
        GLOBAL_EVENTS |= events.LINE
        register(6, tool, <void *>on_line, [events.LINE])
    return 0


cdef int register(int index, whose, void *function, list events) except -1:
    # A `def` function would add its own line to the traceback of each exception that it raises.
    callbacks[index].ml_name = "fptrap"
    callbacks[index].ml_meth = function
    callbacks[index].ml_flags = METH_FASTCALL
    for event in events:
        monitoring.register_callback(whose, event, PyCFunction_New(&callbacks[index], NULL))
    return 0


cdef int scout_ahead() except -1:
    global is_scouting, scouts_credit
    if not is_scouting:
        monitoring.set_events(scout, SCOUTS_EVENTS)
    is_scouting, scouts_credit = True, SCOUTS_CREDIT
    while neglected:
        code = neglected.pop()()
        if code is not None:
            code_map(code).credit = CODE_CREDIT
            monitor(code_map(code), INSTRUCTIONS, code_map(code).needs_renewal)
    return 0


cdef int monitor(CodeMap mapped, int events, bint renew) except -1:
    cdef int unit
    code = <object>mapped.code
    if mapped.events & events == events and not renew:
        return 0
    if renew:
        # Off and on again brings back the disabled instructions, for this tool and code alone.
        monitoring.set_local_events(tool, code, mapped.events & ~INSTRUCTIONS)
        for unit in range(mapped.size):
            mapped.units[unit].disabled = False
        mapped.any_disabled = mapped.needs_renewal = False
    # Once two tools want the same event, CPython makes a table of the tools of each instruction.
    # It starts out empty, which loses the instruction events that are on. So it is made at once.
    cdef bint needs_table = events & ~mapped.events & INSTRUCTIONS
    if needs_table:
        monitoring.set_local_events(scout, code, INSTRUCTIONS)
    monitoring.set_local_events(tool, code, mapped.events | events)
    if needs_table:
        monitoring.set_local_events(scout, code, 0)
    mapped.events |= events
    return 0


cdef int monitor_globally(bint wanted) except -1:
    global global_credit
    if wanted != (global_credit > 0):
        monitoring.set_events(tool, GLOBAL_EVENTS if wanted else 0)
    global_credit = GLOBAL_CREDIT if wanted else 0
    return 0


cdef PyObject *answer(error, value) noexcept:
    if fail_with(error):
        return NULL
    Py_INCREF(value)
    return <PyObject *>value


cdef PyObject *answer_globally(error) noexcept:
    global global_credit
    if listener.is_idle() and not (fp_is_finalizing() or (polling and FP_FREE_THREADED)):
        if global_credit > 1:
            global_credit -= 1
        else:
            monitor_globally(False)
            monitor_globally(not listener.is_idle())  # Another thread may have come between.
    return answer(error, None)


cdef PyObject *on_instruction(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    cdef CodeMap mapped = code_map(<object>arguments[0])
    cdef int offset = <object>arguments[1]
    cdef Instruction *instruction = mapped.at(offset)
    error = None
    if mapped.waiters or listener.polls_at(mapped, offset) or FP_FREE_THREADED:
        error = tell(INSTRUCTION, PyEval_GetFrame(), offset, None)
    if error is not None or listener.polls_at(mapped, offset):
        return answer(error, None)
    if mapped.waiters or keeps_all():
        return answer(None, None)
    if instruction.credit > 0:
        instruction.credit -= 1
    elif mapped.credit > 0:
        mapped.credit -= 1
    else:
        instruction.disabled = mapped.any_disabled = True
        if not (polling or mapped.needs_renewal):
            mapped.needs_renewal = True
            neglected.append(weakref.ref(<object>arguments[0]))
        return answer(None, DISABLE)
    return answer(None, None)


cdef PyObject *on_first_start(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    global is_scouting, scouts_credit
    if fp_is_finalizing() or not listener.may_poll(<object>arguments[0]):
        return answer(None, DISABLE)
    if polling:
        error = tell(FOUND_RUNNING, PyEval_GetFrame(), 0, None)
        return answer(error, DISABLE)
    scouts_credit -= 1
    if scouts_credit <= 0 and listener.is_idle():
        is_scouting = False
        monitoring.set_events(scout, 0)
        if polling:  # Another thread has opened a watch meanwhile.
            scout_ahead()
    return answer(None, None)


cdef PyObject *on_start(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    if not (fp_is_finalizing() or listener.meets(<object>arguments[0])):
        return answer(None, DISABLE)
    if not fp_is_finalizing() and listener.ignores_start(known_map(<object>arguments[0])):
        return answer_globally(None)
    return answer_globally(tell(STARTED, PyEval_GetFrame(), 0, None))


cdef PyObject *on_line(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    return answer_globally(tell(FOUND_RUNNING, PyEval_GetFrame(), 0, None))


cdef object tell_if_wanted(Happening what, PyObject **arguments):
    cdef CodeMap mapped = known_map(<object>arguments[0])
    if (mapped is not None and mapped.waiters) or not listener.is_idle() or FP_FREE_THREADED:
        return tell(what, PyEval_GetFrame(), 0, <object>arguments[2])
    return None


cdef PyObject *on_raise(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    return answer(tell_if_wanted(RAISED, arguments), None)


cdef PyObject *on_unwind(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    return answer(tell_if_wanted(UNWOUND, arguments), None)


cdef PyObject *on_exit(PyObject *_, PyObject **arguments, Py_ssize_t count) noexcept:
    cdef CodeMap mapped = code_map(<object>arguments[0])
    error = tell(RETURNED, PyEval_GetFrame(), 0, <object>arguments[2])
    if not (mapped.waiters or fp_is_finalizing() or keeps_all()):
        mapped.credit -= 1
        if mapped.credit < 0:
            mapped.events &= ~EXITS
            monitoring.set_local_events(tool, <object>arguments[0], mapped.events)
    return answer(error, None)
