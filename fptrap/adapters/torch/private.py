"""All of torch's private API that fptrap uses.

A name that this torch lacks is None here, and `lacking()` says what that leaves unwatched.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

import torch
import torch.fx.traceback
import torch.utils._python_dispatch

from fptrap.system.originals import os

GUARDS = "torch ops that raise no hardware exception, such as log and sqrt"
BACKWARD = "torch's backward passes, node by node"
FORWARD_LINES = "the forward lines of torch's backward passes"
WRAPPED = "tensors inside torch.func transforms"
CALLS = "the inside of compiled functions, and of modules on a GPU"
LOADERS = "the samples of torch's data loaders"
STEPS = "the gradients and parameters of torch's optimizer steps"

_lacking: set[str] = set()


def _find(path: str, *needed_for: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        _lacking.update(needed_for)
        return None


def lacking() -> list[str]:
    return [f"{feature} (torch {torch.__version__} lacks the API)" for feature in sorted(_lacking)]


def has(feature: str) -> bool:
    return feature not in _lacking


# The dispatcher

_new_library = _find("_C._dispatch_library", GUARDS)
_kernel = _find("_C._dispatch_get_computed_kernel_for_dispatch_key", GUARDS)
_keys_after = _find("_C._dispatch_keyset_full_after", GUARDS)
_find("_C._DispatchOperatorHandle.redispatch_boxed", GUARDS)
_find("_C.DispatchKeySet.raw_repr", GUARDS)
_find_op = _find("_C._dispatch_find_schema_or_throw", GUARDS)
_parse_key = _find("_C._dispatch_key_parse", GUARDS)
_key_set = _find("_C.DispatchKeySet", GUARDS)
op_names = _find("_C._dispatch_get_all_op_names", GUARDS)
has_own_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key", GUARDS)
norms = _find("_foreach_norm", GUARDS)
key_for_device = _find("_C._dispatch_key_for_device", GUARDS)


#: Every call of an op passes this key last before its backend's, and few ops have a kernel for it.
GUARD_KEY = "BackendSelect"
#: No tensor has this key, which comes just before that one. A thread can add it to its calls, and
#: so turn the kernels for it on and off.
MARK_KEY = "Fake"
_include = _find("_C._dispatch_tls_set_dispatch_key_included", GUARDS)
mark_here: Callable[[bool], None] = (
    functools.partial(_include, _parse_key(MARK_KEY)) if has(GUARDS) else lambda _: None
)
is_marking_here: Callable[[], bool] = functools.partial(
    _find("_C._dispatch_tls_is_dispatch_key_included", GUARDS) or bool,
    _parse_key and _parse_key(MARK_KEY),
)


@functools.cache
def open_mark_key() -> object:
    """Let ops pass the key that have no kernel for it. A thread may add it at any time."""
    library = _new_library("IMPL", "_", MARK_KEY)
    library.fallback_fallthrough()
    return library


def _handle(name: str) -> Any:
    base, _, overload = name.partition(".")
    return _find_op(base, overload)


def schema(name: str) -> Any:
    return _handle(name).schema()


def overload(name: str) -> Any:
    space, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), variant or "default")


def redispatcher(name: str) -> Callable[..., Any]:
    """Runs this op without the GIL. It takes a key set before the op's own arguments."""
    call: Callable[..., Any] = _handle(name).redispatch_boxed
    return call


def route(keys: Any, key: str) -> tuple[Any, str]:
    """Those of these keys that lie beneath a guard's, and the name of their backend."""
    below = keys & _keys_after(_parse_key(key))
    return below, (keys & _keys_after(_parse_key(GUARD_KEY))).highestPriorityTypeId().name


def hold_kernel(name: str, key: str) -> object:
    """Keeps the present kernel from being freed."""
    return _kernel(name, _parse_key(key))


def is_overridden(name: str, key: str) -> bool:
    """Whether the program has put in a kernel of its own, which it may take out at any time."""
    return f"{name.replace('::', '/')}/{key}" in getattr(torch.library, "_impls", ())


def key_set(key: str) -> Any:
    return _key_set(_parse_key(key))


def override(kernels: Mapping[tuple[str, str], Callable[..., Any]]) -> list[Callable[[], None]]:
    """Put in these kernels, by op name and dispatch key. Returns compiled functions that undo it.

    Unlike `torch.library.Library`, this leaves the program free to override the same ops.
    """
    library = _new_library("IMPL", "aten", "")
    # catch_warnings would make Python forget which warnings it has shown already.
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", re.compile("Warning only once"), UserWarning, None, 0))
    try:
        for (name, key), function in kernels.items():
            library.impl(name, _parse_key(key), function, True)
    finally:
        filters.remove(ignore)
    # The dispatcher that torch.compile traces with remembers which kernel it found for a key.
    forget = [overload(name)._dispatch_cache.clear for name, key in kernels if "Autograd" in key]
    for clear in forget:
        clear()
    return [library.reset, *forget]


_ON_WINDOWS = sys.platform == "win32"
_native = ctypes.PyDLL("torch_cpu" if _ON_WINDOWS else torch._C.__file__)


def native_interface() -> tuple[list[int], list[int], list[int]] | None:
    """What `_bypass.connect` takes."""
    names = ["torch_get_const_data_ptr"]
    names += [f"aoti_torch_get_{each}" for each in ("dtype", "dim", "sizes", "strides")]
    names += [f"aoti_torch_dtype_{each}" for each in ("float32", "float64", "int64")]
    if not all(hasattr(_native, name) for name in names):
        return None
    functions = [getattr(_native, name) for name in names]
    addresses = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions[:5]]
    keys = key_set(GUARD_KEY), key_set("CPU") | key_set("ADInplaceOrView")
    return addresses, [each() for each in functions[5:]], [each.raw_repr() for each in keys]


#: The Python object for the address of an `at::Tensor`, which is None if that is undefined.
tensor_at: Any = getattr(_native, "_Z16THPVariable_WrapRKN2at10TensorBaseE", None)
if tensor_at:
    tensor_at.argtypes, tensor_at.restype = [ctypes.c_void_p], ctypes.py_object


def _find_in_parallel_region() -> Callable[[], bool]:
    """`at::in_parallel_region`, which Python is not given."""
    name = "?in_parallel_region@at@@YA_NXZ" if _ON_WINDOWS else "_ZN2at18in_parallel_regionEv"
    if (function := getattr(_native, name, None)) is None:
        return lambda: False
    function.restype = ctypes.c_bool
    return function  # type: ignore[no-any-return]


in_parallel_region = _find_in_parallel_region()


def _has_saving_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def is_between_ops() -> bool:
    """False where an op of this thread may have workers, or be on its way to its guard."""
    return not (in_parallel_region() or _has_saving_hooks()) and current_node() is None


# Looking at tensors without the program's modes, subclasses and transforms taking part

no_torch_function = _find("_C.DisableTorchFunction", GUARDS) or nullcontext
in_function_mode = _find("_C._is_torch_function_mode_enabled", GUARDS) or (lambda: True)
_set_grad = _find("_C._set_grad_enabled", GUARDS) or torch.set_grad_enabled
_switches: list[Any] = [
    *(_find(f"_C.{name}", GUARDS) for name in ("_DisableTorchDispatch", "_DisableFuncTorch")),
    _find("_C._ExcludeDispatchKeyGuard", GUARDS),
]
if has(GUARDS):
    _switches[-1] = functools.partial(_switches[-1], _key_set(_parse_key(MARK_KEY)))
_switches = [no_torch_function, *(_switches if has(GUARDS) else ())]
_is_transformed = _find("_C._functorch.is_functorch_wrapped_tensor", WRAPPED)
_untransformed = _find("_C._functorch.get_unwrapped", WRAPPED)


class unobserved:
    """Ops in here have no history, and reach neither the program's modes nor our guards."""

    __slots__ = ("_switches", "_was_grad")

    def __enter__(self) -> None:
        self._was_grad = torch.is_grad_enabled()
        self._switches = [make() for make in _switches]
        for switch in self._switches:
            switch.__enter__()
        _set_grad(False)

    def __exit__(self, *exception: object) -> None:
        _set_grad(self._was_grad)
        for switch in reversed(self._switches):
            switch.__exit__(None, None, None)


_dispatch_modes = _find("_C._len_torch_dispatch_stack", GUARDS) or (lambda: 1)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """It shares the original's count of writes."""
    if type(tensor) is torch.Tensor and not (in_function_mode() or _dispatch_modes()):
        return tensor.detach()
    with no_torch_function(), torch.utils._python_dispatch._disable_current_modes():
        return tensor.detach()


def version(tensor: torch.Tensor) -> int:
    """How often it has been written to; always 0 for a tensor of inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def innermost(tensor: Any) -> Any:
    """The tensor that holds this one's elements, or None if none does (a FakeTensor)."""
    while has(WRAPPED) and _is_transformed(tensor):
        tensor = _untransformed(tensor)
    if getattr(tensor, "_python_dispatch", False):
        # DTensor and jagged tensors name their parts, and the elements come first.
        parts = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        return innermost(getattr(tensor, parts[0])) if parts else None
    if tensor._is_zerotensor():
        return None
    if tensor.layout == torch.sparse_coo:
        return tensor._values()
    if tensor.is_nested or tensor.layout in _COMPRESSED:
        return tensor.values()
    return tensor if tensor.layout == torch.strided else None


_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


#: The code that turns a tensor into text.
PRINTING = _find("Tensor.__repr__.__code__"), _find("Tensor.__format__.__code__")


# Wrapped numbers. In `x * 2` the 2 is a tensor with a flag that keeps it out of type promotion.
# A Python kernel is handed the plain number, which the next kernel does not accept.

_wrapped_numbers: dict[type, torch.Tensor] = {}


def prepare_wrapped_numbers() -> None:
    """Only autograd's saved tensors let a wrapped number out to Python as a tensor."""
    if _wrapped_numbers:
        return
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        for number in (True, 1, 1.0, 1j):
            _wrapped_numbers[type(number)] = (leaf * number).grad_fn._saved_other  # type: ignore[union-attr]


@functools.lru_cache(maxsize=512, typed=True)
def _wrapped(number: complex, _signs: tuple[float, float]) -> torch.Tensor:
    model = _wrapped_numbers[type(number)]
    dtype = torch.uint64 if isinstance(number, int) and number >= 2**63 else model.dtype
    with unobserved(), torch.inference_mode(False):
        tensor = model.detach() if dtype == model.dtype else model.view(dtype)
        return tensor.set_(torch.scalar_tensor(number, dtype=dtype, device="cpu"))  # type: ignore[call-overload,no-any-return]


#: What stands for a size or a number while a function is traced, and the type that it has.
SYMBOLIC_NUMBERS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


def wrap_number(number: Any) -> torch.Tensor:
    if kind := SYMBOLIC_NUMBERS.get(type(number)):
        tensor = _wrapped.__wrapped__(kind(1), (1, 1))
        tensor._wrapped_number = number  # type: ignore[attr-defined]
        return tensor
    # The signs keep 0.0 and -0.0 apart in the cache.
    return _wrapped(number, (math.copysign(1, number.real), math.copysign(1, number.imag)))


# Autograd

#: Where `backward` and `grad` enter the engine, as (owner, attribute).
ENGINE = torch.autograd, "_engine_run_backward"
ENGINE_CODE = _find("autograd._engine_run_backward.__code__", BACKWARD, FORWARD_LINES)
call_after_backward = _find("autograd.Variable._execution_engine.queue_callback", BACKWARD)
current_node: Callable[[], Any]
current_node = _find("_C._current_autograd_node", BACKWARD, FORWARD_LINES) or (lambda: None)

#: In anomaly mode, each new node calls this and keeps the result in its metadata.
STACK_FORMATTER = torch.fx.traceback, "format_stack"
STACK_KEY = "traceback_"
_find("fx.traceback.format_stack", FORWARD_LINES)

#: The class between `autograd.Function` and the native `apply`.
FUNCTION_BASE = _find("autograd.function._SingleLevelFunction", FORWARD_LINES)

#: The code of the frame that calls a module, with the module as `self`.
MODULE_CALL = _find("nn.Module._wrapped_call_impl.__code__", CALLS)
#: That frame calls this attribute of the module, unless it is None. Dynamo goes past it.
MODULE_DETOUR = torch.nn.Module, "_compiled_call_impl"
#: The number that this thread's next node will have.
next_node_number: Callable[[], int] = _find("autograd._get_sequence_nr", CALLS)
#: The two parts of `clip_grad_norm_`.
TOTAL_NORM = torch.nn.utils.clip_grad, "_get_total_norm"
CLIPPING = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"
#: Its `__exit__` puts back the version that the tensor had when this was called.
preserved_version = _find("autograd._unsafe_preserve_version_counter", CALLS)


def call_module(module: torch.nn.Module) -> Callable[..., Any]:
    """What `module(...)` comes to, with its hooks."""
    return module._call_impl


node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def saved_dimension(node: Any) -> int:
    """Python is given a negative one without its sign."""
    return ctypes.c_int64(node._saved_dim).value


#: The type of the node that takes a leaf's gradient, with the leaf as `variable`.
LEAF = _find("_C._functions.AccumulateGrad", BACKWARD)


def node_types(names: list[str]) -> frozenset[type]:
    return frozenset(filter(None, (_find(f"_C._functions.{name}") for name in names)))


def is_recomputation(code: CodeType) -> bool:
    return code.co_filename == getattr(vars(torch.utils).get("checkpoint"), "__file__", None)


def runs_compiled_autograd() -> bool:
    """Compiled autograd would trace node hooks into its graph."""
    dynamo = vars(torch).get("_dynamo")
    return bool(getattr(getattr(dynamo, "compiled_autograd", None), "compiled_autograd_enabled", 0))


def _step_code() -> CodeType | None:
    wrap = _find("optim.Optimizer.profile_hook_step", STEPS)
    code: CodeType | None = wrap and wrap(print).__code__
    if code and "record_function" not in code.co_names:
        _lacking.add(STEPS)
    return code


#: The code around each optimizer's `step`, which has the optimizer as `self` and opens a
#: `record_function`.
STEP_CODE = _step_code()
#: A foreach or fused step calls this for each group of parameters, before it writes any of them.
GROUP_SORTER = sys.modules[torch.optim.Optimizer.__module__], "_group_tensors_by_device_and_dtype"


# Data loaders

#: The base of a loader's iterators, and what takes a batch's samples from a data set.
BATCHES = _find("utils.data.dataloader._BaseDataLoaderIter", LOADERS)
FETCHER = _find("utils.data._utils.fetch._MapDatasetFetcher", LOADERS)
WORKER_LOOP = _find("utils.data._utils.worker._worker_loop.__code__", LOADERS)


def dataset_of(iterator: Any) -> object:
    return iterator._dataset


def is_in_step(iterator: Any) -> bool:
    """Whether the index that it asks for now is that of the next batch, and the others follow."""
    is_first = getattr(iterator, "_send_idx", 0) == getattr(iterator, "_rcvd_idx", 0)
    return is_first and bool(getattr(iterator, "_in_order", True))


# Compilers and devices

#: The module of the function that `torch.compile` returns. That function calls BRACKET on its way
#: in and on its way out, asks STANCE how frames are to be run, and ends with LAST_CALL.
COMPILER = "torch._dynamo.eval_frame"
BRACKET, STANCE = "set_skip_guard_eval_unsafe", "_callback_from_stance"
LAST_CALL = "_maybe_set_eval_frame"
#: The module and class whose instances run the code that Inductor generates.
COMPILED_GRAPH = "torch._inductor.output_code", "CompiledFxGraph"
_frames = _find("_C._dynamo.eval_frame")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy", CALLS)
set_frame_hook = _find("_C._dynamo.eval_frame.set_eval_frame", CALLS)


def is_compiled_call(code: CodeType) -> bool:
    """Such a frame has `fn`, `args` and `kwargs`; in new versions also `result`."""
    return "callback" in code.co_freevars and "fn" in code.co_freevars


def loaded_compiler() -> list[Any]:
    module = sys.modules.get(COMPILER)
    return [module] if all(hasattr(module, name) for name in (BRACKET, STANCE, LAST_CALL)) else []


def is_compiled_module(callee: object) -> bool:
    if not isinstance(callee, torch.nn.Module):
        return False
    return "_orig_mod" in vars(callee).get("_modules", ())


_PARALLEL = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
_tracing_state = _find("_C._get_tracing_state", CALLS)
_transform = _find("_C._functorch.peek_interpreter_stack", CALLS)


def is_plain_call(module: object) -> bool:
    """Not under a tracer, torch.func or a backward pass, and not of DDP, which hands it on."""
    return not (isinstance(module, _PARALLEL) or _tracing_state() or _transform() or current_node())


def unwrapped(callee: Any) -> Any:
    """Without DDP and torch.compile."""
    while True:
        if isinstance(callee, _PARALLEL):
            callee = callee.module
        elif is_compiled_module(callee):
            callee = callee._orig_mod
        elif isinstance(owner := getattr(callee, "__self__", None), torch.nn.Module):
            if callee.__name__ not in ("_call_impl", "_wrapped_call_impl"):
                return callee
            callee = owner
        elif getattr(getattr(callee, "__code__", None), "co_name", "") == "inner" and (
            "_dynamo" in callee.__code__.co_filename
        ):
            callee = callee.__closure__[0].cell_contents
        else:
            return callee


#: This warms a module up with uninitialised gradients.
GRAPHING = _find("cuda.make_graphed_callables.__code__")


def ungraphed(forward: Any) -> Any:
    """The `forward` of a module as it was before `make_graphed_callables`."""
    if getattr(forward, "__module__", None) != "torch.cuda.graphs":
        return forward
    return inspect.getclosurevars(forward).nonlocals.get("orig_fwd", forward)


def is_sharded(model: torch.nn.Module) -> bool:
    """FSDP gathers weights and changes its own state in each forward pass."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in kinds)


def refusal_of(module: str, code: CodeType) -> str | None:
    """Why a replay must not run this function of torch's."""
    if module.startswith("torch.distributed.fsdp") or (
        module == "torch.distributed.distributed_c10d"
        and not code.co_name.startswith(("_", "get_", "is_", "<", "default_pg", "WORLD", "wrapper"))
        and code.co_qualname == code.co_name
    ):
        return "it communicates with other ranks"
    if (module, code.co_name) == ("torch.cuda.graphs", "replay"):
        return "it launches a CUDA graph"
    if code is STEP_CODE:
        return "it takes an optimizer's step"
    return "it saves a file" if (module, code.co_name) == ("torch.serialization", "save") else None


def makes_new_tensors(op: Any) -> bool:
    return all(each.alias_info is None for each in op._schema.returns)


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def collectives_entered() -> int:
    return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]


def shared_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_generated(code: CodeType) -> bool:
    """Whether fx, Inductor or Dynamo wrote it. Dynamo's has the user's file, but not its lines."""
    # Inductor sets this variable when it first writes a file.
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if folder and code.co_filename.startswith(os.path.join(os.path.abspath(folder), "")):
        return True
    rewritten = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    return code.co_filename.startswith("<eval_with_key>") or code in rewritten


hidden_from_dynamo: set[CodeType] = set()


def hide_from_dynamo(code: CodeType, callees_too: bool) -> None:
    """Inside a compiled function, Dynamo compiles every frame that starts, unless told not to."""
    hidden_from_dynamo.add(code)
    if has(CALLS):
        actions = _frames._FrameAction
        callees = actions.SKIP if callees_too else actions.DEFAULT
        _set_strategy(code, _frames._FrameExecStrategy(actions.SKIP, callees))


def accelerator_type() -> str | None:
    """The type of device that this torch was built for. Asking does not initialise it."""
    find = _find("accelerator.current_accelerator", "tensors on a GPU")
    return device.type if find and (device := find()) else None


def when_in_use(device_type: str, callback: Callable[[], None]) -> None:
    """Call back once the program has initialised this device; now, if torch cannot tell."""
    defer = getattr(torch.get_device_module(device_type), "_lazy_call", None)
    if defer:
        defer(callback)
    else:
        callback()


def is_in_bad_fork(device_type: str) -> bool:
    """A child of a fork cannot use the device that its parent has initialised."""
    return bool(getattr(torch.get_device_module(device_type), "_is_in_bad_fork", bool)())
