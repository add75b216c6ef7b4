"""Finding NaNs and Infs inside any object, without running its code or computing anything lazy.

Objects are opened the way the garbage collector opens them, so pandas frames, sparse matrices and
result objects need no code of their own. Only what holds numbers in raw memory is registered.
"""

import array
import bisect
import collections
import gc
import itertools
import math
import types
import weakref

from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.type cimport PyType_IsSubtype
from libc.string cimport strcmp

from fptrap.values.addresses cimport Addresses, begin_set, end_set, is_new
from fptrap.values.arrays cimport (
    INF,
    NAN,
    Array,
    classify_number,
    of_buffer,
    of_number,
    scanned,
    small_ndarray_holds,
)
from fptrap.values.ndarrays cimport fields_of
from fptrap.cpython.frames cimport FP_FREE_THREADED


cdef extern from "Python.h":
    bint PyObject_IS_GC(object)


#: How many objects one search visits, and how deep it goes.
MOST_OBJECTS = 100_000
MOST_DEPTH = 32

cdef enum:
    # The same for a first look, which is taken at every result that is checked.
    MOST_AT_A_LOOK = 1000
    # Visiting an object takes about as long as scanning so many elements.
    ELEMENTS_PER_OBJECT = 1000
    # Once so many looks have got lost in webs of objects, they go ever less far into those.
    MOST_WEBS = 64
    FEWEST_IN_A_WEB = 24
    LATEST_TYPES = 509
    MOST_PLAIN_ITEMS = 8

cdef enum Treatment:
    SKIP, NUMBER, BUFFER, VIEW, LIST, CONTAINER, METHOD, OBJECT

# Where a value was found; each is a narrower place than the one before.
cdef enum Place:
    IN_LIST, IN_CONTAINER, IN_OBJECT

cdef tuple READABLE = ("__dlpack__", "__arrow_c_stream__", "__arrow_c_array__")

cdef dict views = {}
cdef list protocols = []
cdef dict treatments = {}
cdef list latest = [(None, None, None)] * LATEST_TYPES
cdef dict constants = {}
cdef list closed = [
    type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType,
    types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, types.TracebackType,
    weakref.ref, str, slice, range, bytes, int, type(None), BaseException,
]

cdef Py_ssize_t visited = 0, webs = 0


cdef void forget_webs() noexcept:
    global webs
    webs = 0


cdef Py_ssize_t work() noexcept:
    """A running count of what searches have cost, in elements scanned."""
    return scanned() + ELEMENTS_PER_OBJECT * visited


cdef Py_ssize_t objects_visited() noexcept:
    return visited


cdef class Table:
    """Named columns: all their names, the views of the bad ones, and how many hold floats."""

    cdef readonly object names
    cdef readonly list bad
    cdef readonly int floats

    def __init__(self, names, list bad not None, int floats):
        self.names, self.bad, self.floats = names, bad, floats
        for column in bad:
            (<Array?>column).is_column = True


cdef class Memory:
    """The memory of some views. It holds them, so that nothing else can come to lie there."""

    def __init__(self, views=()):
        self.views, self.starts, self.ends = list(views), [], []
        for start, end in sorted([view.extent() for view in self.views]):
            if self.ends and start <= self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], end)
            else:
                self.starts.append(start)
                self.ends.append(end)

    cpdef bint overlaps(self, Array view) except -1:
        if not self.starts:
            return False
        start, end = view.extent()
        before = bisect.bisect_left(self.starts, end)
        return before and self.ends[before - 1] > start


def register(base, make_view, bint is_buffer=False):
    """Teach the search a type, and its subclasses.

    `make_view(value)` returns an Array, a Table, a list of values to look into instead, or None.
    Unless it `is_buffer`, the value itself has to be the holder of what it returns.
    """
    views[base] = BUFFER if is_buffer else VIEW, make_view
    forget_treatments()


cdef inline Array plain_view(value):
    """A first look at a NumPy array needs no Python code."""
    return of_buffer(value) if fields_of(value) else None


cdef bint is_ndarray_of(value, bytes kinds) noexcept:
    return fields_of(value) and fields_of(value).dtype.kind in kinds


def register_protocols(read):
    """Name the maker of views for other types with a buffer, DLPack or Arrow's C interface."""
    protocols[:] = [read]
    forget_treatments()


def register_constants(*numbers):
    """Name float objects such as numpy.nan, which no operation can have made."""
    constants.update({id(number): number for number in numbers})


def is_constant(value):
    return id(value) in constants


cdef int forget_treatments() except -1:
    treatments.clear()
    latest[:] = [(None, None, None)] * LATEST_TYPES
    return 0


cdef tuple treatment_of(kind):
    cdef Py_ssize_t slot = (<size_t><PyObject *>kind >> 4) % LATEST_TYPES
    known = latest[slot]
    if (<tuple>known)[2] is kind:
        return <tuple>known
    # Keyed by address: a metaclass may hash as it likes. The entry keeps the class alive.
    key = <size_t><PyObject *>kind
    known = treatments.get(key)
    if known is None:
        if len(treatments) > 4096:
            forget_treatments()
        known = treatments[key] = (*choose_treatment(kind), kind)
    latest[slot] = known
    return <tuple>known


cdef bint derives(kind, base) noexcept:
    return PyType_IsSubtype(<type>kind, <type>base)


cdef tuple choose_treatment(kind):
    if derives(kind, float) or derives(kind, complex):
        return NUMBER, None
    bases = type.__dict__["__mro__"].__get__(kind)
    for base in bases:
        for registered, treatment in views.items():
            if base is registered:
                return treatment
    if any([derives(kind, base) for base in closed]):
        return SKIP, None
    if derives(kind, list) or derives(kind, collections.deque):
        return LIST, None
    if any([derives(kind, base) for base in (tuple, dict, type({}.values()), type({}.items()))]):
        return CONTAINER, None
    if kind is types.MethodType or derives(kind, types.BuiltinMethodType):
        return METHOD, None
    cdef dict names = {}
    for base in reversed(bases):
        names.update(type.__dict__["__dict__"].__get__(base))
    # A `__buffer__` that is written in Python may do anything.
    is_native = type(names.get("__buffer__")) is types.WrapperDescriptorType
    if protocols and (any([name in names for name in READABLE]) or (is_native and is_typed(kind))):
        return VIEW, protocols[0]
    return OBJECT, any([name in names for name in ("__array__", *READABLE)])


cdef bint is_typed(kind) noexcept:
    return not derives(kind, bytearray) and strcmp((<PyTypeObject *>kind).tp_name, "mmap.mmap")


cdef int append_referent(PyObject *referent, void *found) except -1:
    (<list>found).append(<object>referent)
    return 0


cdef list referents(value):
    if FP_FREE_THREADED:  # Only the collector can hold the other threads still meanwhile.
        return gc.get_referents(value)
    cdef list found = []
    cdef PyTypeObject *kind = Py_TYPE(value)
    if PyObject_IS_GC(value) and kind.tp_traverse:
        kind.tp_traverse(<PyObject *>value, append_referent, <void *>found)
    return found


cpdef bint is_data(value) except -1:
    """Whether it is of a registered type, such as an array or a table."""
    cdef int treatment = treatment_of(type(value))[0]
    return treatment == BUFFER or treatment == VIEW


cdef bint has_no_numbers(value) except -1:
    return <int>treatment_of(type(value))[0] == SKIP


def opened(value):
    """What the maker of a registered type gives; for a number its view, and otherwise None."""
    treatment, make_view, _ = treatment_of(type(value))
    if treatment == NUMBER:
        return of_number(value)
    return make_view(value) if treatment == BUFFER or treatment == VIEW else None


cpdef Array view(value):
    """The view of a number or an array; None for anything else."""
    seen = opened(value)
    return seen if type(seen) is Array else None


cpdef int holds(value, int bits, Floats floats=ANYWHERE) except -1:
    """Which of `bits` the first bad data found in a value has; 0 if there is none."""
    if type(value) is float:
        return classify_number(PyFloat_AS_DOUBLE(value)) & bits
    cdef int found = small_ndarray_holds(value)
    if found >= 0:
        return found & bits
    cdef Array seen = plain_view(value)
    if seen is not None:
        return seen.holds(bits)
    cdef tuple treatment = treatment_of(type(value))
    if <int>treatment[0] == SKIP:
        return 0
    if <int>treatment[0] == NUMBER:
        return of_number(value).holds(bits)
    made = treatment[1](value) if <int>treatment[0] == BUFFER else None
    if type(made) is Array:
        return (<Array>made).holds(bits)
    return Search((value,), bits, floats).bits


cdef bint is_plainly_clean(value, int depth) except -1:
    """What most calls return needs no search: a few numbers and small arrays in a container."""
    global visited
    if type(value) is float:
        return not classify_number(PyFloat_AS_DOUBLE(value))
    if value is None or type(value) is bool or type(value) is int:
        return True
    if type(value) is not tuple and type(value) is not dict and type(value) is not list:
        return not small_ndarray_holds(value) or has_no_numbers(value)
    if not depth or len(value) > MOST_PLAIN_ITEMS:
        return False
    visited += 1
    if not value:
        return True
    for each in list(value.values()) if type(value) is dict else first_items(value, len(value)):
        if not is_plainly_clean(each, depth - 1):
            return False
    return True


cdef bint looks_bad(value, dict followed) except -1:
    """A first look, of bounded cost. It passes over the holders that are `followed`, by id."""
    if type(value) is float:
        return classify_number(PyFloat_AS_DOUBLE(value)) != 0
    if is_plainly_clean(value, 2):
        return False
    cdef Search look = Search.__new__(Search)
    look.is_rough, look.excepted = True, followed
    look.run((value,), NAN | INF, ANYWHERE, 1, MOST_AT_A_LOOK)
    return look.bits != 0


cpdef list holders_among(values, dict followed):
    """The holders that can be reached from some values, and are `followed`. No data is read."""
    cdef Search look = Search.__new__(Search)
    look.wanted = followed
    look.run(values, 0, ANYWHERE, MOST_AT_A_LOOK, MOST_AT_A_LOOK)
    return look.bad


cdef class Search:
    """The bad data that can be reached from some values.

    `bad` has up to `most_bad` views, and all the bad columns of a table. With `known`, those in
    that memory are passed over, and so are the registered constants. `names` has those of each
    table. `opaque` is the type of an array among the values whose numbers are out of reach.
    """

    def __init__(self, values, int bits, Floats floats=ANYWHERE, Memory known=None,
                 Py_ssize_t most_bad=1, Py_ssize_t most=MOST_OBJECTS):
        self.known = known
        self.run(values, bits, floats, most_bad, most)

    cdef int run(
        self, values, int bits, Floats floats, Py_ssize_t most_bad, Py_ssize_t most
    ) except -1:
        cdef Addresses met
        begin_set(&met)
        try:
            return self.walk(&met, values, bits, floats, most_bad, most)
        finally:
            end_set(&met)

    cdef int walk(
        self, Addresses *met, values, int bits, Floats floats, Py_ssize_t most_bad, Py_ssize_t most
    ) except -1:
        global visited, webs
        cdef list level = [(values, IN_CONTAINER, None)], deeper
        cdef int place, treatment, depth
        cdef Py_ssize_t left = most, before, left_in_objects = most, width
        cdef bint is_look = self.is_rough or self.wanted is not None
        if is_look and webs > MOST_WEBS:
            left_in_objects = max(most * MOST_WEBS // webs, <Py_ssize_t>FEWEST_IN_A_WEB)
        self.bad, self.names = [], []
        for depth in range(MOST_DEPTH):
            deeper = []
            for group, place, parent in level:
                for value in group:
                    if place == IN_OBJECT and left_in_objects <= 0:
                        self.cut_short = True
                        break
                    if type(value) is float and self.wanted is None:
                        if not classify_number(PyFloat_AS_DOUBLE(value)) & bits:
                            self.saw_floats |= place <= <int>floats
                            continue
                    treatment = treatment_of(type(value))[0]
                    if treatment == SKIP or not (treatment == NUMBER or is_new(met, <void *>value)):
                        continue
                    left -= 1
                    left_in_objects -= place == IN_OBJECT
                    webs += is_look and place == IN_OBJECT and not (left and left_in_objects)
                    visited += 1
                    if left < 0:
                        self.cut_short = True
                        return 0
                    if treatment <= VIEW:
                        before = len(self.bad)
                        parts = self.visit(
                            value, treatment, bits, place <= <int>floats, place == IN_OBJECT
                        )
                        if len(self.bad) > before and self.wanted is None:
                            name_by_key(self.bad[before], value, parent, before)
                            (<Array>self.bad[before]).is_attribute = place == IN_OBJECT
                        if len(self.bad) >= most_bad:
                            return 0
                        if parts is not None:
                            deeper.append((parts, place if place == IN_OBJECT else IN_LIST, None))
                        continue
                    if treatment == OBJECT and not depth and treatment_of(type(value))[1]:
                        self.opaque = type(value)
                    width = left_in_objects if place == IN_OBJECT else most
                    deeper.append(self.inside(value, treatment, place, width))
            level = deeper
            if not level:
                return 0
        self.cut_short = True
        return 0

    cdef object visit(self, value, int treatment, int bits, bint numbers_count, bint in_object):
        """Look at a number or at registered data. Returns the parts to look into, if any."""
        if self.wanted is not None and treatment != BUFFER:
            if id(value) in self.wanted:
                self.bad.append(value)
            return None
        if self.wanted is not None and is_ndarray_of(value, b"biufc"):
            if not (id(value) in self.wanted or <size_t>fields_of(value).base in self.wanted):
                return None
        if treatment == NUMBER:
            if not numbers_count or (self.known is not None and id(value) in constants):
                return None
            if self.is_rough and id(value) in constants and (in_object or value == value):
                return None
        if self.excepted and id(value) in self.excepted:
            return None
        if is_ndarray_of(value, b"biu"):
            return None
        if self.wanted is None and fields_of(value) and fields_of(value).axes:
            if not small_ndarray_holds(value):
                self.saw_floats = self.saw_arrays = True
                return None
        made = plain_view(value) if self.is_rough else None
        made = opened(value) if made is None else made
        if type(made) is Table:
            self.names.append((<Table>made).names)
            self.saw_floats |= (<Table>made).floats > 0
            self.saw_arrays |= (<Table>made).floats > 0
            for column in (<Table>made).bad:
                self.read(column, bits)
        elif type(made) is not Array:
            if made is None and treatment == VIEW and treatment_of(type(value))[1] in protocols:
                self.opaque = type(value)
            return made
        elif self.wanted is not None:
            if id((<Array>made).holder) in self.wanted:
                self.bad.append((<Array>made).holder)
        elif (<Array>made).layout.axes or numbers_count:
            self.saw_floats = True
            self.saw_arrays |= treatment != NUMBER
            self.read(made, bits)
        return None

    cdef int read(self, Array seen, int bits) except -1:
        if not bits:
            return 0
        cdef int found = seen.shows(bits) if self.is_rough else seen.holds(bits)
        if bits == NAN | INF and not self.is_rough:
            seen.held = found
        if found and not (self.known is not None and self.known.overlaps(seen)):
            self.bits |= found
            self.bad.append(seen)
        return 0

    cdef tuple inside(self, value, int treatment, int place, Py_ssize_t most):
        """The values in a container or object, where they lie, and the dict that has them."""
        global visited
        cdef bint is_bounded = self.is_rough or self.wanted is not None
        if treatment == METHOD:
            return (value.__self__,), place, None
        if treatment == OBJECT:
            return referents(value), IN_OBJECT, None
        if treatment == LIST and place != IN_OBJECT:
            place = IN_LIST
        if is_bounded and (type(value) is list or type(value) is tuple):
            parts = first_items(value, 10 * most)
        elif is_bounded and type(value) is dict:
            parts = list(itertools.islice((<dict>value).values(), 10 * most))
        else:
            # The garbage collector goes through a list or tuple from the back.
            parts = referents(value)[::1 if isinstance(value, dict) else -1]
        visited += len(parts) // 10
        return parts, place, value if isinstance(value, dict) else None


cdef list first_items(sequence, Py_ssize_t most):
    """A list or tuple inside a native object may have empty slots, as that of zip_longest has."""
    cdef PyObject **items = PySequence_Fast_ITEMS(sequence)
    cdef Py_ssize_t index
    cdef list found = []
    for index in range(min(len(sequence), most)):
        if items[index]:
            found.append(<object>items[index])
    return found


cdef int name_by_key(Array found, value, parent, Py_ssize_t rank) except -1:
    if parent is not None and rank < 8:
        for key, each in list(dict.items(parent)):
            if each is value and (type(key) is str or type(key) is int):
                found.key = key
                break
    return 0


register(array.array, lambda value: of_buffer(value, array.array), True)
register(memoryview, lambda value: of_buffer(value), True)
register_constants(math.nan, math.inf)
