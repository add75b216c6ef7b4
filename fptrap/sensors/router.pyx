"""From a sensor to the rule: tie each event to an instruction, and hand over its result."""

import opcode
import os

from cpython.exc cimport PyErr_SetObject

from fptrap cimport _fenv
from fptrap._fenv cimport Event
from fptrap.cpython cimport hooks
from fptrap.cpython.bytecode cimport AFTER_ARITHMETIC, FIRST_LOOKS, CodeMap, Instruction, frame_map
from fptrap.cpython.frames cimport (
    FP_FREE_THREADED,
    PyCodeObject,
    PyEval_GetFrame,
    PyFrame_GetLasti,
    PyFrameObject,
    PyThreadState_Get,
    fp_code_set_exception_table,
    fp_extend_recursion,
    fp_frame_identity,
    fp_frame_point_at,
)
from fptrap.cpython.hooks cimport HEADROOM
from fptrap.cpython.room cimport fp_call_with_room
from fptrap.sensors.checks cimport checks
from fptrap.sensors.flags cimport flags, give_back, numpy_cleared_flags, owe
from fptrap.sensors.owners cimport (
    EXECUTOR,
    USER,
    known_owner,
    owner,
    owner_of,
    program_frame,
    running_owner,
)
from fptrap.sensors.repeats cimport repeats
from fptrap.sensors.steps cimport (
    DONE,
    EXIT,
    HANDLER,
    NEXT,
    NO_RESULT,
    Step,
    make_step,
    remove,
    take_worker_events,
    tie,
    top_of_stack,
    wait,
    waiting,
)
from fptrap.values cimport search
from fptrap.values.arrays cimport remember

from fptrap.cpython import raising


cdef extern from "Python.h":
    """
    PyAPI_FUNC(int) _PyOS_IsMainThread(void);
    """
    bint _PyOS_IsMainThread()
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument)


cdef int RESUME = opcode.opmap["RESUME"]
cdef object getpid = os.getpid


cdef class Router(hooks.Listener):
    """Each step that is over goes to the dispatcher, whose exception is raised."""

    cdef object dispatcher
    # The exceptions of signal handlers that struck inside a hook, with the process's id.
    cdef list postponed

    cdef object instruction(self, frame, CodeMap mapped, int offset):
        cdef Instruction *instruction = mapped.at(offset)
        cdef Step step
        if mapped.ours or _fenv.is_paused():
            return None
        error = None
        cdef bint is_first = offset == 2 * instruction.first
        cdef bint is_seen = False
        if waiting.owing and is_first and instruction.occasions & AFTER_ARITHMETIC:
            if numpy_cleared_flags(frame, mapped, instruction):
                owe(frame, 0, True)
        cdef bint are_its_flags = flags.polled and is_first and (
            checks.count_poll(frame, mapped, instruction)
        )
        if _fenv.needs_attention() or (are_its_flags and flags.are_raised()):
            error = sense(frame, 2 * instruction.previous if instruction.previous >= 0 else offset)
            error = postpone(error)
        if mapped.waiters or FP_FREE_THREADED:  # Without a GIL the count may be off.
            for step in tuple(waiting.by_frame.get(frame, ())):
                is_seen |= step.is_checked or step.is_unflagged
                is_seen |= bool(step.events or step.candidates)
                failure = finish(step, offset)
                error = failure if error is None else error
        # sys.monitoring sends no event that was switched on during the very same instruction.
        if error is None and instruction.leaves and mapped.waiters and frame in waiting.by_frame:
            value = top_of_stack(frame, instruction)
            return self.left(frame, None if value is NO_RESULT else value, False)
        if error is not None or not is_first or not checks.is_on:
            return error
        if flags.polled:
            error = after_hot_code(frame, mapped, instruction)
        if mapped.owner == USER and instruction.previous >= 0 and not is_seen and error is None:
            step = checks.glance(frame, mapped, instruction)
            if step is not None:
                error = ask(self.dispatcher.completed, (step, top_of_stack(frame, instruction)))
                error = delivered(step) if error is None else error
                error = error if error is None else raise_as(step, offset, error)
        if error is None and mapped.owner == USER and instruction.role and checks.is_review_due():
            error = postpone(ask(self.dispatcher.review, ()))
        if error is None and (mapped.owner == USER or self.polls(frame, mapped)):
            checks.prepare(frame, mapped, instruction)
        if error is None and instruction.muted and repeats.credit:
            repeats.mute(frame, mapped, instruction)
        return error

    cdef object started(self, frame):
        if _fenv.is_paused():
            return None
        repeats.credit -= repeats.credit > 0
        checks.lingering -= checks.lingering > 0 and not waiting.loud
        error = None
        caller = frame.f_back
        if _fenv.needs_attention() or (flags.are_raised() and caller in waiting.by_frame):
            error = sense(running_caller(frame), -1)
        if waiting.owing:
            owe(frame, 0, False)
        if error is not None or not waiting.loud or owner(frame) != USER:
            return error
        cdef Step step
        cdef bint is_callback = caller is not None and owner(caller) != USER
        for step in waiting.by_frame.get(caller, ()):
            is_callback |= bool(step.events or step.candidates or step.has_workers)
            take_worker_events(step)
        if not is_callback:
            return None
        step = make_step(frame, frame_map(frame), NEXT, 0)
        error = ask(self.dispatcher.called_back, (step,))
        return delivered(step) if error is None else error

    cdef object raised(self, frame, exception):
        cdef Step step
        if _fenv.is_paused() or frame_map(frame).ours:
            return None
        error = sense(frame, -1) if frame_map(frame).waiters or not flags.polled else None
        for step in tuple(waiting.by_frame.get(frame, ())) if frame_map(frame).waiters else ():
            # An iterator that ends is no failure, and a replacement would be lost.
            if step.until == HANDLER:
                continue
            if isinstance(exception, (StopIteration, StopAsyncIteration)):
                if step.is_quiet and step.until == NEXT:
                    remove(step)
                continue
            if step.until != EXIT:
                remove(step)
            if step.events or step.candidates or step.is_checked:
                failure = ask(self.dispatcher.interrupted, (step, exception))
                error = failure if error is None else error
            if error is None and step.until != EXIT and isinstance(exception, Exception):
                error = delivered(step)
                if error is not None:
                    error.__context__ = exception
        return error

    cdef object left(self, frame, value, bint unwinding):
        cdef Step step
        cdef CodeMap mapped = frame_map(frame)
        if _fenv.is_paused() or mapped.ours:
            return None
        error = sense(frame, -1) if mapped.waiters or not flags.polled else None
        # Steps that are cut short may pass candidates on to the frame's exit, so that comes last.
        while (mapped.waiters or FP_FREE_THREADED) and frame in waiting.by_frame:
            steps = waiting.by_frame[frame]
            step = ([each for each in steps if (<Step>each).until != EXIT] or steps)[0]
            remove(step)
            failure = None
            if step.until == EXIT and (step.candidates or step.is_checked):
                failure = ask(self.dispatcher.returned, (step, value, unwinding))
            elif step.events or step.candidates:
                failure = ask(self.dispatcher.completed, (step, NO_RESULT if unwinding else value))
            error = failure if error is None else error
            if step.delivery is not None and program_frame(frame.f_back) not in (None, frame):
                wait(program_frame(frame.f_back), NEXT).delivery = step.delivery
        if waiting.owing:
            give_back(frame)
        return error

    cdef object failed(self, failure):
        if isinstance(failure, Exception):
            return postpone(ask(self.dispatcher.failed, (failure,)))
        return postpone(failure)

    cdef bint polls(self, frame, CodeMap mapped) except -1:
        cdef int whose = owner_of(frame, mapped)
        if whose == USER:
            return True
        return whose >= EXECUTOR and checks.polls_libraries() and not _fenv.is_paused()

    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept:
        if mapped.has_muted and repeats.credit:
            repeats.credit -= 1
            if mapped.at(offset).muted:
                return True
        return checks.polls_at(mapped, offset) or _fenv.needs_attention()

    cdef bint is_idle(self) noexcept:
        return not (waiting.loud or checks.following > 0 or checks.polls_libraries())

    cdef bint may_poll(self, code) noexcept:
        cdef int whose = running_owner(code)
        return whose == USER or not whose or (whose >= EXECUTOR and checks.polls_libraries())

    cdef bint meets(self, code) noexcept:
        return flags.polled or _fenv.needs_attention() or self.may_poll(code)

    cdef bint ignores_start(self, CodeMap mapped) noexcept:
        if mapped is None or waiting.by_frame or _fenv.needs_attention() or not self.is_idle():
            return False
        repeats.credit -= repeats.credit > 0
        cdef int whose = known_owner(<object>mapped.code)
        return hooks.is_polled(mapped) if whose == USER else whose != 0


cdef Router router = Router()


def connect(dispatcher):
    """Have the hooks call the dispatcher, from now on."""
    if router.dispatcher is None:
        hooks.listen(router)
        router.dispatcher, router.postponed = dispatcher, []


def rest():
    """Take the hooks off, once nothing is watched."""
    if not waiting.by_frame:
        hooks.rest()


cdef object ask(function, tuple arguments):
    """Call the dispatcher. Returns an exception that the program has to get, or None."""
    saved = _fenv.pause()
    fp_extend_recursion(PyThreadState_Get(), HEADROOM)
    try:
        try:
            remember(True)
            fp_call_with_room(function, arguments)
        except Exception as error:
            router.dispatcher.failed(error)
    except BaseException as error:
        return error
    finally:
        fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
        remember(False)
        _fenv.resume(saved)
    return None


cdef object running_caller(frame):
    """A collection can run its callbacks on top of a frame that has not done anything yet."""
    caller = frame.f_back or frame
    if frame_map(caller).at(PyFrame_GetLasti(<PyFrameObject *>caller)).opcode == RESUME:
        return caller.f_back or caller
    return caller


cdef object after_hot_code(frame, CodeMap mapped, Instruction *instruction):
    """Take the flags that no polled instruction has raised. Variables may show what did."""
    cdef int raised = flags.sweep(frame)
    cdef bint ends_loop = instruction.follows_loop and mapped.has_hot_code
    if mapped.owner != USER or not (raised or instruction.follows_loop):
        return None
    if instruction.clean_looks >= FIRST_LOOKS:
        return None
    instruction.clean_looks += 1
    if not (ends_loop or (raised and mapped.has_hot_code)):
        return None
    cdef Step step = make_step(frame, mapped, NEXT, 2 * instruction.head)
    step.events, step.ends_hot_code = _fenv.flag_events(raised), True
    error = ask(router.dispatcher.completed, (step, NO_RESULT))
    return delivered(step) if error is None else error


cdef object finish(Step step, int offset):
    """Hand over a step whose frame has come to the instruction at `offset`."""
    cdef Instruction *instruction = step.map.at(step.offset)
    cdef Instruction *reached = step.map.at(offset)
    cdef bint just_done = reached.previous == instruction.head
    if step.until == DONE and not just_done:
        return None
    if step.until == NEXT and reached == instruction and offset > 2 * reached.first:
        return None  # Only a prefix has run.
    if step.until == EXIT or not remove(step):
        return None
    result = top_of_stack(step.frame, reached) if just_done and instruction.pushes else NO_RESULT
    error = None
    if step.tally is not None and not step.candidates and repeats.confirm(step, result):
        pass
    elif step.events and repeats.tallies and not checks.uses_followed(step) and (
        repeats.count(step, result)
    ):
        pass
    elif step.events or step.candidates or (step.memo is not None and step.until == NEXT) or (
        (step.is_checked or step.is_unflagged) and checks.needs_rule(step, result)
    ):
        objects = search.objects_visited()
        error = ask(router.dispatcher.completed, (step, result))
        checks.charge_rule(instruction, search.objects_visited() - objects)
    if error is None and step.delivery is not None:
        if just_done or raising.same_handler(step.frame.f_code, step.offset, offset):
            error = delivered(step)
    return raise_as(step, offset, error) if error is not None and just_done else error


def begin_call():
    """fptrap is about to make a call on behalf of the program's present instruction."""
    frame = program_frame()
    if flags.polled and frame is not None:
        checks.poll_libraries(frame, -1)


def complete_call(list operands, result):
    """Hand over now a call that fptrap has made on behalf of the program's present instruction."""
    cdef Step step
    sense_now()
    for step in tuple(waiting.by_frame.get(program_frame(), ())):
        if step.until == NEXT and (step.events or step.candidates):
            remove(step)
            step.operands = operands
            error = ask(router.dispatcher.completed, (step, result))
            error = delivered(step) if error is None else error
            if error is not None:
                raise error


cdef object delivered(Step step):
    return step.delivery.take() if step.delivery is not None else None


cdef object raise_as(Step step, int offset, error):
    """Prepare for raising at `offset` as if the step's instruction had raised."""
    code = step.frame.f_code
    saved = _fenv.pause()
    try:
        table = raising.table_for_raising(code, step.offset, offset)
    finally:
        _fenv.resume(saved)
    if table is not None:
        wait(step.frame, HANDLER).memo = step.map.memo.setdefault("table", code.co_exceptiontable)
        # Kept for good: without a GIL, another thread may be reading it when it is put away.
        fp_code_set_exception_table(<PyCodeObject *>code, step.map.memo.setdefault(table, table))
    fp_frame_point_at(<PyFrameObject *>step.frame, step.offset)
    return error


cdef object postpone(error):
    """Have a signal handler's exception raised where Python itself would raise it.

    A hook also runs where an exception would skip clean-up, as just before a call of __exit__.
    """
    if error is None or not _PyOS_IsMainThread() or Py_AddPendingCall(raise_postponed, NULL):
        return error
    router.postponed.append((getpid(), error))
    return None


cdef int raise_postponed(void *unused) noexcept:
    process, error = router.postponed.pop(0)
    if process != getpid():  # Another thread has forked meanwhile.
        return 0
    PyErr_SetObject(type(error), error)
    return -1


# Taking events from the sensors

cdef object sense(frame, int offset):
    """Collect what the sensors have seen up to the instruction at `offset`, and re-arm them."""
    cdef Event event
    cdef Step skipping = None
    cdef int raised = flags.sweep(frame)
    if raised:
        tie(frame, offset, False).events.extend(_fenv.flag_events(raised))
    if not _fenv.needs_attention():
        return None
    from_workers = _fenv.has_unseen_workers() and _fenv.worker_events(_fenv.see_workers(False))
    for event in _fenv.own_events():
        place = frame
        while place is not None and fp_frame_identity(<PyFrameObject *>place) != event.raw.frame:
            place = place.f_back
        if repeats.in_libraries and event.cause != _fenv.INTEGER_DIVISION:
            skipping = step_with_tally(frame)
        if skipping is not None and (place is None or known_owner(place.f_code) != USER):
            skipping.events.append(event)
        elif place is None:
            tie(frame, offset, False).events.append(event)
        else:
            tie(place, event.raw.offset, False).events.append(event)
    if from_workers:
        tie(frame, offset, False).events.extend(from_workers)
    error = ask(router.dispatcher.attend, ()) if _fenv.needs_refresh() else None
    _fenv.rearm()
    return error


cdef Step step_with_tally(frame):
    cdef Step step
    while frame is not None:
        for step in waiting.by_frame.get(frame, ()):
            if step.tally is not None and step.until == NEXT:
                return step
        if known_owner(<object>frame_map(frame).code) == USER:
            break
        frame = frame.f_back
    return None


def sense_now():
    cdef Step step
    cdef CodeMap mapped
    if not PyEval_GetFrame():
        return
    frame = program_frame()
    if flags.polled and frame is not None and frame_map(frame).has_hot_code:
        if frame not in waiting.by_frame:
            mapped = frame_map(frame)
            error = after_hot_code(frame, mapped, mapped.at(frame.f_lasti))
            if error is not None:
                raise error
    error = sense(<object>PyEval_GetFrame(), -1)
    for step in waiting.by_frame.get(frame, ()):
        take_worker_events(step)
    if error is not None:
        raise error


def post(Event event):
    """Have an event judged at the next instruction of the frame that called into fptrap."""
    tie(<object>PyEval_GetFrame(), -1, True).events.append(event)


def has_events():
    """Whether this thread has events that the rule has not seen."""
    cdef Step step
    if _fenv.needs_attention() or flags.are_raised():
        return True
    for step in waiting.by_frame.get(program_frame(), ()) if waiting.loud else ():
        take_worker_events(step)
        if step.events:
            return True
    return False


def take_events():
    """Take this thread's events from the rule, and re-arm."""
    cdef Step step
    cdef list taken = []
    sense_now()
    for step in waiting.by_frame.get(program_frame(), ()) if waiting.loud else ():
        taken += [event for event in step.events if event.cause != _fenv.INTEGER_DIVISION]
        step.events[:] = [event for event in step.events if event not in taken]
    return taken
