# Whose code a frame runs, and stacks without fptrap's own frames.

cpdef enum Origin:
    OURS = 1
    STANDARD
    # The part of the standard library that runs tasks for other threads and processes.
    EXECUTOR
    LIBRARY
    USER

cpdef enum:
    MOST_FRAMES = 200

cdef int origin_version = 1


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
