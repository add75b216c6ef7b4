# How a trap switches the hooks on. This may run inside the signal handler, so nothing that it
# calls runs any Python code.


def install_traps(bint may_step):
    """Install the signal handler, for good. Returns whether a real trap arrived."""
    cdef fp_wakers wakers
    wakers.now, wakers.without_gil, wakers.soon = wake_now, hooks.expect_without_gil, wake_soon
    return _fenv.install(&wakers, may_step)


cdef void wake_now(int may_hold_operands) noexcept:
    cdef PyObject *kind
    cdef PyObject *value
    cdef PyObject *traceback
    # On 3.11 an allocation can start a collection, and with it any finalizer.
    cdef bint collecting = PyGC_Disable()
    PyErr_Fetch(&kind, &value, &traceback)
    fp_extend_recursion(PyThreadState_Get(), HEADROOM)
    try:
        wake(may_hold_operands)
    except BaseException:
        pass  # Out of memory. The event stays in the pool for the next wake-up.
    fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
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
            hooks.expect_after_callback(frame, frame_map(frame))
            frame = frame.f_back
        return 0
    collect(frame, -1, may_hold_operands)
    tie(frame, -1, False)
    return 0


cdef int wake_soon(void *unused) noexcept:
    if fp_is_finalizing():
        return 0
    fp_extend_recursion(PyThreadState_Get(), HEADROOM)
    try:
        for frame in hooks.innermost_frames():
            frame = program_frame(frame)
            if frame is not None:
                hooks.expect_instruction(frame, frame_map(frame), -1)
                wait(frame, NEXT)
        hooks.expect_in_all_threads()
    finally:
        fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
    return 0
