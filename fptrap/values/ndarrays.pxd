"""The fields of a NumPy array, which its ABI fixes. They spare asking for its buffer."""

from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE, PyObject
from libc.string cimport strcmp


cdef enum:
    # NumPy numbers its types bool, the integers, float32, float64, and then all others.
    FLOAT32 = 11
    FLOAT64 = 12
    # The flags for C's order and Fortran's.
    CONTIGUOUS = 3

cdef struct Dtype:
    PyObject head
    void *scalar_type
    char kind, code, byte_order, unused
    int number

cdef struct Fields:
    PyObject head
    const char *data
    int axes
    Py_ssize_t *shape
    Py_ssize_t *strides
    PyObject *base
    Dtype *dtype
    int flags


cdef inline Fields *fields_of(value) noexcept:
    """NULL unless it is exactly an ndarray."""
    if Py_TYPE(value).tp_flags & Py_TPFLAGS_HEAPTYPE:
        return NULL  # Anyone can give that name to a class of their own.
    return NULL if strcmp(Py_TYPE(value).tp_name, "numpy.ndarray") else <Fields *><PyObject *>value
