"""The path from a sensor to the judge: tie each event to an instruction, and wait for its result.

The wakers at the end may run inside the signal handler. They and all they call run no Python code.
"""

import sys
from _thread import _local
from types import BuiltinFunctionType, FunctionType, MethodType

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject
from cpython.type cimport PyType_IsSubtype

from .. cimport _fenv, values
from .._arrays cimport INF, NAN
from .._fenv cimport Event, fp_wakers
from ..cpython cimport hooks
from ..cpython.bytecode cimport (
    CALL,
    OPERATOR,
    OTHER,
    CodeMap,
    Instruction,
    frame_map,
)
from ..cpython.frames cimport (
    FP_FRAMES_READABLE,
    PyCodeObject,
    PyEval_GetFrame,
    PyFrame_GetLasti,
    PyFrameObject,
    PyThreadState_Get,
    fp_code_set_exception_table,
    fp_extend_recursion,
    fp_frame_called_by_c,
    fp_frame_identity,
    fp_frame_point_at,
    fp_frame_slot,
    fp_in_callback,
    fp_is_finalizing,
)

from ..cpython import raising


cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()
    Py_ssize_t Py_REFCNT(object)


cpdef enum Until:
    # The frame's next instruction, whichever it is.
    NEXT
    # The end of one particular instruction, which is still to come.
    DONE
    # The frame's return, yield or unwinding.
    EXIT
    # The handler of an exception that was raised under a borrowed exception table.
    HANDLER

cpdef enum Origin:
    OURS = 1
    STANDARD
    # The part of the standard library that runs tasks for other threads and processes.
    EXECUTOR
    LIBRARY
    USER

# The judge may run next to the recursion limit, and imports modules when it first reports.
cdef enum:
    HEADROOM = 250

cpdef enum:
    MOST_FRAMES = 200

#: In place of a result that could not be read.
UNKNOWN = object()

cdef dict waiting = {}
cdef object swept = _local()
cdef object judge = None
cdef int polled_flags = 0
cdef bint thorough = False, polls_libraries = False
cdef tuple last_polling = ()
cdef int origin_version = 1
cdef Py_ssize_t births = 0
# Since 3.13 a JIT may leave the instruction pointer stale, and with it our idea of the stack.
cdef bint jit_is_on = hasattr(sys, "_jit") and sys._jit.is_enabled()


cdef class Step:
    """One run of one instruction, or of one frame, whose outcome the judge wants to see."""

    cdef readonly object frame
    cdef readonly CodeMap map
    cdef readonly Until until
    cdef readonly int offset
    cdef readonly list events, suspects
    #: The instruction's operands, if they could be held.
    cdef public list operands
    #: Whether thorough mode is to look at the result, and how many births there were before it.
    cdef public bint checked
    #: Whether the instruction's flags cannot be seen, so that its result has to tell.
    cdef readonly bint unflagged
    cdef readonly Py_ssize_t births
    #: What to raise in the frame: an object whose take() gives the exception once.
    cdef public object delivery
    cdef public object memo


cpdef Step wait(frame, Until until, int offset=-1):
    """The step that a frame has for this, new or old. The default offset is the present one."""
    cdef CodeMap mapped = frame_map(frame)
    cdef Step step
    cdef Instruction *instruction = mapped.at(
        offset if offset >= 0 else PyFrame_GetLasti(<PyFrameObject *>frame)
    )
    cdef list steps = waiting.setdefault(frame, [])
    offset = 2 * instruction.head
    for step in steps:
        if step.until == until and (step.offset == offset or until == EXIT):
            return step
    step = Step.__new__(Step)
    step.frame, step.map, step.until, step.offset = frame, mapped, until, offset
    step.events, step.suspects, step.births = [], [], births
    steps.append(step)
    mapped.waiters += 1
    if until == EXIT:
        hooks.expect_leaving(frame, mapped)
    elif until == HANDLER or not has_one_successor(instruction):
        hooks.expect_instruction(frame, mapped, -1)
        hooks.expect_leaving(frame, mapped)
    else:
        hooks.expect_instruction(frame, mapped, 2 * instruction.next)
    return step


cdef inline bint has_one_successor(Instruction *instruction) noexcept:
    return FP_FRAMES_READABLE and instruction.role != OTHER and not instruction.jumps


def wait_in_other_thread(frame, Until until):
    step = wait(frame, until)
    hooks.expect_in_all_threads()
    return step


cdef int remove(Step step) except -1:
    cdef list steps = waiting.get(step.frame, [])
    if step not in steps:
        return 0
    steps.remove(step)
    if not steps:
        del waiting[step.frame]
    step.map.waiters -= 1
    if step.until == HANDLER:
        code = step.frame.f_code
        fp_code_set_exception_table(<PyCodeObject *>code, step.memo)
    return 1


def steps_from(frame):
    """The steps of a frame and of its callers, innermost first."""
    cdef list found = []
    while waiting and frame is not None:
        found += waiting.get(frame, ())
        frame = frame.f_back
    return found


def complete_call(list operands, result):
    """Judge now a call that fptrap has made on behalf of the program's present instruction."""
    cdef Step step
    sense_now()
    for step in tuple(waiting.get(program_frame(), ())) if waiting else ():
        if step.until == NEXT and (step.events or step.suspects):
            remove(step)
            step.operands = operands
            error = ask(judge.completed, (step, result))
            error = delivered(step) if error is None else error
            if error is not None:
                raise error


cpdef int origin(frame) except -1:
    """Whose code a frame runs."""
    return origin_of(frame, frame_map(frame))


cdef int origin_of(frame, CodeMap mapped) except -1:
    if mapped.ours:
        return OURS
    if mapped.origin_version != origin_version:
        saved = _fenv.pause()
        fp_extend_recursion(PyThreadState_Get(), HEADROOM)
        try:
            mapped.origin = judge.classify(frame)
        finally:
            fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
            _fenv.resume(saved)
        mapped.origin_version = origin_version
        mapped.needs_renewal = mapped.any_disabled
    return mapped.origin


def forget_origins():
    global origin_version
    origin_version += 1


def count_birth():
    global births
    births += 1


def births_so_far():
    return births


cpdef object program_frame(frame=None):
    """The innermost frame, from this one or the running one outwards, that is not fptrap's."""
    if frame is None and PyEval_GetFrame():
        frame = <object>PyEval_GetFrame()
    while frame is not None and frame_map(frame).ours:
        frame = frame.f_back
    return frame


def capture(frame=None, int offset=-1):
    """The stack from a frame, or the running one, as (code, offset) and innermost first.

    `offset` is that of the first frame, if it has moved on. Beyond MOST_FRAMES only the innermost
    frame of user code is kept.
    """
    cdef list stack = []
    cdef int whose
    cdef bint has_user = False
    if frame is None:
        frame = program_frame()
    while frame is not None and not (has_user and len(stack) >= MOST_FRAMES):
        whose = origin(frame)
        if whose != OURS and (whose == USER or len(stack) < MOST_FRAMES):
            offset = offset if offset >= 0 else PyFrame_GetLasti(<PyFrameObject *>frame)
            stack.append((frame.f_code, 2 * frame_map(frame).at(offset).head))
        has_user |= whose == USER
        frame, offset = frame.f_back, -1
    return stack


cdef Step tie(frame, int offset, bint may_hold_operands):
    """The step for an event that happened in a frame, or in fptrap's code called from it."""
    while frame_map(frame).ours and frame.f_back is not None:
        may_hold_operands &= fp_frame_called_by_c(<PyFrameObject *>frame) or (
            frame_map(frame.f_back).ours
        )
        frame, offset = frame.f_back, -1
    cdef Step step = wait(frame, NEXT, offset)
    if may_hold_operands and step.operands is None and not jit_is_on:
        if step.map.at(PyFrame_GetLasti(<PyFrameObject *>frame)) == step.map.at(step.offset):
            step.operands = step.map.operands(frame, step.offset)
    return step


def post(Event event):
    """Have an event judged at the next instruction of the frame that called into fptrap."""
    tie(<object>PyEval_GetFrame(), -1, True).events.append(event)


cdef int collect(frame, int offset, bint inside) except -1:
    """Tie the new traps to steps. The frame is `inside` the instruction at `offset`, or past it."""
    cdef Event event
    cdef list from_workers = _fenv.worker_events(inside)
    for event in _fenv.own_events():
        place = frame
        while place is not None and fp_frame_identity(<PyFrameObject *>place) != event.raw.frame:
            place = place.f_back
        if place is None:
            tie(frame, offset, False).events.append(event)
        else:
            tie(place, event.raw.offset, inside and place is frame).events.append(event)
    if from_workers:
        tie(frame, offset, inside).events.extend(from_workers)
    return 0


cdef object sense(frame, int offset):
    """Collect what the sensors have seen up to the instruction at `offset`, and re-arm them."""
    cdef int flags = _fenv.sweep_flags(polled_flags) if polled_flags else 0
    if flags:
        swept.flags = swept_flags() | flags
        tie(frame, offset, False).events.extend(_fenv.flag_events(flags))
    if not _fenv.needs_attention():
        return None
    collect(frame, offset, False)
    error = ask(judge.attend, ())
    _fenv.rearm()
    return error


cpdef int swept_flags(int clear=0) except -1:
    """The flags that polling has taken from this thread, but that the program has not cleared."""
    swept.flags = getattr(swept, "flags", 0) & ~clear
    return swept.flags


def set_flags_aside():
    """Take the flags that are older than the polling, or give all back once it has ended."""
    cdef int flags = swept_flags()
    swept.flags = flags | _fenv.sweep_flags(polled_flags) if polled_flags else 0
    if flags and not polled_flags:
        _fenv.restore_flags(flags)


def sense_now():
    error = sense(<object>PyEval_GetFrame(), -1) if PyEval_GetFrame() else None
    if error is not None:
        raise error


def has_events():
    """Whether this thread has events that the judge has not seen."""
    cdef Step step
    if _fenv.needs_attention() or (polled_flags and _fenv.fetestexcept(polled_flags)):
        return True
    for step in waiting.get(program_frame(), ()) if waiting else ():
        if step.events:
            return True
    return False


def take_events():
    """Take this thread's events from the judge, and re-arm."""
    cdef Step step
    cdef list taken = []
    sense_now()
    for step in waiting.get(program_frame(), ()) if waiting else ():
        taken += [event for event in step.events if event.cause != _fenv.INTEGER_DIVISION]
        step.events[:] = [event for event in step.events if event not in taken]
    return taken


cdef object ask(function, tuple arguments):
    """Run part of the judge. Returns an exception that the program has to get, or None."""
    saved = _fenv.pause()
    fp_extend_recursion(PyThreadState_Get(), HEADROOM)
    try:
        try:
            function(*arguments)
        except Exception as error:
            judge.failed(error)
    except BaseException as error:
        return error
    finally:
        fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
        _fenv.resume(saved)
    return None


cdef object delivered(Step step):
    return step.delivery.take() if step.delivery is not None else None


cdef object raise_as(Step step, int offset, error):
    """Prepare for raising at `offset` as if the step's instruction had raised."""
    code = step.frame.f_code
    saved = _fenv.pause()
    fp_extend_recursion(PyThreadState_Get(), HEADROOM)
    try:
        table = raising.table_for_raising(code, step.offset, offset)
    finally:
        fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
        _fenv.resume(saved)
    if table is not None:
        wait(step.frame, HANDLER).memo = step.map.memo.setdefault("table", code.co_exceptiontable)
        fp_code_set_exception_table(<PyCodeObject *>code, table)
    fp_frame_point_at(<PyFrameObject *>step.frame, step.offset)
    return error


cdef object top_of_stack(frame, Instruction *about_to_run):
    if about_to_run.depth <= 0:
        return UNKNOWN
    cdef PyObject *top = fp_frame_slot(<PyFrameObject *>frame, about_to_run.depth - 1)
    return <object>top if top else UNKNOWN


cdef object finish(Step step, int offset):
    """Judge a step whose frame has come to the instruction at `offset`."""
    cdef Instruction *instruction = step.map.at(step.offset)
    cdef Instruction *reached = step.map.at(offset)
    cdef bint just_done = reached.previous == instruction.head
    if step.until == DONE and not just_done:
        return None
    if step.until == NEXT and reached == instruction and offset > 2 * reached.first:
        return None  # Only a prefix has run.
    if not FP_FRAMES_READABLE and step.until == NEXT and reached.depth > instruction.base:
        return None  # The result can only be read once a variable has it.
    if step.until == EXIT or not remove(step):
        return None
    result = top_of_stack(step.frame, reached) if just_done and instruction.pushes else UNKNOWN
    error = None
    if step.events or step.suspects or ((step.checked or step.unflagged) and looks_bad(result)):
        error = ask(judge.completed, (step, result))
    if error is None and step.delivery is not None:
        if just_done or raising.same_handler(step.frame.f_code, step.offset, offset):
            error = delivered(step)
    return raise_as(step, offset, error) if error is not None and just_done else error


cdef bint looks_bad(result) noexcept:
    saved = _fenv.pause()
    try:
        return result is UNKNOWN or values.holds(result, NAN | INF, values.OUTSIDE_OBJECTS)
    except Exception:
        return False
    finally:
        _fenv.resume(saved)


cdef int prepare(frame, CodeMap mapped, int offset) except -1:
    """Hold the operands of an instruction that is about to run under polling."""
    cdef Instruction *instruction = mapped.at(offset)
    if not needs_operands(mapped, instruction):
        return 0
    cdef list operands = mapped.operands(frame, offset)
    cdef bint checked = thorough and mapped.origin == USER, is_python = False
    if operands and instruction.role == CALL:
        kind = type(operands[0])
        is_python = kind is FunctionType or kind is MethodType
        # These would notice our references.
        if kind is BuiltinFunctionType or kind is METHOD_DESCRIPTOR:
            if operands[0].__name__ in ("resize", "getrefcount"):
                return 0
    cdef bint unflagged = polled_flags and not is_python and hides_flags(instruction, operands)
    if not (checked or unflagged or (instruction.role == CALL and not is_python)):
        return 0
    if is_python:
        # pandas tells a chained assignment by the reference count of a temporary.
        operands = [
            operand for operand in operands if Py_REFCNT(operand) > 3 or looks_bad(operand)
        ]
    cdef Step step = wait(frame, NEXT, offset)
    step.operands, step.checked, step.unflagged = operands, checked, unflagged
    return 0


cdef inline bint needs_operands(CodeMap mapped, Instruction *instruction) noexcept:
    if instruction.role != OPERATOR:
        return instruction.role == CALL
    if thorough and mapped.origin == USER:
        return True
    return polled_flags and (instruction.is_matmul or threaded_type is not None)


cdef bint hides_flags(Instruction *instruction, list operands) except -1:
    if not operands:
        return False
    kind = type(operands[0])
    # An object that is called, such as a model, has inputs of its own that are not seen here.
    if threaded_type is not None and (
        instruction.role != CALL or kind is BuiltinFunctionType or kind is METHOD_DESCRIPTOR
    ):
        for operand in operands:
            if PyType_IsSubtype(<type>type(operand), <type>threaded_type):
                return True
    if instruction.role != CALL:
        return instruction.is_matmul
    # The address is only compared. Should another callee get it, one verdict is stale.
    if instruction.callee != <void *>operands[0]:
        instruction.callee = <void *>operands[0]
        saved = _fenv.pause()
        try:
            instruction.callee_hides_flags = judge.hides_flags(operands[0])
        finally:
            _fenv.resume(saved)
    return instruction.callee_hides_flags


def set_threaded_type(kind):
    """Name the type of array on which any operation may run in other threads, or None."""
    global threaded_type
    threaded_type = kind
    if polled_flags:
        forget_origins()
        hooks.set_polling(True)


cdef object threaded_type = None
cdef object METHOD_DESCRIPTOR = type(list.append)


cdef class Router(hooks.Listener):
    cdef object instruction(self, frame, CodeMap mapped, int offset):
        cdef Instruction *instruction = mapped.at(offset)
        if mapped.ours or _fenv.is_paused():
            return None
        error = sense(frame, 2 * instruction.previous if instruction.previous >= 0 else offset)
        for step in tuple(waiting.get(frame, ())) if waiting else ():
            failure = finish(step, offset)
            error = failure if error is None else error
        # sys.monitoring sends no event that was switched on during the very same instruction.
        if error is None and instruction.leaves and waiting and frame in waiting:
            value = top_of_stack(frame, instruction)
            return self.left(frame, None if value is UNKNOWN else value, False)
        if error is None and (thorough or polls_libraries) and offset == 2 * instruction.first:
            if self.polls(frame, mapped):
                prepare(frame, mapped, offset)
        return error

    cdef object started(self, frame):
        if _fenv.is_paused():
            return None
        error = None
        if _fenv.needs_attention() or (polled_flags and _fenv.fetestexcept(polled_flags)):
            error = sense(frame.f_back or frame, -1)
        if error is not None or not waiting or origin(frame) != USER:
            return error
        cdef Step step
        cdef bint is_callback = False
        caller = frame.f_back
        for step in waiting.get(caller, ()):
            step.checked = False  # The callee's own lines are checked.
            is_callback |= bool(step.events or step.suspects)
        if not is_callback and (caller is None or origin(caller) == USER):
            return None
        step = Step.__new__(Step)
        step.frame = frame
        error = ask(judge.called_back, (step,))
        return delivered(step) if error is None else error

    cdef object raised(self, frame, exception):
        cdef Step step
        if _fenv.is_paused() or frame_map(frame).ours:
            return None
        error = sense(frame, -1)
        for step in tuple(waiting.get(frame, ())) if waiting else ():
            # An iterator that ends is no failure, and a replacement would be lost.
            if step.until == HANDLER or isinstance(exception, (StopIteration, StopAsyncIteration)):
                continue
            if step.until != EXIT:
                remove(step)
            if step.events or step.suspects:
                failure = ask(judge.interrupted, (step, exception))
                error = failure if error is None else error
            if error is None and step.until != EXIT and isinstance(exception, Exception):
                error = delivered(step)
                if error is not None:
                    error.__context__ = exception
        return error

    cdef object left(self, frame, value, bint unwinding):
        cdef Step step
        if _fenv.is_paused() or frame_map(frame).ours:
            return None
        error = sense(frame, -1)
        # Steps that are cut short may pass suspects on to the frame's exit, so that comes last.
        while waiting and frame in waiting:
            steps = [step for step in waiting[frame] if step.until != EXIT] or waiting[frame]
            step = steps[0]
            remove(step)
            if step.until == EXIT and step.suspects:
                failure = ask(judge.returned, (step, value, unwinding))
            elif step.events or step.suspects:
                failure = ask(judge.completed, (step, UNKNOWN if unwinding else value))
            else:
                failure = None
            error = failure if error is None else error
            if step.delivery is not None and program_frame(frame.f_back) not in (None, frame):
                wait(program_frame(frame.f_back), NEXT).delivery = step.delivery
        return error

    cdef object failed(self, failure):
        return ask(judge.failed, (failure,)) if isinstance(failure, Exception) else failure

    cdef bint polls(self, frame, CodeMap mapped) except -1:
        if _fenv.is_paused() and frame is <object>PyEval_GetFrame():
            return False  # The judge has called it.
        cdef int whose = origin_of(frame, mapped)
        return whose == USER or (whose >= EXECUTOR and polls_libraries)

    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept:
        cdef Instruction *instruction = mapped.at(offset)
        if not (polls_libraries or thorough) or mapped.origin < EXECUTOR:
            return False
        if not FP_FRAMES_READABLE or needs_operands(mapped, instruction):
            return True
        return instruction.previous >= 0 and mapped.units[instruction.previous].computes

    cdef bint waits_for(self, frame) except -1:
        return frame in waiting

    cdef bint is_idle(self) noexcept:
        return not waiting


def connect(the_judge):
    """Have the hooks call the judge, from now on."""
    global judge
    if judge is None:
        hooks.listen(Router())
        judge = the_judge


def poll(int flags, bint everywhere, bint check_values):
    """Choose what the hooks do when no trap has woken them.

    They test `flags`, run in library code too if `everywhere`, and look at results in user code if
    `check_values`.
    """
    global polled_flags, polls_libraries, thorough, last_polling
    cdef bint wanted = everywhere or check_values
    if not wanted and not (polls_libraries or thorough):
        return
    if wanted and (flags != 0, everywhere, check_values) != last_polling:
        last_polling = flags != 0, everywhere, check_values
        forget_origins()  # That brings back the hooks which the last way of polling did not need.
    polled_flags, polls_libraries, thorough = flags, everywhere, check_values
    hooks.set_polling(wanted)


def rest():
    """Take the hooks off, once nothing is watched."""
    if not waiting:
        hooks.rest()


cdef void wake_now(int may_hold_operands) noexcept:
    cdef PyObject *kind
    cdef PyObject *value
    cdef PyObject *traceback
    # On 3.11 an allocation can start a collection, and with it any finalizer.
    cdef bint collecting = PyGC_Disable()
    PyErr_Fetch(&kind, &value, &traceback)
    try:
        wake(may_hold_operands)
    except BaseException:
        pass  # Out of memory. The event stays in the pool for the next wake-up.
    PyErr_Restore(kind, value, traceback)
    if collecting:
        PyGC_Enable()


cdef int wake(bint may_hold_operands) except -1:
    if not PyEval_GetFrame() or fp_is_finalizing():
        return 0
    frame = <object>PyEval_GetFrame()
    if fp_in_callback(PyThreadState_Get()):
        # A debugger's or profiler's own arithmetic. The hooks will re-arm once it is done.
        _fenv.own_events()
        while frame is not None:
            hooks.expect_instruction(frame, frame_map(frame), -1)
            frame = frame.f_back
        return 0
    collect(frame, -1, may_hold_operands)
    tie(frame, -1, False)
    return 0


cdef int wake_soon(void *unused) noexcept:
    for frame in hooks.innermost_frames():
        frame = program_frame(frame)
        if frame is not None:
            hooks.expect_instruction(frame, frame_map(frame), -1)
            wait(frame, NEXT)
    hooks.expect_in_all_threads()
    return 0


def install_traps(bint may_step):
    """Install the signal handler, for good. Returns whether a real trap arrived."""
    cdef fp_wakers wakers
    wakers.now, wakers.without_gil, wakers.soon = wake_now, hooks.expect_without_gil, wake_soon
    return _fenv.install(&wakers, may_step)
