"""What runs for every guarded op and every autograd node. It uses torch through Python alone."""

import weakref

import torch

from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF

from ... cimport _fenv
from ..._arrays cimport INF, NAN, Array
from ...cpython.frames cimport PyEval_GetFrame, PyFrame_GetCode, PyFrameObject

from ...cpython.bytecode import variable
from ...sensors.steps import capture, has_events
from . import private


#: The name and the size of each dtype that can be scanned.
DTYPES = {
    getattr(torch, name): (name, getattr(torch, name).itemsize)
    for name in "float16 bfloat16 float32 float64 complex32 complex64 complex128".split()
}

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object HALF = torch.float16, BRAIN = torch.bfloat16
cdef object in_function_mode = private.in_function_mode, MODULE_CALL = private.MODULE_CALL
cdef object array_at = Array.at


cdef Array view_plain(tensor, owner):
    found = (<dict>DTYPES).get(tensor.dtype)
    if found is None or not tensor.is_cpu:
        return None
    cdef Py_ssize_t size = found[1], stride
    cdef size_t address = tensor.data_ptr()
    # FSDP frees the memory of tensors that keep their shape.
    if address == <size_t>tensor.storage_offset() * size and tensor.numel():
        return None
    strides = [stride * size for stride in <tuple>tensor.stride()]
    return array_at(owner, address, found[0], tensor.shape, strides)


cpdef Array view(tensor):
    """The elements of a floating-point tensor in the host's memory; None for any other."""
    if (type(tensor) is Tensor or type(tensor) is Parameter) and not in_function_mode():
        try:
            return view_plain(tensor, tensor)
        except RuntimeError:
            pass  # It is sparse, nested, or wrapped by a torch.func transform.
    saved = _fenv.pause()
    try:
        with private.unobserved():
            plain = private.innermost(tensor)
            return None if plain is None else view_plain(plain, tensor)
    except RuntimeError:
        return None
    finally:
        _fenv.resume(saved)


cpdef int holds(value) except -1:
    """NAN and INF, as far as a tensor on the host, or a list or tuple of such, has them."""
    cdef int bits = 0
    cdef Array array
    if isinstance(value, (list, tuple)):
        for each in value:
            bits |= holds(each)
    elif isinstance(value, Tensor):
        array = view(value)
        bits = 0 if array is None else array.holds(NAN | INF)
    return bits


cdef bint is_narrow(result) except -1:
    tensor = result[0] if type(result) is tuple else result
    if type(tensor) is not Tensor or in_function_mode():
        return True
    dtype = tensor.dtype
    return dtype is HALF or dtype is BRAIN


cdef class Switch:
    """The state of a set of guards. `expire` is called when they have passed on enough calls."""

    cdef public bint on
    cdef public Py_ssize_t idle_calls_left
    cdef public object expire
    #: The thread that switched them on, and whether any other has run one.
    cdef public unsigned long thread
    cdef public bint shared


cdef class Guard:
    """A kernel for torch's dispatcher, around the op's own.

    It has no Python frame, so that the op's warnings name the same line as without it.
    """

    cdef readonly object op
    cdef object kernel, sensor
    cdef Switch switch
    cdef tuple tensors
    cdef bint overwrites, only_when_narrow

    def __init__(self, op, kernel, Switch switch, sensor):
        self.op, self.kernel, self.switch, self.sensor = op, kernel, switch, sensor
        self.tensors, self.overwrites = op.tensors, op.overwrites
        self.only_when_narrow = op.only_when_narrow

    def __call__(self, *call, **kwargs):
        """`call` is a set of dispatch keys, and then the op's positional arguments."""
        cdef Py_ssize_t position
        cdef tuple given = call
        for position in self.tensors:
            if position + 1 < len(call) and isinstance(call[position + 1], (float, int, complex)):
                number = private.wrap_number(call[position + 1])
                call = (*call[:position + 1], number, *call[position + 2:])
        if <unsigned long>PyThread_get_thread_ident() != self.switch.thread:
            self.switch.shared = True
        if not self.switch.on:
            self.switch.idle_calls_left -= 1
            if not self.switch.idle_calls_left:
                self.switch.expire()
        elif not _fenv.is_paused():
            return self.watch(call, given, kwargs)
        return self.kernel(*call, **kwargs)

    cdef object watch(self, tuple call, tuple given, dict kwargs):
        raise NotImplementedError

    cdef object ask(self, str method, tuple arguments):
        try:
            return getattr(self.sensor, method)(self.op, *arguments)
        except Exception as error:
            self.sensor.failed(error)


cdef class ValueGuard(Guard):
    """Scans the result on the host, and calls the sensor only if it is bad."""

    cdef object watch(self, tuple call, tuple given, dict kwargs):
        if not PyEval_GetFrame():  # A worker thread, within an op that is watched by itself.
            return self.kernel(*call, **kwargs)
        before = self.ask("keep_inputs", (given[1:], kwargs)) if self.overwrites else None
        result = self.kernel(*call, **kwargs)
        if self.only_when_narrow and not is_narrow(result) and not has_events():
            return result
        if holds(result):
            self.ask("bad_result", (given[1:], kwargs, result, before))
        return result


cdef class MarkGuard(Guard):
    """Has the sensor look at the inputs and at the result. The ops within pass unwatched."""

    cdef object watch(self, tuple call, tuple given, dict kwargs):
        args = given[1:]
        inputs = self.ask("before", (args, kwargs))
        saved = _fenv.pause()
        try:
            result = self.kernel(*call, **kwargs)
        finally:
            _fenv.resume(saved)
        if inputs is not None:
            self.ask("after", (args, kwargs, result, inputs))
        return result


cdef class Trace(list):
    """Where the program is: its stack, and weakly the outermost and innermost module being called.

    Anomaly mode stores it as a formatted stack, and so it is an empty list of lines.
    """

    cdef readonly list stack
    cdef readonly object outer, inner


cpdef Trace trace(frame=None):
    cdef Trace made = Trace.__new__(Trace)
    made.stack = capture(frame)
    if frame is None and PyEval_GetFrame():
        frame = <object>PyEval_GetFrame()
    outer = inner = None
    while frame is not None:
        code = <object>PyFrame_GetCode(<PyFrameObject *>frame)
        Py_DECREF(code)
        if code is MODULE_CALL:
            outer, inner = frame, frame if inner is None else inner
        frame = frame.f_back
    if inner is not None:
        made.inner = weakref.ref(variable(inner, "self"))
        made.outer = weakref.ref(variable(outer, "self"))
    return made


def walk(list roots, frozenset passed_over):
    """All nodes of an autograd graph, and those whose type's name is not in `passed_over`."""
    cdef list nodes = list(dict.fromkeys(roots)), chosen = []
    cdef set seen = {None, *nodes}
    cdef tuple edge
    for node in nodes:
        if type(node).__name__ not in passed_over:
            chosen.append(node)
        for edge in <tuple>node.next_functions:
            if edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    return nodes, chosen
