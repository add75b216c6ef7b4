# np.vectorize warns of the flags that its Python callbacks leave set. Polling takes those, so it
# gives them back whenever a callback returns.


cdef int note_swept(frame, int flags, bint replace) except -1:
    """Owe flags to the ufunc calls around a frame; instead of the earlier ones, if `replace`."""
    global owing_steps
    cdef Step step
    callee = None
    while waiting and frame is not None:
        for step in waiting.get(frame, ()):
            if step.calls_ufunc and (callee is not None or step.owed):
                owing_steps -= step.owed != 0
                step.owed = flags if replace else step.owed | flags
                owing_steps += step.owed != 0
                if callee is not None and step.owed:
                    wait(callee, EXIT)
        callee, frame = frame, frame.f_back
    return 0


cdef bint numpy_cleared_flags(frame, CodeMap mapped, Instruction *instruction) except -1:
    """Whether the instruction before was NumPy's arithmetic, which starts by clearing them."""
    cdef int role = mapped.units[instruction.previous].role
    result = top_of_stack(frame, instruction)
    return (role == CALL or role == OPERATOR) and not strncmp(Py_TYPE(result).tp_name, "numpy.", 6)


cdef int give_back(frame) except -1:
    cdef Step step
    for step in waiting.get(frame.f_back, ()):
        if step.owed:
            _fenv.restore_flags(step.owed)
    return 0
