# What the hooks call: each step that is over goes to the judge, whose exception is raised.


cdef class Router(hooks.Listener):
    cdef object instruction(self, frame, CodeMap mapped, int offset):
        global muting_credit
        cdef Instruction *instruction = mapped.at(offset)
        muting_credit -= muting_credit > 0
        if mapped.ours or _fenv.is_paused():
            return None
        error = None
        if brief.frame is frame and instruction != mapped.at(brief.offset):
            end_brief(top_of_stack(frame, instruction))
        cdef bint after_arithmetic = instruction.occasions & AFTER_ARITHMETIC
        if owing_steps and after_arithmetic and numpy_cleared_flags(frame, mapped, instruction):
            note_swept(frame, 0, True)
        if _fenv.needs_attention() or (after_arithmetic and has_polled_flags()):
            error = sense(frame, 2 * instruction.previous if instruction.previous >= 0 else offset)
            error = postpone(error)
        if mapped.waiters or FP_FREE_THREADED:  # Without a GIL the count may be off.
            for step in tuple(waiting.get(frame, ())):
                failure = finish(step, offset)
                error = failure if error is None else error
        # sys.monitoring sends no event that was switched on during the very same instruction.
        leaves = FP_FRAMES_READABLE and instruction.leaves
        if error is None and leaves and waiting and frame in waiting:
            value = top_of_stack(frame, instruction)
            return self.left(frame, None if value is UNKNOWN else value, False)
        if error is not None or offset != 2 * instruction.first:
            return error
        if (thorough or polls_libraries) and instruction.occasions & operand_occasions(mapped):
            if self.polls(frame, mapped):
                prepare(frame, mapped, offset)
        if instruction.muted and muting_credit:
            mute(frame, mapped, offset)
        return None

    cdef object started(self, frame):
        global muting_credit
        if _fenv.is_paused():
            return None
        muting_credit -= muting_credit > 0
        if lingering is not None and not FP_FREE_THREADED:
            lose_patience()
        if muting_credit and frame_map(frame).has_muted:
            hooks.keep_hooks_in(frame)
        error = None
        if _fenv.needs_attention() or has_polled_flags():
            error = sense(running_caller(frame), -1)
        if owing_steps:
            note_swept(frame, 0, False)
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
            elif step.events or step.suspects or (step.checked and not FP_FRAMES_READABLE):
                failure = ask(judge.completed, (step, UNKNOWN if unwinding else value))
            else:
                failure = None
            error = failure if error is None else error
            if step.delivery is not None and program_frame(frame.f_back) not in (None, frame):
                wait(program_frame(frame.f_back), NEXT).delivery = step.delivery
        if owing_steps:
            give_back(frame)
        return error

    cdef object failed(self, failure):
        error = ask(judge.failed, (failure,)) if isinstance(failure, Exception) else failure
        return postpone(error)

    cdef bint polls(self, frame, CodeMap mapped) except -1:
        if _fenv.is_paused() and frame is <object>PyEval_GetFrame():
            return False  # The judge has called it.
        cdef int whose = origin_of(frame, mapped)
        return whose == USER or (whose >= EXECUTOR and polls_libraries)

    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept:
        if not (polls_libraries or thorough) or mapped.origin < EXECUTOR:
            return False
        cdef int wanted = operand_occasions(mapped) | AFTER_ARITHMETIC
        return not FP_FRAMES_READABLE or mapped.unit(offset).occasions & wanted != 0

    cdef bint waits_for(self, frame) except -1:
        if (muting_credit and frame_map(frame).has_muted) or frame is brief.frame:
            return True
        return frame in waiting

    cdef bint is_idle(self) noexcept:
        return not waiting and not muting_credit and brief.frame is None


cdef int RESUME = opcode.opmap["RESUME"]


cdef object running_caller(frame):
    """A collection can run its callbacks on top of a frame that has not done anything yet."""
    caller = frame.f_back or frame
    if frame_map(caller).at(PyFrame_GetLasti(<PyFrameObject *>caller)).opcode == RESUME:
        return caller.f_back or caller
    return caller


cdef bint shows_result(Instruction *instruction, Instruction *reached) noexcept:
    """Without the stack: whether a variable or the frame's exit is about to get the result."""
    if reached.depth <= instruction.base:
        return False
    # An operator's flag says enough, and raising at the exit would be too late for `except`.
    return reached.assigns or (reached.leaves and instruction.role == CALL)


cdef object finish(Step step, int offset):
    """Judge a step whose frame has come to the instruction at `offset`."""
    cdef Instruction *instruction = step.map.at(step.offset)
    cdef Instruction *reached = step.map.at(offset)
    cdef bint just_done = reached.previous == instruction.head
    if step.until == DONE and not just_done:
        return None
    if step.until == NEXT and reached == instruction and offset > 2 * reached.first:
        return None  # Only a prefix has run.
    if not FP_FRAMES_READABLE and step.until == NEXT and shows_result(instruction, reached):
        return None
    if step.until == EXIT or not remove(step):
        return None
    result = top_of_stack(step.frame, reached) if just_done and instruction.pushes else UNKNOWN
    error = None
    if step.events and tallies and count_as_repeat(step, result):
        step.events = []
    elif step.events or step.suspects or step.is_kernel or (
        (step.checked or step.unflagged) and looks_bad(result)
    ):
        error = ask(judge.completed, (step, result))
    if error is None and step.delivery is not None:
        if just_done or raising.same_handler(step.frame.f_code, step.offset, offset):
            error = delivered(step)
    return raise_as(step, offset, error) if error is not None and just_done else error


cdef object top_of_stack(frame, Instruction *about_to_run):
    if about_to_run.depth <= 0:
        return UNKNOWN
    cdef PyObject *top = fp_frame_slot(<PyFrameObject *>frame, about_to_run.depth - 1)
    return <object>top if top else UNKNOWN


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
