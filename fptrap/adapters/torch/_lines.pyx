"""Where the program is when an autograd node is made.

Each node asks torch for its number, through the PLT. Standing in for that call costs a fraction of
what anomaly mode does. But numbers are by thread, and an extension may draw some unseen; so this
is only done while one thread is seen to draw them all.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uint64_t

from fptrap cimport _fenv
from fptrap.cpython.bytecode cimport code_map
from fptrap.cpython.frames cimport (
    FP_FREE_THREADED,
    PyThreadState_Get,
    fp_place,
    fp_place_argument,
    fp_step_outwards,
    fp_thread_place,
)
from fptrap.sensors.owners cimport OURS, USER, known_owner

from fptrap.adapters.torch import private
from fptrap.sensors.owners import capture, owner_of_code


cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident() nogil
    void PyErr_SetInterrupt()


cdef enum:
    # A larger graph has its further lines from anomaly mode.
    MOST_NODES = 32768
    MOST_TRACES = 4096

cdef object MODULE_CALL = private.MODULE_CALL


# What the frames show; borrowed from them. The places are the innermost, and that in user code.
cdef struct Sighting:
    void *codes[2]
    int offsets[2]
    void *inner
    void *outer


cdef class Trace(list):
    """Where the program is: its stack, and weakly the outermost and innermost module being called.

    Anomaly mode stores it as a formatted stack, and so it is an empty list of lines.
    """

    cdef readonly list stack
    cdef readonly object outer, inner
    cdef Sighting seen


cdef int look(Sighting *seen, bint wants_places) except -1:
    """Each new node has this run, so it makes no objects."""
    cdef fp_place place
    cdef int whose, count = 0
    cdef bint has_more = fp_thread_place(PyThreadState_Get(), 0, &place)
    seen.codes[0] = seen.codes[1] = seen.inner = seen.outer = NULL
    seen.offsets[0] = seen.offsets[1] = 0
    while has_more:
        if <void *>place.code == <void *>MODULE_CALL:
            module = fp_place_argument(&place)
            seen.outer = <void *>module
            seen.inner = seen.inner or seen.outer
        elif wants_places:
            whose = known_owner(<object>place.code) or owner_of_code(<object>place.code)
            wants_places = whose != USER
            if whose == USER or not (count or whose == OURS):
                seen.codes[count], seen.offsets[count] = place.code, place.offset
                count += 1
        has_more = fp_step_outwards(&place)
    return 0


cdef Trace make(Sighting *seen, list stack):
    cdef Trace made = Trace.__new__(Trace)
    cdef int index
    made.seen, made.stack = seen[0], stack
    for index in range(2):
        if seen.codes[index]:
            code = <object>seen.codes[index]
            stack.append((code, 2 * code_map(code).at(seen.offsets[index]).head))
    if seen.inner:
        made.inner = PyWeakref_NewRef(<object>seen.inner, None)
        made.outer = PyWeakref_NewRef(<object>seen.outer, None)
    return made


cdef bint shows(Trace known, Sighting *seen) except -1:
    """It holds its code, but another module may have come to lie where its own did."""
    cdef int index
    for index in range(2):
        if known.seen.codes[index] != seen.codes[index]:
            return False
        if known.seen.offsets[index] != seen.offsets[index]:
            return False
    if known.seen.inner != seen.inner or known.seen.outer != seen.outer:
        return False
    return not seen.inner or (known.inner() is not None and known.outer() is not None)


def trace(frame=None):
    cdef Sighting seen
    look(&seen, False)
    return make(&seen, capture(frame))


cdef list known_traces = [None] * MOST_TRACES


cpdef Trace short_trace():
    """Of the stack, this has only the innermost place and the innermost in user code."""
    cdef Sighting seen
    look(&seen, True)
    cdef uint64_t key = <size_t>seen.codes[0] + 3 * <size_t>seen.codes[1] + 7 * <size_t>seen.inner
    key = (key + (<uint64_t>seen.offsets[1] << 20) + seen.offsets[0]) * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t slot = (key >> 40) % MOST_TRACES
    known = known_traces[slot]
    if known is None or not shows(known, &seen):
        known = known_traces[slot] = make(&seen, [])
    return known


ctypedef uint64_t (*Drawer)() noexcept nogil

cdef struct Numbered:
    uint64_t number
    PyObject *trace

cdef struct State:
    # The one thread, and the number that it is to draw next.
    unsigned long thread
    uint64_t expected
    # That number at the end of the last pass, or 0 before the first.
    uint64_t after_pass
    # Numbers below this may also be those of other nodes, which have no line.
    uint64_t foreign
    bint is_wanted, is_noting, is_spoiled

cdef Numbered numbered[MOST_NODES]
cdef State state
cdef Drawer original = NULL
cdef object give_way = None


cdef uint64_t draw() noexcept nogil:
    cdef uint64_t number = original()
    if not state.thread:
        state.thread, state.expected = PyThread_get_thread_ident(), number
    if state.thread == PyThread_get_thread_ident() and number == state.expected:
        state.expected += 1
    else:
        state.is_spoiled = True
        if not state.is_wanted:
            state.foreign = max(state.foreign, number + 1)
    if state.is_noting:
        with gil:
            try:
                note(number)
            except KeyboardInterrupt:
                PyErr_SetInterrupt()
    return number


cdef inline bint is_able() noexcept:
    return state.after_pass and not state.is_spoiled and (
        state.expected - state.after_pass < MOST_NODES
    )


cdef int note(uint64_t number) except -1:
    cdef Numbered *slot = &numbered[number % MOST_NODES]
    if not is_able():
        give_way()  # This is in time for the node that is being made.
        return 0
    found = short_trace()
    cdef PyObject *earlier = slot.trace
    Py_INCREF(found)
    slot.number, slot.trace = number, <PyObject *>found
    Py_XDECREF(earlier)
    return 0


def connect(use_anomaly_mode):
    """This takes effect where traps do."""
    global give_way
    give_way = use_anomaly_mode
    name = b"_ZN2at15sequence_number17get_and_incrementEv"
    if not (original or FP_FREE_THREADED):
        _fenv.redirect_within(b"/libtorch_cpu.so", name, <void *>draw, <void **>&original)
        if original:
            _fenv.redirect_within(b"/libtorch_python.so", name, <void *>draw, NULL)


def switch(bint wanted, bint is_allowed):
    """Say whether new nodes are to have their lines. Returns whether they get them from here."""
    state.is_wanted, state.is_noting = wanted, wanted and is_allowed and is_able()
    return state.is_noting


def switch_off():
    """Returns whether nodes had their lines from here. If not, nothing changes."""
    if not state.is_noting:
        return False
    state.is_wanted = state.is_noting = False
    return True


def end_graph():
    """A pass has freed its graph."""
    state.after_pass = state.expected


def of_node(uint64_t number):
    cdef Numbered *slot = &numbered[number % MOST_NODES]
    is_known = slot.trace != NULL and slot.number == number and number >= state.foreign
    return <object>slot.trace if is_known else None
