# Exceptions of signal handlers that struck inside a hook.


cdef extern from "Python.h":
    """
    PyAPI_FUNC(int) _PyOS_IsMainThread(void);
    """
    bint _PyOS_IsMainThread()
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument)
    void PyErr_SetObject(object kind, object value)

cdef list postponed = []


cdef object postpone(error):
    """Have a signal handler's exception raised where Python itself would raise it.

    A hook also runs where an exception would skip clean-up, as just before a call of __exit__.
    """
    if error is None or not _PyOS_IsMainThread() or Py_AddPendingCall(raise_postponed, NULL):
        return error
    postponed.append((getpid(), error))
    return None


cdef int raise_postponed(void *unused) noexcept:
    process, error = postponed.pop(0)
    if process != getpid():  # Another thread has forked meanwhile.
        return 0
    PyErr_SetObject(type(error), error)
    return -1
