"""Which aten ops get a guard, and what a guard has to know about its op.

Names are patterns for the op without its overload or trailing underscore, so one name covers the
functional, in-place and out= forms. scripts/torch_sweep.py shows what the tables lack.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fptrap.adapters.torch import private


def names(patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split()))).match


_MATH = """
    acos acosh asin asinh atanh cos cosh sin sinh sinc tan exp exp2 expm1 log log2 log10 log1p
    sqrt rsqrt reciprocal pow ldexp fmod remainder hypot nextafter logit erfinv xlogy logaddexp
    logaddexp2 digamma polygamma lgamma mvlgamma igamma igammac i0 polar special_*
"""
#: These go through a maths library that masks exceptions, or store their NaN as a constant.
_silent = names(f"""{_MATH}
    var std var_mean std_mean median nanmedian logsumexp *logcumsumexp _ctc_loss soft_margin_loss
    nll_loss*forward multi*margin_loss multilabel_margin_loss_forward segment_reduce _fft_*
    _linalg_*det _linalg_solve_ex _linalg_eigh _linalg_svd linalg_matrix_exp linalg_inv_ex
    linalg_cholesky_ex linalg_solve_triangular cholesky_* triangular_solve log_normal floor_divide
""")
#: These run in worker threads even when they are small, out of the flags backend's sight.
_threaded = names("_softmax _log_softmax _masked_softmax")
#: Division with a rounding mode takes a remainder from the maths library. A softmax may compare
#: its NaNs so often that the trap is masked, and old ones in `out` would then account for them.
_silent_overloads = names("aten::div.*_mode aten::div_.*_mode aten::_*softmax.out")
#: In float16 and bfloat16 these use instructions that never raise an exception: AVX-512's
#: conversions, and the dot products of AVX512-BF16 and AMX.
_silent_when_narrow = names("""
    mm bmm addmm addbmm baddbmm _addmm_activation mv addmv dot vdot convolution mkldnn_rnn_layer
    _scaled_dot_product_flash_attention_for_cpu
    mse_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits
    scatter_add scatter_reduce index_add
    _log_softmax _softmax_backward_data softplus elu gelu glu silu mish _prelu_kernel
""")
#: Casts are guarded above autograd, where those that torch makes of every scalar do not pass.
CASTS = ("aten::to.dtype", "aten::type_as")
#: So are composites that store a NaN as a constant, since they have no kernel beneath it.
_ABOVE_AUTOGRAD = (*CASTS, "aten::logdet")

is_elementwise = names(f"""{_MATH}
    add sub rsub mul div true_divide divide multiply subtract floor_divide square float_power
    addcdiv addcmul lerp frac neg arccos arccosh arcsin arcsinh arctanh to type_as _to_copy copy
    half bfloat16 float
""")
#: An Inf from these is an exact pole, never a result that grew too large.
_has_pole = names("""
    log log2 log10 log1p xlogy special_xlog1py atanh logit erfinv special_ndtri digamma polygamma
    special_bessel_y? special_*modified_bessel_k? special_zeta special_entr _linalg_slogdet
    *_ctc_loss
""")
_divides = names("div floor_divide addcdiv reciprocal rsqrt pow lgamma")
#: Only the first output is the result. The rest is for backward, and may hold -inf by design.
_has_workspace = names("""
    _ctc_loss _cudnn_ctc_loss *attention* *_norm *batch_norm* nll_loss*forward _embedding_bag*
    *rnn* *lstm* _thnn_fused_* log_sigmoid_forward _weight_norm_interface native_dropout
""")
#: These never read what `self` held.
_ignores_self = names("""
    copy fill zero normal uniform bernoulli random exponential cauchy geometric log_normal
    _foreach_copy _foreach_zero
""")
#: These touch no element, or hand out memory that no op has written.
_touches_no_element = names("""
    *empty* *_like new_* _new_zeros* _unsafe_view unsafe_split* lift* _lazy_clone set *resize*
    record_stream _pin_memory is_* _has_same_storage_numel *_dim _fused_sdp_choice _assert_* _test_*
    _use_cudnn* _cudnn_rnn_flatten_weight quantized_*
""")
#: An op that is marked later will show what these have written. GradScaler does its own checking.
_needs_no_mark = names("""
    normal uniform bernoulli random _amp_* _to_copy
""")
#: Nor do these need one, but they may wipe out gradients that have not been looked at.
erases = names("fill zero _foreach_zero")
#: On CUDA these end in a device-side assert if they are given a NaN or Inf.
asserts = names("multinomial binary_cross_entropy")
_waits = names("_local_scalar_dense equal allclose nonzero")
_copies = names("_to_copy copy")
_picks = names("argmax argmin _to_copy copy")
_compares = names("lt le gt ge")
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


@dataclass(frozen=True, slots=True)
class Op:
    """One overload. An argument is given by its position, or by its name if it is keyword-only."""

    #: Such as "aten::log_", and then "log".
    name: str
    base: str
    #: Where operands come in, and where tensors are written.
    reads: tuple[int | str, ...]
    writes: tuple[int | str, ...]
    #: The positions at which a wrapped number may arrive.
    tensors: tuple[int, ...]
    #: Whether it writes over one of its inputs.
    overwrites: bool
    only_first_output: bool
    #: Whether the host waits for the device: always, or if the result is on the host.
    waits: bool
    copies: bool
    #: Whether it is made of other ops, and guarded above autograd.
    is_composite: bool = False
    #: Whether every op around it has passed its guard by then. Autograd may cast before it does.
    comes_last: bool = False

    def inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The tensors and numbers that the op computes with."""
        return _gather(self.reads, args, kwargs)

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return _gather(self.writes, args, kwargs)

    def outputs(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Any]:
        if isinstance(result, torch.Tensor):
            return [result]
        if result is None:
            return self.written(args, kwargs)
        results = result if isinstance(result, tuple | list) else ()
        results = _gather(range(1 if self.only_first_output else len(results)), results, {})
        return [each for each in results if isinstance(each, torch.Tensor)]


def _gather(keys: Iterable[int | str], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    found = []
    for key in keys:
        # torch leaves out the last arguments if they have their defaults.
        value = args[key] if isinstance(key, int) and key < len(args) else kwargs.get(str(key))
        if isinstance(value, list):
            found += [each for each in value if each is not None]
        elif value is not None:
            found.append(value)
    return found


def stand_in(name: str) -> Op:
    """For a function that counts as one op, with a list of tensors as its first argument."""
    return Op(name, name, (0,), (), (), False, False, False, False)


@functools.cache
def base_name(name: str) -> str:
    return name.partition("::")[2].partition(".")[0].removesuffix("_")


def _is_order(argument: Any) -> bool:
    """The order of a norm may be inf, which explains no Inf in the result."""
    return argument.name in ("ord", "p", "norm_type") and "Tensor" not in str(argument.type)


@functools.cache
def op(name: str) -> Op:
    base = base_name(name)
    reads: list[int | str] = []
    writes: list[int | str] = []
    tensors = []
    for position, argument in enumerate(private.schema(name).arguments):
        kind = str(argument.type)
        if not ("Tensor" in kind or "number" in kind or "float" in kind):
            continue
        key = argument.name if argument.kwarg_only else position
        written = bool(argument.alias_info and argument.alias_info.is_write)
        if written:
            writes.append(key)
        if not (argument.is_out or (written and _ignores_self(base)) or _is_order(argument)):
            reads.append(key)
        if not argument.kwarg_only and kind in ("Tensor", "Optional[Tensor]"):
            tensors.append(position)
    return Op(
        name=name.partition(".")[0],
        base=base,
        reads=tuple(reads[:1] if name in CASTS else reads),
        writes=tuple(writes),
        tensors=tuple(tensors),
        overwrites=not set(reads).isdisjoint(writes),
        only_first_output=bool(_has_workspace(base)) and not re.search("backward|foreach", base),
        waits=bool(_waits(base)),
        copies=bool(_copies(base)),
        is_composite=name in _ABOVE_AUTOGRAD,
        comes_last=name not in CASTS,
    )


def _runs_on(name: str, key: str) -> bool:
    """Whether the op gets as far as this backend, and is more than a shell around another op."""
    if _is_factory(name):
        return False
    if private.has_own_kernel(name, key):
        return True
    if private.has_own_kernel(name, "CompositeImplicitAutograd"):
        return False
    is_shell = name.endswith((".out", "_out"))
    return not is_shell and (
        private.has_own_kernel(name, "CompositeExplicitAutograd")
        or private.has_own_kernel(name, "CompositeExplicitAutogradNonFunctional")
    )


@functools.cache
def _aten() -> list[str]:
    return [name for name in private.op_names() if name.startswith("aten::")]


@functools.cache
def _is_factory(name: str) -> bool:
    """These have a kernel of their own for the guards' key. Other ops fill what they make.

    It is first asked before the op has a guard.
    """
    return bool(private.has_own_kernel(name, private.GUARD_KEY))


def _on_cpu(is_chosen: Callable[[str], object]) -> frozenset[str]:
    return frozenset(name for name in _aten() if is_chosen(name) and _runs_on(name, "CPU"))


@functools.cache
def untrapped(has_traps: bool, with_roots: bool) -> frozenset[str]:
    """The ops that the CPU's exceptions cannot be trusted with."""
    found = _on_cpu(lambda name: _silent(base_name(name)) or _silent_overloads(name))
    found |= {*_ABOVE_AUTOGRAD}
    if not has_traps:
        found |= _on_cpu(lambda name: _threaded(base_name(name)))
    return frozenset(name for name in found if with_roots or base_name(name) != "sqrt")


@functools.cache
def untrapped_when_narrow() -> frozenset[str]:
    return _on_cpu(lambda name: _silent_when_narrow(base_name(name)))


def guard_key(name: str) -> str:
    return "AutogradCPU" if name in _ABOVE_AUTOGRAD else private.GUARD_KEY


@functools.cache
def computes(name: str) -> bool:
    """Whether an op reads or writes the elements of a tensor."""
    found = private.overload(name)
    is_view = found.is_view or torch.Tag.inplace_view in found.tags
    return not (is_view or _touches_no_element(base_name(name)))


@functools.cache
def marked(key: str) -> frozenset[str]:
    """The ops of a backend that leave a mark."""
    return frozenset(
        name
        for name in _aten()
        if _runs_on(name, key)
        and not _needs_no_mark(base_name(name))
        and any("Tensor" in str(each.type) for each in private.schema(name).arguments)
        and computes(name)
    )


@dataclass(frozen=True, slots=True)
class Showing:
    """An output is bad only if an input is, or its first slice `along` one of these dimensions."""

    along: tuple[int, ...] = ()


def _is_safe_cast(source: Any, target: Any) -> bool:
    """Gradients are nowhere near the little that bfloat16 lacks of float32's range."""
    if not (source.is_floating_point() and target.is_floating_point()):
        return False
    return torch.finfo(source.dtype).max / 2 < torch.finfo(target.dtype).max


def showing(op: Op, args: Sequence[Any]) -> Showing | None:
    """For the ops of a cross entropy, whose tensors may be the largest of a step."""
    if op.base == "_log_softmax":  # A NaN takes up a whole row.
        return Showing((args[1],))
    is_copy = op.base == "copy" and isinstance(args[1], torch.Tensor)
    is_copy = is_copy and args[1].itemsize <= args[0].itemsize
    return Showing() if op.base == "clone" or (is_copy and _is_safe_cast(*args[1::-1])) else None


def showing_in_backward(node: Any, incoming: Any, outputs: Any) -> Showing | None:
    name = node.name()
    if name == "LogSoftmaxBackward0":
        return Showing((private.saved_dimension(node),))
    if name == "ToCopyBackward0" and incoming[0] is not None and outputs[0] is not None:
        return Showing() if _is_safe_cast(incoming[0], outputs[0]) else None
    return Showing() if name == "NllLossBackward0" else None


def absorbs(base: str, is_nan: bool, made_by: str) -> bool:
    """Whether an op that has a bad input and a finite result has hidden it, and not repaired it."""
    if base in ("div", "reciprocal"):
        return made_by != "aten::exp"  # 1 / (1 + exp(big)) has its proper limit.
    return bool(_picks(base) or (is_nan and _compares(base)))


def spell(base: str, operands: Sequence[str]) -> str:
    if base in _SYMBOLS and len(operands) == 2:
        return f"{operands[0]} {_SYMBOLS[base]} {operands[1]}"
    return f"{base}({', '.join(operands)})"


def is_pole(base: str, zero_operand: bool) -> bool:
    """Whether an Inf that this op made from finite operands is a division by zero."""
    base = base.removeprefix("_foreach_")
    return bool(_has_pole(base) or (zero_operand and _divides(base)))


@functools.cache
def _by_native_name() -> dict[str, str]:
    return {name.removeprefix("aten::").replace(".", "_"): name for name in _aten()}


def in_native_stack(functions: Iterable[str | None]) -> str | None:
    """The op that ran, given the native functions from the outside in.

    A composite op is only a wrapper, so this is the first that is none; guards see the same one.
    """
    name = None
    for function in functions:
        match = re.match(r"at::_ops::(\w+)::(call|redispatch)", function or "")
        name = _by_native_name().get(match[1], name) if match else name
        if name and not private.has_own_kernel(name, "CompositeImplicitAutograd"):
            break
    return name and name.partition(".")[0]
