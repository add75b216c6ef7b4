"""Hears of the nodes of a backward pass without hooks, and calls Python only after an event.

The engine calls one function through the PLT to run each node, and another to check its outputs.
"""

from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from fptrap cimport _fenv
from fptrap.cpython.frames cimport FP_FREE_THREADED
from fptrap.sensors.steps cimport waiting

from fptrap.sensors.router import has_events


cdef extern from "Python.h":
    void PyErr_SetInterrupt()
    Py_tss_t *PyThread_tss_alloc()
    int PyThread_tss_create(Py_tss_t *key)
    int PyThread_tss_set(Py_tss_t *key, void *value)
    void *PyThread_tss_get(Py_tss_t *key) nogil


# A std::vector of tensors, each of which is one pointer.
cdef struct Tensors:
    uintptr_t start, end

ctypedef void (*Runner)(void *, void *, void *, void *, void *) noexcept nogil
ctypedef void (*Checker)(void *, Tensors *, void *) noexcept nogil

cdef Runner run_original = NULL
cdef Checker check_original = NULL
cdef bint has_run = False, has_checked = False
# Each thread's listener, which `listening` keeps alive.
cdef Py_tss_t *key = PyThread_tss_alloc()
if not key or PyThread_tss_create(key):
    raise MemoryError


cdef void run(void *engine, void *task, void *node, void *inputs, void *queue) noexcept nogil:
    global has_run
    has_run = True
    tell(NULL)
    run_original(engine, task, node, inputs, queue)


cdef void check(void *edges, Tensors *outputs, void *describe) noexcept nogil:
    global has_checked
    has_checked = True
    check_original(edges, outputs, describe)
    tell(outputs)


cdef void tell(Tensors *outputs) noexcept nogil:
    cdef PyObject *listener = <PyObject *>PyThread_tss_get(key)
    if listener != NULL and (_fenv.needs_attention() or waiting.loud):
        with gil:
            try:
                if has_events():
                    (<object>listener)(
                        range(outputs.start, outputs.end, sizeof(void *)) if outputs else None
                    )
            except KeyboardInterrupt:
                PyErr_SetInterrupt()


def connect():
    """This takes effect where traps do."""
    if run_original or FP_FREE_THREADED:
        return
    _fenv.redirect_within(
        b"/libtorch_cpu.so",
        b"_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeE"
        b"RNS0_11InputBufferERKS2_INS0_10ReadyQueueEE",
        <void *>run,
        <void **>&run_original,
    )
    _fenv.redirect_within(
        b"/libtorch_cpu.so",
        b"_ZN5torch8autograd16validate_outputsERKSt6vectorINS0_4EdgeESaIS2_EERS1_IN2at6TensorESaIS8"
        b"_EERKSt8functionIFNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSI_EE",
        <void *>check,
        <void **>&check_original,
    )


def works():
    """Whether a pass has been seen to go through both stand-ins."""
    return has_run and has_checked


def listening(listener, run_pass, tuple args, dict kwargs):
    """Run a pass. After a node with an event, the listener gets the addresses of its outputs; and
    None before a node, if there has been one since."""
    PyThread_tss_set(key, <void *>listener)
    try:
        return run_pass(*args, **kwargs)
    finally:
        PyThread_tss_set(key, NULL)


def stop_listening():
    """Returns this thread's listener, if it had one."""
    cdef PyObject *listener = <PyObject *>PyThread_tss_get(key)
    PyThread_tss_set(key, NULL)
    return <object>listener if listener else None
