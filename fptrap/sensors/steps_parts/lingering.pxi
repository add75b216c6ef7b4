# A step that is kept only for its memo. It keeps the hooks on, in 3.11 for every line, so it is
# given up once that has cost as much as making the memo again would.

cdef enum:
    # In calls of Python functions, to each of which the hooks add about a microsecond.
    LEAST_PATIENCE = 100

cdef Step lingering = None
cdef Py_ssize_t patience = 0


def linger(Step step, double seconds):
    """Let a step go early, although its memo took this long to make, if no suspect is left."""
    global lingering, patience
    lingering, patience = step, LEAST_PATIENCE + <Py_ssize_t>(seconds * 1e6)


cdef int lose_patience() except -1:
    global patience
    cdef Step step, idle = lingering
    patience -= 1
    if patience > 0 or idle is None or owing_steps:
        return 0
    patience = LEAST_PATIENCE
    for steps in list(waiting.values()):
        for step in steps:
            if step.delivery is not None or any([not each.settled for each in step.suspects]):
                return 0
    return remove(idle)
