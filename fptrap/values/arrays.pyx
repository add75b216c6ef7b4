# cython: cdivision=True, infer_types=True
"""A read-only view of floating-point data, and the search for bad elements in it.

Elements are tested by their bits, which raises no exception and vectorises with any compiler.
"""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release
from cpython.complex cimport PyComplex_ImagAsDouble, PyComplex_RealAsDouble
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.object cimport PyObject, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY, isinf, isnan
from libc.stdint cimport uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

import math
import sys

from fptrap.values.ndarrays cimport CONTIGUOUS, FLOAT32, FLOAT64, Fields, fields_of

from fptrap.model.fault import Result


cdef extern from "Python.h":
    int PY_LITTLE_ENDIAN
    int Py_bf_getbuffer
    void *PyType_GetSlot(PyTypeObject *base, int slot)
    double PyFloat_Unpack2(const char *bytes, int little_endian)
    void PyErr_Clear()


# A scan is bound by the width of the registers, so the loader picks a copy that suits the CPU.
cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
    __attribute__((target_clones("avx512f", "avx2", "default")))
    static int fp_any_bad_in(int, const char *, Py_ssize_t, Py_ssize_t);
    __attribute__((target_clones("avx512f", "avx2", "default")))
    static void fp_count_in(int, const char *, Py_ssize_t, Py_ssize_t *);
    #endif
    """


ctypedef int (*BufferGetter)(PyObject *, Py_buffer *, int) noexcept

ctypedef fused Word:
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    HALF, BRAIN, SINGLE, DOUBLE, EXTENDED, OBJECT

cdef enum:
    BLOCK = 2048
    # Of an array with more elements than this, a first look takes in only some of the blocks.
    MOST_AT_A_LOOK = 1 << 21
    FEWEST_REMEMBERED = 1 << 14

cdef uint64_t[4] EXPONENTS = [0x7C00, 0x7F80, 0x7F800000, 0x7FF0000000000000]

cdef dict DTYPES = {
    "float16": (HALF, 2, False),
    "bfloat16": (BRAIN, 2, False),
    "float32": (SINGLE, 4, False),
    "float64": (DOUBLE, 8, False),
    "longdouble": (EXTENDED, sizeof(long double), False),
    "complex32": (HALF, 2, True),
    "complex64": (SINGLE, 4, True),
    "complex128": (DOUBLE, 8, True),
    "object": (OBJECT, sizeof(PyObject *), False),
    "clongdouble": (EXTENDED, sizeof(long double), True),
}
cdef dict BUFFER_FORMATS = {
    order + code: dtype
    for order in (b"", b"@", b"=", b"^", b"<" if sys.byteorder == "little" else b">")
    for code, dtype in {
        b"e": "float16", b"f": "float32", b"d": "float64", b"g": "longdouble",
        b"Zf": "complex64", b"Zd": "complex128", b"Zg": "clongdouble",
        b"F": "complex64", b"D": "complex128",
    }.items()
}


cdef object infinite = math.inf
#: What tells a NaN that this CPU made from a constant: on x86 its sign. It is 0 if nothing does.
MADE_NAN = SIGNED_NAN if math.copysign(1, infinite - infinite) < 0 else 0


cdef Py_ssize_t elements_scanned = 0


cdef Py_ssize_t scanned() noexcept:
    """A running count, by which the checks measure their own work."""
    return elements_scanned


# The rule asks about the same long runs again and again: their counts, and what keeps them alive.
cdef dict remembered = {}
cdef long remembering_thread = 0


cdef int remember(bint wanted) except -1:
    """Until further notice this thread changes no buffer, so it need not scan one twice."""
    global remembering_thread
    remembering_thread = PyThread_get_thread_ident() if wanted else 0
    if remembered:
        remembered.clear()
    return 0


cdef inline int bits_in(const Py_ssize_t *counts) noexcept:
    return (
        (NAN if counts[NAN] else 0)
        | (INF if counts[INF] else 0)
        | (SIGNED_NAN if counts[SIGNED_NAN] else 0)
    )


cdef inline bint is_enough(int seen, int enough) noexcept:
    return seen and seen & enough == enough


cdef inline Word load(const char *address, Word _) noexcept nogil:
    cdef Word word
    memcpy(&word, address, sizeof(Word))
    return word


cdef inline int classify_word(Word word, Word exponent) noexcept nogil:
    cdef Word magnitude = <Word>(word << 1) >> 1
    if magnitude <= exponent:
        return INF if magnitude == exponent else 0
    return NAN if magnitude == word else NAN | SIGNED_NAN


cdef int classify_number(double number) noexcept:
    return classify_word(load(<const char *>&number, <uint64_t>0), EXPONENTS[DOUBLE])


cdef inline bint any_bad(
    const char *start, Py_ssize_t count, Py_ssize_t stride, Word exponent
) noexcept nogil:
    # Adding one to an exponent of all ones carries into the sign.
    cdef Word one = exponent & -exponent, carries = 0
    cdef Py_ssize_t index
    if stride == sizeof(Word):
        for index in range(count):
            carries |= (load(start + index * sizeof(Word), one) & exponent) + one
    else:
        for index in range(count):
            carries |= (load(start + index * stride, one) & exponent) + one
    return carries >> (8 * sizeof(Word) - 1)


cdef bint any_bad_in "fp_any_bad_in"(
    int format, const char *start, Py_ssize_t count, Py_ssize_t stride
) noexcept nogil:
    if format == DOUBLE:
        return any_bad(start, count, stride, EXPONENTS[DOUBLE])
    if format == SINGLE:
        return any_bad(start, count, stride, <uint32_t>EXPONENTS[SINGLE])
    return any_bad(start, count, stride, <uint16_t>EXPONENTS[format])


cdef inline bint all_made_nans(const char *start, Py_ssize_t count, Word exponent) noexcept nogil:
    """Whether each has the sign, exponent and quiet bit of x86's NaN, as after a storm of 0 / 0."""
    cdef Word pattern = -((exponent & -exponent) >> 1), common = pattern
    cdef Py_ssize_t index
    if load(start, pattern) & pattern != pattern:
        return False
    for index in range(count):
        common &= load(start + index * sizeof(Word), pattern)
    return common == pattern


cdef inline void count_block(
    const char *start, Py_ssize_t count, Word exponent, Py_ssize_t *counts
) noexcept nogil:
    cdef int sign = 8 * sizeof(Word) - 1
    cdef Word one = exponent & -exponent, bad = 0, nans = 0, signed_nans = 0, word, magnitude, over
    cdef Py_ssize_t index
    for index in range(count):
        word = load(start + index * sizeof(Word), one)
        magnitude = <Word>(word << 1) >> 1
        over = exponent - magnitude
        bad += <Word>(magnitude + one) >> sign
        nans += over >> sign
        signed_nans += <Word>(over & word) >> sign
    counts[NAN] += nans
    counts[INF] += bad - nans
    counts[SIGNED_NAN] += signed_nans


cdef void count_in "fp_count_in"(
    int format, const char *start, Py_ssize_t count, Py_ssize_t *counts
) noexcept nogil:
    if format == DOUBLE:
        count_block(start, count, EXPONENTS[DOUBLE], counts)
    else:
        count_block(start, count, <uint32_t>EXPONENTS[SINGLE], counts)


cdef inline void mark_block(
    const char *start, Py_ssize_t count, Py_ssize_t stride, Word exponent, int bits, char *marks
) noexcept nogil:
    # A magnitude is wanted if it lies within `width` above `lowest`.
    cdef Word magnitude, lowest = exponent + (not bits & INF)
    cdef Word width = (<Word>-1 >> 1) - lowest if bits & NAN else 0
    cdef Py_ssize_t index
    for index in range(count):
        magnitude = <Word>(load(start + index * stride, width) << 1) >> 1
        marks[index] = <Word>(magnitude - lowest) <= width


cdef int small_ndarray_holds(value) noexcept:
    """The bits of a short, dense NumPy array of plain numbers, without a view; else -1."""
    global elements_scanned
    cdef Fields *fields = fields_of(value)
    cdef Py_ssize_t size = 1
    cdef Py_ssize_t[SIGNED_NAN + 1] counts
    if not fields or not 0 <= fields.dtype.number <= FLOAT64:
        return -1
    if fields.dtype.number < FLOAT32:
        return 0
    for axis in range(fields.axes):
        size *= fields.shape[axis]
    if size > BLOCK or not fields.flags & CONTIGUOUS or fields.dtype.byte_order != c"=":
        return -1
    elements_scanned += size
    cdef int format = SINGLE if fields.dtype.number == FLOAT32 else DOUBLE
    if not any_bad_in(format, fields.data, size, 4 if format == SINGLE else 8):
        return 0
    memset(counts, 0, sizeof(counts))
    count_in(format, fields.data, size, counts)
    return bits_in(counts)


cdef Py_ssize_t size_of(const Layout *layout) noexcept:
    cdef Py_ssize_t size = 1
    for axis in range(layout.axes):
        size *= layout.shape[axis]
    return size


cdef void to_runs(Layout *layout) noexcept:
    """Reorder and merge the axes, so that the last is the longest dense run."""
    cdef int axis, other, kept = 0
    cdef Py_ssize_t length, stride
    for axis in range(layout.axes):
        length, stride = layout.shape[axis], layout.strides[axis]
        if length == 1:
            continue
        if stride < 0:
            layout.start += (length - 1) * stride
            stride = -stride
        other = kept
        while other and stride and 0 < layout.strides[other - 1] < stride:
            layout.shape[other] = layout.shape[other - 1]
            layout.strides[other] = layout.strides[other - 1]
            other -= 1
        layout.shape[other], layout.strides[other] = length, stride
        kept += 1
    while kept > 1 and (
        layout.strides[kept - 2] == layout.shape[kept - 1] * layout.strides[kept - 1]
    ):
        kept -= 1
        layout.shape[kept - 1] *= layout.shape[kept]
        layout.strides[kept - 1] = layout.strides[kept]
    layout.axes = max(kept, 1)
    if not kept:
        layout.shape[0], layout.strides[0] = 1, 0


cdef Layout in_memory(Layout layout) noexcept:
    """A broadcast view can be far larger than its memory."""
    for axis in range(layout.axes):
        if layout.strides[axis] == 0:
            layout.shape[axis] = min(layout.shape[axis], 1)
    return layout


cdef bint next_row(const Layout *layout, Py_ssize_t *index) noexcept:
    """Advance an index over all axes but the last."""
    for axis in range(layout.axes - 2, -1, -1):
        index[axis] += 1
        if index[axis] < layout.shape[axis]:
            return True
        index[axis] = 0
    return False


cdef const char *address_of(const Layout *layout, const Py_ssize_t *index, int axes) noexcept:
    """The element at an index into `axes` axes, to which the layout is broadcast."""
    cdef const char *address = layout.start
    for axis in range(layout.axes):
        if layout.shape[axis] > 1:
            address += index[axis + axes - layout.axes] * layout.strides[axis]
    return address


cdef list fitting(Array array, inputs):
    return [each for each in inputs if array.accepts(each)]


cdef list copied(Array array, marks):
    cdef list copies = [bytes(each) for each in marks]
    if copies and tuple(map(len, copies)) != array.shape:
        raise ValueError("the marks do not fit the shape")
    return copies


cdef Array blank(owner, str dtype):
    cdef Array array = Array.__new__(Array)
    array.owner, array.holder, array.dtype, array.axes = owner, owner, dtype, ()
    array.format, array.part_size, array.is_complex = <tuple>DTYPES[dtype]
    return array


cpdef Array of_number(number):
    """The view of a float or a complex, or of an instance of a subclass."""
    cdef bint is_real = isinstance(number, float)
    cdef Array array = blank(number, "float64" if is_real else "complex128")
    array.number[0] = PyFloat_AS_DOUBLE(number) if is_real else PyComplex_RealAsDouble(number)
    array.number[1] = 0 if is_real else PyComplex_ImagAsDouble(number)
    array.layout.start, array.is_copy = <const char *>array.number, True
    return array


cpdef Array of_buffer(owner, base=None, bint objects=False):
    """The view of a buffer of floats, or None. With `base`, a subclass's __buffer__ is not run.

    With `objects`, a buffer of Python objects is taken too, and the floats among them count.
    """
    cdef Py_buffer buffer
    kind = type(owner) if base is None else base
    cdef BufferGetter get = <BufferGetter>PyType_GetSlot(<PyTypeObject *>kind, Py_bf_getbuffer)
    if not get or get(<PyObject *>owner, &buffer, PyBUF_RECORDS_RO):
        PyErr_Clear()
        return None
    dtype = BUFFER_FORMATS.get(<bytes>buffer.format) if buffer.format else None
    if objects and buffer.format and <bytes>buffer.format == b"O":
        dtype = "object"
    if dtype is None:
        PyBuffer_Release(&buffer)
        return None
    cdef Array array = blank(owner, dtype)
    cdef Py_ssize_t dense = buffer.itemsize
    array.buffer = buffer
    array.layout.start = <const char *>buffer.buf
    array.layout.axes = buffer.ndim
    for axis in range(buffer.ndim - 1, -1, -1):
        array.layout.shape[axis] = buffer.shape[axis]
        array.layout.strides[axis] = buffer.strides[axis] if buffer.strides else dense
        dense *= buffer.shape[axis]
    return array


cdef class Array:
    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)

    @staticmethod
    def at(owner, uintptr_t address, str dtype, shape, strides):
        """The view of memory that `owner` keeps alive; strides are in bytes."""
        if len(shape) > MOST_AXES:
            raise ValueError("too many axes")
        cdef Array array = blank(owner, dtype)
        array.layout.start = <const char *>address
        array.layout.axes = len(shape)
        for axis in range(array.layout.axes):
            array.layout.shape[axis], array.layout.strides[axis] = shape[axis], strides[axis]
        return array

    def standing_for(self, owner):
        """Make this view of a private copy count as that of the value which was copied."""
        self.owner = self.holder = owner  # The buffer keeps the copy alive.
        self.is_copy = True
        return self

    def labelled(self, holder, name=None, tuple axes=(), str noun="column"):
        """Say which object the program knows this by, its name there, and an Axis for each axis."""
        self.holder, self.name, self.axes, self.noun = holder, name, axes, noun
        return self

    def as_column(self):
        self.is_column = True
        return self

    def line(self, int axis, Py_ssize_t position):
        """The view at one position of an axis, without that axis."""
        if not (0 <= axis < self.layout.axes and 0 <= position < self.layout.shape[axis]):
            raise IndexError(position)
        cdef Array line = blank(self.owner, self.dtype)
        line.layout = self.layout
        line.layout.start += position * self.layout.strides[axis]
        line.layout.axes -= 1
        line.whole = self
        for each in range(axis, line.layout.axes):
            line.layout.shape[each] = self.layout.shape[each + 1]
            line.layout.strides[each] = self.layout.strides[each + 1]
        return line

    def spread(self, list places, int axes):
        """The view with its axes at these places among so many, ready for broadcasting."""
        cdef Array wider = blank(self.owner, self.dtype)
        wider.whole, wider.layout.start, wider.layout.axes = self, self.layout.start, axes
        for axis in range(axes):
            wider.layout.shape[axis], wider.layout.strides[axis] = 1, 0
        for axis, place in enumerate(places):
            wider.layout.shape[<int>place] = self.layout.shape[axis]
            wider.layout.strides[<int>place] = self.layout.strides[axis]
        return wider

    @property
    def size(self):
        return size_of(&self.layout)

    @property
    def shape(self):
        return tuple([self.layout.shape[axis] for axis in range(self.layout.axes)])

    cdef int classify(self, const char *element) noexcept:
        cdef int bits = 0
        cdef long double extended
        for _ in range(1 + self.is_complex):
            if self.format == DOUBLE:
                bits |= classify_word(load(element, <uint64_t>0), EXPONENTS[DOUBLE])
            elif self.format == SINGLE:
                bits |= classify_word(load(element, <uint32_t>0), <uint32_t>EXPONENTS[SINGLE])
            elif self.format == OBJECT:
                bits |= classify_number(self.part(element))
            elif self.format == EXTENDED:
                memcpy(&extended, element, sizeof(extended))
                bits |= NAN if isnan(extended) else INF if isinf(extended) else 0
            else:
                bits |= classify_word(load(element, <uint16_t>0), <uint16_t>EXPONENTS[self.format])
            element += self.part_size
        return bits

    cdef bint may_be_bad(self, const char *start, Py_ssize_t count, Py_ssize_t stride) noexcept:
        if self.is_complex and stride == 2 * self.part_size:
            count, stride = 2 * count, self.part_size
        elif self.is_complex:
            return True
        return self.format >= EXTENDED or any_bad_in(self.format, start, count, stride)

    cdef bint is_storm(self, const char *start, Py_ssize_t count) noexcept:
        if self.format == DOUBLE:
            return all_made_nans(start, count, EXPONENTS[DOUBLE])
        return self.format == SINGLE and all_made_nans(start, count, <uint32_t>EXPONENTS[SINGLE])

    cdef int census(self, Layout layout, int enough, Py_ssize_t *counts, int every=1) noexcept:
        """Count the bad elements by bit, until all of `enough` were seen. Returns those seen.

        Only every so many blocks are read.
        """
        memset(counts, 0, (SIGNED_NAN + 1) * sizeof(Py_ssize_t))
        if not size_of(&layout):
            return 0
        to_runs(&layout)
        cdef bint is_long_run = layout.axes == 1 and layout.shape[0] >= FEWEST_REMEMBERED
        cdef Array whole = self if self.whole is None else self.whole
        cdef long thread = PyThread_get_thread_ident() if is_long_run and whole.buffer.buf else -1
        if thread != remembering_thread or every > 1:
            return self.scan(&layout, enough, counts, every)
        key = thread, <uintptr_t>layout.start, layout.shape[0], layout.strides[0], self.dtype
        if (known := remembered.get(key)) is not None:
            counts[NAN], counts[INF], counts[SIGNED_NAN], _ = known
        elif not is_enough(self.scan(&layout, enough, counts, 1), enough):
            remembered[key] = counts[NAN], counts[INF], counts[SIGNED_NAN], self
        return bits_in(counts)

    cdef int scan(self, const Layout *layout, int enough, Py_ssize_t *counts, int every) noexcept:
        global elements_scanned
        cdef Py_ssize_t[MOST_AXES] index
        cdef Py_ssize_t blocks = 0, length, stride, done, count, before
        cdef const char *block
        cdef int bits
        cdef bint is_gappy = False
        memset(index, 0, layout.axes * sizeof(Py_ssize_t))
        length, stride = layout.shape[layout.axes - 1], layout.strides[layout.axes - 1]
        cdef bint dense = stride == self.part_size and not self.is_complex
        while True:
            for done in range(0, length, BLOCK):
                block = address_of(layout, index, layout.axes) + done * stride
                count = min(BLOCK, length - done)
                blocks += 1
                if every > 1 and blocks % every != 1:
                    continue
                elements_scanned += count
                if dense and self.is_storm(block, count):
                    counts[NAN] += count
                    counts[SIGNED_NAN] += count
                elif not (is_gappy or self.may_be_bad(block, count, stride)):
                    continue
                elif dense and self.format in (SINGLE, DOUBLE):
                    before = counts[NAN]
                    count_in(self.format, block, count, counts)
                    is_gappy = counts[NAN] > before  # Then the next block will have gaps too.
                else:
                    for element in range(count):
                        bits = self.classify(block + element * stride)
                        counts[NAN] += bits & NAN != 0
                        counts[INF] += bits & INF != 0
                        counts[SIGNED_NAN] += bits & SIGNED_NAN != 0
                if is_enough(bits_in(counts), enough):
                    return bits_in(counts)
            if not next_row(layout, index):
                return bits_in(counts)

    cpdef int holds(self, int bits) noexcept:
        """Which of NAN, INF and SIGNED_NAN, of those asked for, some element has."""
        cdef Py_ssize_t[SIGNED_NAN + 1] counts
        if not self.layout.axes:
            return self.classify(self.layout.start) & bits
        if self.held and not bits & SIGNED_NAN:
            return self.held & bits
        return self.census(in_memory(self.layout), bits, counts) & bits

    cdef int shows(self, int bits) noexcept:
        """Some of what `holds` gives, at a bounded cost: a large array is sampled."""
        cdef Py_ssize_t[SIGNED_NAN + 1] counts
        cdef Layout layout = in_memory(self.layout)
        return self.census(layout, 0, counts, 1 + size_of(&layout) // MOST_AT_A_LOOK) & bits

    def is_bad(self):
        cdef Py_ssize_t[SIGNED_NAN + 1] counts
        return self.census(in_memory(self.layout), 0, counts) != 0

    def count(self, int bits):
        cdef Py_ssize_t[SIGNED_NAN + 1] counts
        self.census(self.layout, -1, counts)
        return (counts[NAN] if bits & NAN else 0) + (counts[INF] if bits & INF else 0)

    def accepts(self, Array other):
        """Whether the other broadcasts to this shape."""
        cdef int extra = self.layout.axes - other.layout.axes
        return extra >= 0 and all([
            other.layout.shape[axis] in (1, self.layout.shape[axis + extra])
            for axis in range(other.layout.axes)
        ])

    cdef void mark(
        self, const char *start, Py_ssize_t count, Py_ssize_t stride, int bits, char *marks
    ) noexcept:
        if self.format == DOUBLE and not self.is_complex:
            mark_block(start, count, stride, EXPONENTS[DOUBLE], bits, marks)
        elif self.format == SINGLE and not self.is_complex:
            mark_block(start, count, stride, <uint32_t>EXPONENTS[SINGLE], bits, marks)
        else:
            for index in range(count):
                marks[index] = self.classify(start + index * stride) & bits != 0

    cdef Py_ssize_t walk(
        self, int bits, list inputs, list marks, list found, Py_ssize_t most, bint counts,
        lines, bytearray flat,
    ) except -1:
        """Go through the elements that `find` describes, and mark them in `lines` and `flat`."""
        global elements_scanned
        cdef Py_ssize_t[MOST_AXES] index
        cdef char[BLOCK] own, theirs
        cdef int axes = self.layout.axes, last = max(axes - 1, 0), edge
        cdef Py_ssize_t length = self.layout.shape[last] if axes else 1
        cdef Py_ssize_t stride = self.layout.strides[last], total = 0, row = 0
        cdef Py_ssize_t done, count, at, step, before
        cdef char *line
        cdef Array other
        memset(index, 0, sizeof(index))
        while size_of(&self.layout):
            for done in range(0, length, BLOCK):
                index[last], count = done, min(BLOCK, length - done)
                elements_scanned += count
                if not self.may_be_bad(address_of(&self.layout, index, axes), count, stride):
                    continue
                self.mark(address_of(&self.layout, index, axes), count, stride, bits, own)
                for other in inputs:
                    edge = other.layout.axes - 1
                    is_spread = edge < 0 or other.layout.shape[edge] == 1
                    step = 0 if is_spread else other.layout.strides[edge]
                    block = address_of(&other.layout, index, axes)
                    other.mark(block, count, step, bits | NAN, theirs)
                    for at in range(count):
                        own[at] &= not theirs[at]
                for axis in range(len(marks)):
                    line = <char *>marks[axis]
                    if axis == last:
                        for at in range(count):
                            own[at] &= not line[done + at]
                    elif line[index[axis]]:
                        memset(own, 0, count)
                before = total
                for at in range(count):
                    total += own[at]
                if total == before:
                    continue
                if flat is not None:
                    memcpy(<char *>flat + row * length + done, own, count)
                for axis in range(len(lines) if lines is not None else 0):
                    line = <char *>lines[axis]
                    if axis == last:
                        for at in range(count):
                            line[done + at] |= own[at]
                    else:
                        line[index[axis]] = True
                for at in range(count if before < most else 0):
                    if own[at] and len(found) < most:
                        index[last] = done + at
                        found.append(tuple([index[axis] for axis in range(axes)]))
                if total >= most and not counts:
                    return most
            row += 1
            if not next_row(&self.layout, index):
                break
        return total

    def find(self, int bits, inputs=(), marks=(), Py_ssize_t most=1, bint counts=False):
        """The first indices with one of `bits`, and with `counts` how many there are in all.

        An element is left out where an input has one of `bits` or a NaN, and where `marks`, which
        has a byte for each position of each axis, has one set. Inputs that do not broadcast to
        this shape are passed over.
        """
        cdef list found = []
        return found, self.walk(
            bits, fitting(self, inputs), copied(self, marks), found, most, counts, None, None
        )

    def marks(self, int bits, inputs=(), marks=()):
        """A byte for each element, in C order: whether `find` would give it."""
        flat = bytearray(self.size)
        self.walk(bits, fitting(self, inputs), copied(self, marks), [], 0, True, None, flat)
        return flat

    def first_birth(self, inputs, int bits):
        """The first index that `find` gives, or None."""
        found, _ = self.find(bits, inputs)
        return found[0] if found else None

    def lines(self, int bits):
        """For each axis, a byte for each position: whether an element there has one of `bits`."""
        lines = [bytearray(length) for length in self.shape]
        self.walk(bits, [], [], [], 0, True, lines, None)
        return lines

    def constant(self):
        """The value of all elements that are no NaN; None if they differ, or there are none."""
        lowest, highest, _ = self.survey(True)
        return lowest if lowest == highest else None

    def has_zero(self):
        return self.survey(False)[2]

    cdef tuple survey(self, bint until_they_differ):
        """The least and the greatest real number, and whether there is a 0."""
        cdef Py_ssize_t[MOST_AXES] index
        cdef Layout layout = in_memory(self.layout)
        cdef double value, lowest = INFINITY, highest = -INFINITY
        cdef bint has_zero = False
        cdef const char *row
        if self.is_complex or self.format == OBJECT or not size_of(&layout):
            return lowest, highest, True
        memset(index, 0, sizeof(index))
        to_runs(&layout)
        while True:
            row = address_of(&layout, index, layout.axes)
            for at in range(layout.shape[layout.axes - 1]):
                value = self.part(row + at * layout.strides[layout.axes - 1])
                lowest, highest = min(lowest, value), max(highest, value)
                has_zero |= value == 0
                if until_they_differ and lowest < highest:
                    return lowest, highest, has_zero
            if not next_row(&layout, index):
                return lowest, highest, has_zero

    cdef double part(self, const char *address) noexcept:
        cdef uint32_t word
        cdef float single
        cdef double number
        cdef long double extended
        cdef PyObject *element
        if self.format == OBJECT:
            memcpy(&element, address, sizeof(element))
            is_number = element != NULL and isinstance(<object>element, float)
            return PyFloat_AS_DOUBLE(<object>element) if is_number else 0
        if self.format == HALF:
            return PyFloat_Unpack2(address, PY_LITTLE_ENDIAN)
        if self.format == DOUBLE:
            memcpy(&number, address, sizeof(number))
            return number
        if self.format == EXTENDED:
            memcpy(&extended, address, sizeof(extended))
            return <double>extended
        if self.format == BRAIN:
            word = <uint32_t>load(address, <uint16_t>0) << 16
        else:
            word = load(address, <uint32_t>0)
        memcpy(&single, &word, sizeof(single))
        return single

    def item(self, index):
        """The element at an index, which may be that of a larger shape that this broadcasts to."""
        cdef Py_ssize_t[MOST_AXES] position
        cdef int axes = self.layout.axes
        for axis in range(axes):
            position[axis] = index[len(index) - axes + axis]
            if self.layout.shape[axis] != 1 and not 0 <= position[axis] < self.layout.shape[axis]:
                raise IndexError(index)
        cdef const char *element = address_of(&self.layout, position, axes)
        if self.is_complex:
            return complex(self.part(element), self.part(element + self.part_size))
        return self.part(element)

    def overlaps(self, Array other):
        """Whether the two may share memory."""
        (start, end), (other_start, other_end) = self.extent(), other.extent()
        return start < other_end and other_start < end

    def extent(self):
        """The range of addresses. For a number or a copy, that of the owner stands in."""
        cdef Py_ssize_t reach, low = 0, high = self.part_size
        if self.is_copy:
            return id(self.owner), id(self.owner) + 1
        for axis in range(self.layout.axes):
            reach = (self.layout.shape[axis] - 1) * self.layout.strides[axis]
            low, high = low + min(reach, 0), high + max(reach, 0)
        return <uintptr_t>(self.layout.start + low), <uintptr_t>(self.layout.start + high)

    def describe(self, int bits=NAN | INF):
        """The Result for a report; `first` and `pattern` are about the elements with `bits`."""
        cdef Py_ssize_t[SIGNED_NAN + 1] counts
        cdef Layout line
        self.census(self.layout, -1, counts)
        cdef Py_ssize_t nans, infs, bad
        nans, infs = counts[NAN], counts[INF]
        bad = (nans if bits & NAN else 0) + (infs if bits & INF else 0)
        first = self.first_birth((), bits) if self.layout.axes else None
        pattern = "all elements" if 1 < bad == size_of(&self.layout) else None
        if first and not pattern and bad > 1 and self.layout.axes > 1:
            for axis in range(self.layout.axes):
                line = self.layout
                line.start += <Py_ssize_t>first[axis] * line.strides[axis]
                line.shape[axis] = 1
                if bad != size_of(&line):
                    continue
                self.census(line, -1, counts)
                if bad == (counts[NAN] if bits & NAN else 0) + (counts[INF] if bits & INF else 0):
                    pattern = f"all of {_line_name(axis, self.layout.axes, first[axis])}"
                    break
        return Result(self.dtype, self.shape, nans, infs, first, pattern)


def _line_name(axis, axes, position):
    if axes == 2:
        return f"{('row', 'column')[axis]} {position}"
    return f"[{', '.join([str(position) if each == axis else ':' for each in range(axes)])}]"
