"""The instructions and frames whose end is waited for. No Python code runs here."""

cimport cython
from cpython.object cimport PyObject

from fptrap cimport _fenv
from fptrap.cpython cimport hooks
from fptrap.cpython.bytecode cimport CALL, OTHER, frame_map
from fptrap.cpython.frames cimport (
    PyCodeObject,
    PyFrame_GetLasti,
    PyFrameObject,
    fp_code_set_exception_table,
    fp_frame_slot,
)

#: In place of a result that could not be read.
UNKNOWN = NO_RESULT = object()


@cython.freelist(8)
cdef class Step:
    """One run of one instruction, or of one frame."""

    def cancel(self):
        remove(self)

    def quieten(self):
        """Let the hooks go off in the calls that the frame makes, until it is waited for again."""
        waiting.loud -= not self.is_quiet
        self.is_quiet = True


cdef class Waiting:
    pass


waiting = Waiting()
waiting.by_frame = {}


cdef Step make_step(frame, CodeMap mapped, Until until, int offset):
    cdef Step step = Step.__new__(Step)
    step.frame, step.map, step.until, step.offset = frame, mapped, until, offset
    step.events, step.candidates, step.is_quiet = [], [], True
    step.serial = waiting.serials = waiting.serials + 1
    return step


cdef Step find_step(frame, CodeMap mapped, Until until, int offset):
    cdef Step step
    cdef list steps = waiting.by_frame.setdefault(frame, [])
    for step in steps:
        if step.until == until and (step.offset == offset or until == EXIT):
            return step
    step = make_step(frame, mapped, until, offset)
    steps.append(step)
    mapped.waiters += 1
    return step


cpdef Step wait(frame, Until until, int offset=-1):
    """The step that a frame has for this, new or old. The default offset is the present one."""
    cdef CodeMap mapped = frame_map(frame)
    cdef Instruction *instruction = mapped.at(
        offset if offset >= 0 else PyFrame_GetLasti(<PyFrameObject *>frame)
    )
    cdef Step step = find_step(frame, mapped, until, 2 * instruction.head)
    waiting.loud += step.is_quiet
    step.is_quiet = False
    if until == EXIT:
        hooks.expect_leaving(mapped)
    elif until == HANDLER or instruction.role == OTHER or instruction.jumps:
        hooks.expect_instruction(mapped, -1)
        hooks.expect_leaving(mapped)
    else:
        hooks.expect_instruction(mapped, 2 * instruction.next)
    return step


cdef Step wait_quietly(frame, CodeMap mapped, Instruction *instruction):
    """Wait for the end of an instruction that does not jump, with no hook in its calls."""
    hooks.expect_quietly(mapped, 2 * instruction.next)
    cdef Step step = find_step(frame, mapped, NEXT, 2 * instruction.head)
    step.began = step.serial
    return step


cdef Step wait_briefly(frame, CodeMap mapped, Instruction *instruction, Until until):
    """The same for a repeat, so that the hook stays on for the next."""
    hooks.expect_quietly(mapped, 2 * instruction.next)
    hooks.keep(mapped.at(2 * instruction.next))
    return find_step(frame, mapped, until, 2 * instruction.head)


cdef int remove(Step step) except -1:
    """Returns whether it was still waited for."""
    cdef list steps = waiting.by_frame.get(step.frame)
    cdef int flags
    if step.is_muted:
        step.is_muted = False
        flags = _fenv.unmute(step.unmuted)
        for event in step.events:
            flags &= ~(<_fenv.Event>event).raw.kinds
        if flags:
            step.events.extend(_fenv.flag_events(flags))
    if steps is None or step not in steps:
        return 0
    if len(steps) == 1:
        del waiting.by_frame[step.frame]
    else:
        steps.remove(step)
    step.map.waiters -= 1
    waiting.loud -= not step.is_quiet
    waiting.owing -= step.owed != 0
    step.is_quiet = True
    take_worker_events(step)
    if step.until == HANDLER:
        fp_code_set_exception_table(<PyCodeObject *>step.map.code, step.memo)
    return 1


cdef int take_worker_events(Step step) except -1:
    if step.has_workers:
        step.has_workers = False
        step.events.extend(_fenv.worker_events(step.workers_seen))
    return 0


def latest_serial():
    return waiting.serials


def is_open(Py_ssize_t serial):
    """Whether the step with this serial is still waited for."""
    return any([
        (<Step>step).serial == serial for steps in list(waiting.by_frame.values()) for step in steps
    ])


def steps_from(frame):
    """The steps of a frame and of its callers, innermost first."""
    cdef list found = []
    while waiting.by_frame and frame is not None:
        found += waiting.by_frame.get(frame, ())
        frame = frame.f_back
    return found


cdef Step tie(frame, int offset, bint may_hold_operands):
    """The step for an event that happened in a frame, or in fptrap's code called from it."""
    while frame_map(frame).ours and frame.f_back is not None:
        frame, offset = frame.f_back, -1
    cdef Step step = wait(frame, NEXT, offset)
    cdef Instruction *instruction = step.map.at(step.offset)
    if may_hold_operands and step.operands is None:
        if step.map.at(PyFrame_GetLasti(<PyFrameObject *>frame)) == instruction:
            step.operands = step.map.operands(frame, step.offset, True)
            if step.operands is None and step.map.has_callee(frame, step.offset):
                step.starred_callee = callee_of(frame, instruction)
    return step


cdef object callee_of(frame, Instruction *about_to_run):
    """This is known for a starred call too, whose arguments are not."""
    if about_to_run.role != CALL or about_to_run.depth < about_to_run.operands:
        return None
    cdef PyObject *callee = fp_frame_slot(<PyFrameObject *>frame, about_to_run.base)
    callee = callee or fp_frame_slot(<PyFrameObject *>frame, about_to_run.base + 1)
    return <object>callee if callee else None


cdef object top_of_stack(frame, Instruction *about_to_run):
    if about_to_run.depth <= 0:
        return NO_RESULT
    cdef PyObject *top = fp_frame_slot(<PyFrameObject *>frame, about_to_run.depth - 1)
    return <object>top if top else NO_RESULT
