"""Whose code a frame runs, and stacks without fptrap's own frames."""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject

from fptrap cimport _fenv
from fptrap.cpython cimport hooks
from fptrap.cpython.bytecode cimport code_map, frame_map, known_map
from fptrap.cpython.frames cimport (
    PyCodeObject,
    PyEval_GetFrame,
    PyFrame_GetLasti,
    PyFrameObject,
    PyThreadState_Get,
    fp_extend_recursion,
)
from fptrap.cpython.hooks cimport HEADROOM

from fptrap.cpython import bytecode


cdef extern from "Python.h":
    PyObject *PyEval_GetGlobals()


cdef str OUR_FOLDER = bytecode.FOLDER


@cython.final
cdef class Owners:
    cdef object classify
    # Most code is met only to be passed over, and needs no map of its own for that.
    cdef dict by_file
    cdef int version
    cdef object runner
    cdef tuple by_prefix


cdef Owners owners = Owners()
owners.by_file, owners.version, owners.by_prefix = {}, 1, ()


def classify_with(classify, dict by_prefix):
    """Forget what is known, and ask `classify(code, frame or None)` from now on.

    It is spared the files for which the first prefix that fits has an owner.
    """
    owners.classify, owners.by_file, owners.by_prefix = classify, {}, tuple(by_prefix.items())
    owners.version += 1
    hooks.forget_code()


def end_stacks_at(code):
    """Name the code that runs the program. The launcher beyond it is no part of that."""
    owners.runner = code


cpdef int owner(frame) except -1:
    return owner_of(frame, frame_map(frame))


def owner_of_code(code):
    """For code that may never have been seen in a frame."""
    cdef int whose = known_owner(code)
    return whose if whose and whose != USER else owner_of(None, code_map(code))


def known_as_user(code):
    """Whether it is the user's, and has been met in a frame: so it has run under a watch."""
    cdef CodeMap mapped = known_map(code)
    return mapped is not None and mapped.has_module and mapped.owner == USER


cdef int owner_of(frame, CodeMap mapped) except -1:
    if mapped.owner_version == owners.version and (mapped.has_module or frame is None):
        return mapped.owner
    code = <object>mapped.code
    file = code.co_filename
    if frame is not None:
        module = dict.get(frame.f_globals, "__name__")
        mapped.memo["module"] = module if type(module) is str else None
        mapped.has_module = True
    whose = OURS if mapped.ours else owners.by_file.get(file)
    cdef bint speaks_for_file = not file.startswith("<") or file.startswith("<frozen ")
    if whose is None:
        whose = by_prefix(file)
    if not whose or whose == USER:
        saved = _fenv.pause()
        fp_extend_recursion(PyThreadState_Get(), HEADROOM)
        try:
            whose = owners.classify(code, frame)
        finally:
            fp_extend_recursion(PyThreadState_Get(), -HEADROOM)
            _fenv.resume(saved)
    if not whose:
        return USER  # For now: it takes a frame to tell.
    if whose == GENERATED:
        whose = LIBRARY
    elif speaks_for_file:
        owners.by_file[file] = whose
    mapped.owner, mapped.owner_version = whose, owners.version
    mapped.needs_renewal |= mapped.any_disabled
    return mapped.owner


cdef int known_owner(code) noexcept:
    """0 if it would take Python code to tell."""
    cdef CodeMap mapped = known_map(code)
    if mapped is not None and mapped.owner_version == owners.version:
        return mapped.owner
    cdef str file = <str>(<PyCodeObject *>code).co_filename
    cdef PyObject *whose = PyDict_GetItem(owners.by_file, file)
    if whose:
        return <object>whose
    cdef int found = OURS if file.startswith(OUR_FOLDER) else by_prefix(file)
    if found:
        owners.by_file[file] = found
    return found


cdef int running_owner(code) noexcept:
    """The same for the running code. What `dataclass` or the like compiles is its module's."""
    cdef int whose = known_owner(code)
    if whose or not (<str>(<PyCodeObject *>code).co_filename).startswith("<"):
        return whose
    cdef dict names = <dict>PyEval_GetGlobals()
    home, module = dict.get(names, "__file__"), dict.get(names, "__name__")
    return by_prefix(home) if type(home) is type(module) is str and module != "__main__" else 0


cdef int by_prefix(str file) noexcept:
    for prefix, whose in owners.by_prefix:
        if file.startswith(<str>prefix):
            return whose
    return 0


cpdef object program_frame(frame=None):
    """The innermost frame, from this one or the running one outwards, that is not fptrap's."""
    if frame is None and PyEval_GetFrame():
        frame = <object>PyEval_GetFrame()
    while frame is not None and frame_map(frame).ours:
        frame = frame.f_back
    return frame


cpdef object user_frame(frame):
    """The innermost frame of user code from this one outwards, or None."""
    while frame is not None and owner(frame) != USER:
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
    cdef CodeMap mapped
    if frame is None:
        frame = program_frame()
    while frame is not None and not (has_user and len(stack) >= MOST_FRAMES):
        mapped = frame_map(frame)
        if mapped.code == <void *>owners.runner and stack:
            break
        whose = owner_of(frame, mapped)
        if whose != OURS and (whose == USER or len(stack) < MOST_FRAMES):
            offset = offset if offset >= 0 else PyFrame_GetLasti(<PyFrameObject *>frame)
            stack.append((<object>mapped.code, 2 * mapped.at(offset).head))
        has_user |= whose == USER
        frame, offset = frame.f_back, -1
    return stack
