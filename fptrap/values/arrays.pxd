from cpython.buffer cimport Py_buffer


cpdef enum:
    NAN = 1
    INF = 2
    # x86 sets the sign of a NaN that it makes, while the constants of Python and NumPy have none.
    SIGNED_NAN = 4

cdef enum:
    MOST_AXES = 64


cdef struct Layout:
    const char *start
    int axes
    Py_ssize_t shape[MOST_AXES]
    Py_ssize_t strides[MOST_AXES]


cdef class Array:
    cdef readonly object owner, holder, name, key
    cdef readonly str dtype, noun
    cdef readonly tuple axes
    cdef readonly bint is_column, is_attribute
    # What keeps the memory alive, beside the owner.
    cdef Py_buffer buffer
    cdef Array whole
    cdef Layout layout
    cdef int format
    # Which of NAN and INF it holds, if a search has found that out.
    cdef int held
    cdef Py_ssize_t part_size
    cdef bint is_complex, is_copy
    cdef double number[2]

    cdef int classify(self, const char *element) noexcept
    cdef bint may_be_bad(self, const char *start, Py_ssize_t count, Py_ssize_t stride) noexcept
    cdef bint is_storm(self, const char *start, Py_ssize_t count) noexcept
    cdef int census(self, Layout layout, int enough, Py_ssize_t *counts, int every=*) noexcept
    cdef int scan(self, const Layout *layout, int enough, Py_ssize_t *counts, int every) noexcept
    cdef void mark(
        self, const char *start, Py_ssize_t count, Py_ssize_t stride, int bits, char *marks
    ) noexcept
    cdef Py_ssize_t walk(
        self, int bits, list inputs, list marks, list found, Py_ssize_t most, bint counts,
        lines, bytearray flat,
    ) except -1
    cdef tuple survey(self, bint until_they_differ)
    cdef double part(self, const char *address) noexcept
    cpdef int holds(self, int bits) noexcept
    cdef int shows(self, int bits) noexcept


cdef Py_ssize_t scanned() noexcept
cdef int remember(bint wanted) except -1
cdef int small_ndarray_holds(value) noexcept
cdef int classify_number(double number) noexcept
cpdef Array of_number(number)
cpdef Array of_buffer(owner, base=*, bint objects=*)
