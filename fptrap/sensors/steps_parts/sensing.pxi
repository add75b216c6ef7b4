# Taking events from the sensors, and tying each to the instruction in which it happened.

cdef object swept = _local()
# Since 3.13 a JIT may leave the instruction pointer stale, and with it our idea of the stack.
cdef bint jit_is_on = hasattr(sys, "_jit") and sys._jit.is_enabled()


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
            hold(step, step.map.operands(frame, step.offset))
    return step


cdef int hold(Step step, list operands) except -1:
    step.operands = operands
    if operands is None:
        step.starred_callee = callee_of(step.frame, step.map.at(step.offset))
    return 0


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


cdef inline bint has_polled_flags() noexcept:
    return polled_flags and _fenv.fetestexcept(polled_flags)


cdef int sweep(frame) except -1:
    cdef int flags = _fenv.sweep_flags(polled_flags)
    if flags:
        if flags & ~getattr(swept, "flags", 0):
            swept.flags = swept_flags() | flags
        note_swept(frame, flags, False)
    return flags


cdef object sense(frame, int offset):
    """Collect what the sensors have seen up to the instruction at `offset`, and re-arm them."""
    if brief.frame is frame:
        end_brief(UNKNOWN)
    cdef int flags = sweep(frame) if polled_flags else 0
    if flags:
        tie(frame, offset, False).events.extend(_fenv.flag_events(flags))
    if not _fenv.needs_attention():
        return None
    collect(frame, offset, False)
    error = ask(judge.attend, ()) if _fenv.needs_refresh() else None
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
    if _fenv.needs_attention() or has_polled_flags():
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
