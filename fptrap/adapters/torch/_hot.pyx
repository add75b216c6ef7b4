"""What runs for every guarded op and every autograd node. It uses torch through Python alone."""

import torch

from cpython.object cimport PyObject, PyObject_Call
from libc.math cimport isfinite, sqrt
from libc.string cimport memset

from fptrap cimport _fenv
from fptrap.values.arrays cimport INF, NAN, Array
from fptrap.cpython.frames cimport PyEval_GetFrame, PyFrameObject, fp_frame_slot

from fptrap.sensors.router import has_events, take_events
from fptrap.adapters.torch import private


cdef extern from "Python.h":
    object PyMethod_New(object function, object instance)


#: The name and the size of each dtype that can be scanned.
DTYPES = {
    getattr(torch, name): (name, getattr(torch, name).itemsize)
    for name in "float16 bfloat16 float32 float64 complex32 complex64 complex128".split()
}

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object SINGLE = torch.float32, HALF = torch.float16, BRAIN = torch.bfloat16
cdef object in_function_mode = private.in_function_mode
cdef object LEAF = private.LEAF, call_after_backward = private.call_after_backward
cdef object no_torch_function = private.no_torch_function, node_number = private.node_number
cdef object STRIDED = torch.strided
cdef object array_at = Array.at
cdef dict SCANNERS = {dtype: Array.at(None, 0, DTYPES[dtype][0], (), ()) for dtype in DTYPES}


cdef enum:
    # Passing on this many calls takes about as long as putting their guards back.
    MOST_NEEDLESS = 500

cdef bint has_seen_narrow = False
cdef object narrow_listener = None
cdef unsigned long nans_seen = 0


def on_narrow(listener):
    """Have this called once, when a tensor of 16-bit floats is next looked at."""
    global narrow_listener
    narrow_listener = listener


def count_of_nans():
    """It rises whenever a tensor is scanned that has a NaN."""
    return nans_seen


cdef inline int note_dtype(dtype) except -1:
    global has_seen_narrow, narrow_listener
    if dtype is HALF or dtype is BRAIN:
        has_seen_narrow = True
        if narrow_listener is not None:
            listener, narrow_listener = narrow_listener, None
            listener()
    return 0


cdef Array view_plain(tensor, owner):
    dtype = tensor.dtype
    found = (<dict>DTYPES).get(dtype)
    if found is None or not tensor.is_cpu:
        return None
    note_dtype(dtype)
    cdef Py_ssize_t size = found[1], stride
    cdef size_t address = tensor.data_ptr()
    # FSDP frees the memory of tensors that keep their shape.
    if address == <size_t>tensor.storage_offset() * size and tensor.numel():
        return None
    strides = [stride * size for stride in <tuple>tensor.stride()]
    cdef Array array = array_at(owner, address, found[0], tensor.shape, strides)
    base = tensor._base
    return array if base is None or tensor is not owner else array.labelled(base)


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


cdef bint is_surely_clean(tensor) except -1:
    """The common case, without making a view: a plain, dense tensor of finite numbers."""
    dtype = tensor.dtype
    cdef Array scanner = SCANNERS.get(dtype)
    if scanner is None:
        return True
    try:
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.storage_offset():
            return False
        start = <const char *><size_t>tensor.data_ptr()
    except RuntimeError:
        return False
    note_dtype(dtype)
    cdef Py_ssize_t size = scanner.part_size * (1 + scanner.is_complex)
    return start != NULL and not scanner.may_be_bad(start, tensor.numel(), size)


cdef int holds_any(value, bint in_mode) except -1:
    global nans_seen
    cdef int bits = 0
    cdef Array array
    if value is None:
        return 0
    if (type(value) is Tensor or type(value) is Parameter) and not in_mode:
        if is_surely_clean(value):
            return 0
    elif isinstance(value, (list, tuple)):
        for each in value:
            bits |= holds_any(each, in_mode)
        return bits
    array = view(value) if isinstance(value, Tensor) else None
    bits = 0 if array is None else array.holds(NAN | INF)
    nans_seen += bits & NAN
    return bits


cpdef int holds(value) except -1:
    """NAN and INF, as far as a tensor on the host, or a list or tuple of such, has them."""
    return holds_any(value, in_function_mode())


cdef enum:
    # Sums that can be kept apart in vector registers, and the most numbers that each takes.
    LANES = 32
    MOST_ROWS = 256


cdef double square_sum(const float *numbers, Py_ssize_t count) noexcept nogil:
    """In float32, which is several times faster, wherever that has the range."""
    cdef float lanes[LANES]
    cdef double total = 0, part
    cdef Py_ssize_t rows, row, lane, index
    while count:
        rows, part = min(count // LANES, <Py_ssize_t>MOST_ROWS), 0
        memset(lanes, 0, sizeof(lanes))
        for row in range(rows):
            for lane in range(LANES):
                lanes[lane] += numbers[row * LANES + lane] * numbers[row * LANES + lane]
        for lane in range(LANES):
            part += lanes[lane]
        if not (rows and isfinite(part)):
            for index in range(count):
                total += <double>numbers[index] * numbers[index]
            break
        total, numbers, count = total + part, numbers + rows * LANES, count - rows * LANES
    return total


def norm(list tensors):
    """The 2-norm of dense float32 tensors on the host, which scans them too; None for others."""
    cdef double total = 0
    cdef size_t address
    if in_function_mode():
        return None
    saved = _fenv.pause()
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) is not Tensor or tensor.dtype is not SINGLE or not tensor.is_cpu:
                return None
            if not (tensor.is_contiguous() and (address := tensor.data_ptr())):
                return None
            total += square_sum(<const float *>address, tensor.numel())
        return sqrt(total)
    except RuntimeError:
        return None
    finally:
        _fenv.resume(saved)


cdef bint is_narrow(result) except -1:
    tensor = result[0] if type(result) is tuple else result
    if type(tensor) is not Tensor or in_function_mode():
        return True
    dtype = tensor.dtype
    return dtype is HALF or dtype is BRAIN


cdef class Switch:
    """What the guards are to do."""

    cdef public bint on
    cdef public object scanner
    #: Calls of the guards for 16-bit floats that have had none, since the last that had.
    cdef public int needless_calls
    cdef object idle_call, note_call, needless_call

    def __init__(self, idle_call, note_call, needless_call):
        self.idle_call, self.note_call, self.needless_call = idle_call, note_call, needless_call


cdef tuple NUMBERS = (float, int, complex, *private.SYMBOLIC_NUMBERS)


cdef class Kernel:
    """A kernel for torch's dispatcher. It passes the op on, which runs without the GIL.

    It has no Python frame, so that the op's warnings name the same line as without it.
    """

    cdef object op, redispatch
    cdef tuple tensors
    cdef str key
    cdef bint is_composite, overwrites
    #: By the bits of a set of dispatch keys: the keys with which to go on, and their backend.
    cdef dict routes

    def __init__(self, op, str name, str key):
        self.op, self.redispatch, self.key, self.routes = op, private.redispatcher(name), key, {}
        self.tensors, self.overwrites = op.tensors, op.overwrites
        self.is_composite = op.is_composite

    cdef tuple route(self, keys):
        # With the backend's key alone, modes and subclasses see the parts of a composite.
        bits = None if self.is_composite else keys.raw_repr()
        found = self.routes.get(bits)
        if found is None:
            keys = private.key_set("CPU") if bits is None else keys
            found = self.routes[bits] = private.route(keys, self.key)
        return found

    cdef tuple call_for(self, keys, tuple args):
        cdef tuple call = (keys, *args)
        cdef Py_ssize_t position
        for position in self.tensors:
            if position >= len(args) or type(args[position]) is Tensor:
                continue
            if isinstance(args[position], NUMBERS):
                number = private.wrap_number(args[position])
                call = (*call[:position + 1], number, *call[position + 2:])
        return call

    cdef inline object run(self, tuple call, dict kwargs):
        return PyObject_Call(self.redispatch, call, kwargs)

    cdef object ask(self, sensor, str method, tuple arguments):
        try:
            return getattr(sensor, method)(self.op, *arguments)
        except Exception as error:
            sensor.failed(error)


cdef class Guard(Kernel):
    """Scans the result of an op on the host, and calls the sensor only if that is bad."""

    cdef Switch switch
    cdef bint only_when_narrow

    def __init__(self, op, str name, Switch switch, bint only_when_narrow):
        Kernel.__init__(self, op, name, private.GUARD_KEY)
        self.switch, self.only_when_narrow = switch, only_when_narrow

    def __call__(self, keys, *args, **kwargs):
        cdef tuple route = self.route(keys), call = self.call_for(route[0], args)
        cdef Switch switch = self.switch
        # A worker thread is within an op that is watched by itself.
        cdef bint in_python = PyEval_GetFrame() != NULL
        if not (switch.on and in_python):
            switch.note_call()
            if in_python:
                switch.idle_call(self.op)
        elif route[1] == "CPU" and switch.scanner is not None and not _fenv.is_paused():
            return self.scan(switch.scanner, call, args, kwargs)
        elif self.only_when_narrow:
            result = self.run(call, kwargs)
            self.count_needless()
            return result
        return self.run(call, kwargs)

    cdef int count_needless(self) except -1:
        global has_seen_narrow
        self.switch.needless_calls = 0 if has_seen_narrow else self.switch.needless_calls + 1
        has_seen_narrow = False
        if self.switch.needless_calls >= MOST_NEEDLESS:
            self.switch.needless_call()
        return 0

    cdef object scan(self, sensor, tuple call, tuple args, dict kwargs):
        before = self.ask(sensor, "keep_inputs", (args, kwargs)) if self.overwrites else None
        result = self.run(call, kwargs)
        if self.only_when_narrow and not is_narrow(result) and not has_events():
            self.count_needless()
            return result
        if holds(result):
            self.ask(sensor, "bad_result", (args, kwargs, result, before))
        return result


cdef object mark_here = private.mark_here


cdef class MarkGuard(Kernel):
    """Has the sensor mark an op on a device. The ops within that one pass unwatched."""

    cdef object sensor
    cdef set backends

    def __init__(self, op, str name, sensor):
        Kernel.__init__(self, op, name, private.MARK_KEY)
        self.sensor, self.backends, self.is_composite = sensor, sensor.backends, False

    def __call__(self, keys, *args, **kwargs):
        cdef tuple route = self.route(keys), call = self.call_for(route[0], args)
        if not self.backends:
            mark_here(False)
        if route[1] not in self.backends or _fenv.is_paused() or not PyEval_GetFrame():
            return self.run(call, kwargs)
        if not self.ask(self.sensor, "is_wanted", ()):
            return self.run(call, kwargs)
        saved = _fenv.pause()
        mark_here(False)
        try:
            kept = self.ask(self.sensor, "before", (args, kwargs))
            result = self.run(call, kwargs)
            self.ask(self.sensor, "after", (args, kwargs, result, kept))
        finally:
            mark_here(True)
            _fenv.resume(saved)
        return result


cdef inline object running_frame():
    return <object>PyEval_GetFrame() if PyEval_GetFrame() else None


def first_on_stack(frame):
    """In a `finally` that a `return` has led to, this is the value to be returned."""
    cdef PyObject *value = fp_frame_slot(<PyFrameObject *>frame, 0)
    return <object>value if value else None


cdef class NodeHook:
    """Calls back after a node with an event, or if it `scans` a bad output; or else `always`."""

    cdef public object callback
    cdef public bint always, scans
    #: What has happened after the last hooked node; None until the engine has been asked for that.
    cdef public list last_events

    def __call__(self, outputs, incoming):
        if self.callback is None:
            return
        if self.last_events is None and not self.always:
            self.wait_for_end()
        cdef bint eventful = has_events()
        cdef int bits = holds(outputs) if self.scans or eventful else 0
        if bits or eventful or self.always:
            self.scans |= bits != 0
            self.callback(outputs, incoming, bits)

    def wait_for_end(self):
        self.last_events = []
        call_after_backward(self.take_last_events)

    def take_last_events(self):
        """Once the engine has returned, the core would take them for the call's own."""
        if has_events():
            self.last_events = take_events()


cdef class OnlyFor:
    """A method that is the `stand_in` where this code looks it up, and the original elsewhere."""

    cdef object code, stand_in, original

    def __init__(self, code, stand_in, original):
        self.code, self.stand_in, self.original = code, stand_in, original

    def __get__(self, instance, kind):
        frame = running_frame()
        method = self.stand_in if frame is not None and frame.f_code is self.code else self.original
        return method if instance is None else PyMethod_New(method, instance)


def finite_loss(tuple roots):
    """The only root, if it is a finite number on the host; or else None."""
    if len(roots) != 1 or type(loss := roots[0]) is not Tensor or in_function_mode():
        return None
    if loss.ndim or not loss.is_cpu or holds_any(loss, False):
        return None
    cdef size_t address = loss.data_ptr() if loss.dtype is SINGLE else 0
    return (<const float *>address)[0] if address else loss


def gradients_of(list groups):
    """Those of an optimizer's parameters."""
    with no_torch_function():
        return [parameter.grad for group in groups for parameter in group["params"]]


def are_alike(list tensors):
    """Whether these are plain, dense tensors of floats, of one dtype on one device."""
    if not tensors or in_function_mode():
        return False
    for tensor in tensors:
        if not (type(tensor) is Tensor or type(tensor) is Parameter):
            return False
    dtype, device = tensors[0].dtype, tensors[0].device
    for tensor in tensors:
        if tensor.dtype is not dtype or tensor.layout is not STRIDED or tensor.device != device:
            return False
        try:
            if not tensor.data_ptr():
                return False
        except RuntimeError:  # It is wrapped by a torch.func transform.
            return False
    return dtype in DTYPES


def outside(list nodes, list ranges):
    """The nodes whose numbers lie in none of these ranges."""
    cdef list found = []
    for node in nodes:
        number = node_number(node)
        for numbers in ranges:
            if number in numbers:
                break
        else:
            found.append(node)
    return found


def all_on_host(tensors):
    with no_torch_function():
        for tensor in tensors:
            if tensor is not None and not tensor.is_cpu:
                return False
    return True


def walk(list roots, frozenset passed_over):
    """All nodes of an autograd graph, those whose type is not in `passed_over`, and its leaves."""
    cdef list nodes = list(dict.fromkeys(roots)), chosen = [], leaves = []
    cdef set seen = {None, *nodes}
    cdef tuple edge
    for node in nodes:
        if type(node) is LEAF:
            leaves.append(node)
            continue
        if type(node) not in passed_over:
            chosen.append(node)
        for edge in <tuple>node.next_functions:
            if edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    return nodes, chosen, leaves
