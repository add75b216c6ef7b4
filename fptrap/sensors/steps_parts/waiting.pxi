# The steps that the judge is waiting for, by frame.

cpdef enum Until:
    # The frame's next instruction, whichever it is.
    NEXT
    # The end of one particular instruction, which is still to come.
    DONE
    # The frame's return, yield or unwinding.
    EXIT
    # The handler of an exception that was raised under a borrowed exception table.
    HANDLER

cdef dict waiting = {}
cdef Py_ssize_t owing_steps = 0


@cython.freelist(8)
cdef class Step:
    """One run of one instruction, or of one frame, whose outcome the judge wants to see."""

    cdef readonly object frame
    cdef readonly CodeMap map
    cdef readonly Until until
    cdef readonly int offset
    cdef readonly list events, suspects
    #: The instruction's operands, if they could be held.
    cdef public list operands
    #: What a starred call calls. Its operands cannot be held.
    cdef readonly object starred_callee
    #: Whether thorough mode is to look at the result.
    cdef public bint checked
    #: Whether the instruction's flags cannot be seen, so that its result has to tell.
    cdef readonly bint unflagged
    #: Whether it calls a parallel kernel, whose operands have to tell as well.
    cdef readonly bint is_kernel
    #: If it may write into its operands: the bits that they held before, or None if not known.
    cdef readonly object held_before
    #: Whether a birth in a callback has been judged since it began.
    cdef readonly bint explained
    #: What to raise in the frame: an object whose take() gives the exception once.
    cdef public object delivery
    cdef public object memo
    # Whether it calls a ufunc, and the flags that were taken from that one's callbacks.
    cdef bint calls_ufunc
    cdef int owed
    # Whether it runs without traps, and the state to go back to.
    cdef bint muted
    cdef unsigned unmuted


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
    step.events, step.suspects = [], []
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
    global owing_steps, lingering
    cdef list steps = waiting.get(step.frame)
    if step is lingering:
        lingering = None
    if step.muted:
        unmute(step)
    if steps is None or step not in steps:
        return 0
    if len(steps) == 1:
        del waiting[step.frame]
    else:
        steps.remove(step)
    step.map.waiters -= 1
    owing_steps -= step.owed != 0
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


cpdef int explain_open_steps() except -1:
    """A birth has reached user code, which accounts for any NaN in the calls around it."""
    cdef Step step
    for step in steps_from(program_frame()) if waiting else ():
        step.explained = True
    return 0
