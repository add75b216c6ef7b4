"""NumPy: its arrays, its ufuncs and selectors, and `with np.errstate(...)` in user code."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Hashable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np

from fptrap.adapters import when_imported
from fptrap.cpython import bytecode
from fptrap.model import kinds, traits
from fptrap.runtime.sensing import (
    Adapter,
    Candidate,
    Operation,
    by_trait,
    definition,
    in_users_library,
    is_user,
)
from fptrap.values import search
from fptrap.values.arrays import Array, of_buffer

_ERRSTATE_KEYS = {kinds.DIVBYZERO: "divide", kinds.OVERFLOW: "over", kinds.INVALID: "invalid"}
#: How far below a `with` an errstate is looked for: in an ExitStack, say, or a contextmanager.
_WRAPPING_DEPTH = 7
_base_of = np.ndarray.base.__get__
#: A longer array of integers is not copied for the sake of a report.
_MOST_COPIED = 20_000_000
_USING_BLAS = (np.dot, np.vdot, np.inner, np.ndarray.dot)
#: The module of the wrapper that `@np.errstate(...)` makes.
_DECORATOR = "numpy._core._ufunc_config"


def _view_array(array: np.ndarray) -> Array | list[object] | None:
    view = of_buffer(array, np.ndarray)
    if view:
        # All views of one array have their origins in common.
        base = _base_of(array)
        return view.labelled(base) if type(base) is np.ndarray and base.dtype.kind in "fc" else view
    plain = np.ndarray.view(array, np.ndarray)
    if plain.dtype.names:
        return [plain[name] for name in plain.dtype.names]
    if plain.dtype.kind in "fc":  # in the other byte order
        return [plain.astype(plain.dtype.newbyteorder())] if not plain.dtype.isnative else None
    return plain.flat[: search.MOST_OBJECTS].tolist() if plain.dtype.kind == "O" else None


def _view_masked(array: np.ndarray) -> Array | list[object] | None:
    """What lies under the mask is no value."""
    view, mask = of_buffer(array, np.ndarray), vars(array).get("_mask", False)
    if view and not view.is_bad():
        return view
    if not (view and np.any(mask)):
        return _view_array(array)
    view = of_buffer(np.where(mask, 0, np.ndarray.view(array, np.ndarray)))
    return view and view.standing_for(array)


def _ignores(state: np.errstate, key: str) -> bool:
    return (getattr(state, f"_{key}", None) or getattr(state, "_all", None)) == "ignore"


def _errstates(frame: FrameType | None) -> list[np.errstate]:
    """Those that user code on this stack has entered, or is decorated with."""
    level: list[object] = []
    while frame:
        if is_user(frame):
            level += bytecode.held_by_blocks(frame)
            if frame.f_back and frame.f_back.f_globals.get("__name__") == _DECORATOR:
                level.append(bytecode.variable(frame.f_back, "self"))
        frame = frame.f_back
    found = []
    for _ in range(_WRAPPING_DEPTH):
        found += [each for each in level if type(each) is np.errstate]
        level = gc.get_referents(*filter(_may_wrap, level[:1000]))
    return found


def _may_wrap(value: object) -> bool:
    if type(value) is dict:  # An instance's attributes, but not a module's.
        return "__name__" not in value
    return not issubclass(type(value), type | ModuleType | FunctionType | CodeType)


class _Numpy(Adapter):
    package = "numpy"
    selectors = frozenset(("where", "select", "nan_to_num", "masked_invalid"))
    named_traits = by_trait(
        {
            traits.ALLOCATES: "empty empty_like ndarray masked_all",
            traits.COUNTS_WEAK_REFERENCES: "resize",
            traits.IN_PLACE: "fill put putmask place copyto fill_diagonal put_along_axis at",
            traits.REPAIRS: """where select nan_to_num masked_invalid masked_where fix_invalid
                delete extract compress fmax fmin nansum nanprod nanmean nanstd nanvar nanmedian
                nanmin nanmax nanargmin nanargmax nanpercentile nanquantile nancumsum nancumprod
                MaskedArray putmask place copyto triu tril""",
            traits.LIMITS: """exp exp2 expm1 tanh arctan clip minimum maximum min max amin amax
                logaddexp logaddexp2 expit log_expit erf erfc ndtr""",
            traits.TESTS_NAN: "isnan",
            traits.TESTS_INF: "isinf isposinf isneginf",
            traits.TESTS: """isfinite assert_equal assert_array_equal assert_allclose
                assert_almost_equal assert_array_almost_equal""",
            traits.ABSORBS: """astype argmax argmin argsort any all allclose isclose array_equal
                count_nonzero searchsorted digitize median percentile quantile""",
            traits.IGNORES_VALUES: "shape ndim size zeros_like ones_like errstate",
            traits.SHOWS: "array2string array_str array_repr",
            traits.SAVES: "save savez savez_compressed savetxt tofile",
            traits.SLOW: "load loadtxt genfromtxt fromfile frombuffer",
        }
    )

    def start(self) -> None:
        when_imported("numpy.ma", _register_masked)

    def traits(self, callee: object) -> int:
        if type(callee) is np.ufunc:
            # Those of LAPACK and of scipy.special clear their flags.
            is_own = callee.signature is None and vars(np).get(callee.__name__) is callee
            found = traits.READS_FLAGS | (0 if is_own else traits.HIDES_FLAGS)
            found |= self.named_traits.get(callee.__name__, 0)
            return found | (traits.ELEMENTWISE if callee.signature is None else 0)
        if type(callee).__name__ == "fortran" or any(callee is each for each in _USING_BLAS):
            return traits.HIDES_FLAGS
        module, name = definition(callee)
        if module.partition(".")[0] != "numpy":
            return 0
        is_compiled = type(callee) in (BuiltinFunctionType, MethodDescriptorType)
        may_use_blas = not is_compiled or name.startswith(("dot", "correlate"))
        return traits.QUICK | (0 if may_use_blas else traits.ALONE)

    def call_traits(self, call: Operation) -> int:
        keywords = call.keywords if definition(call.callee)[0].startswith("numpy") else {}
        is_masked = any(keywords.get(each) is not None for each in ("where", "mask"))
        return traits.REPAIRS if is_masked else 0

    def read(self, value: Any, name: Hashable) -> Array | None:
        if not (type(value) is np.ndarray or issubclass(type(value), np.generic)):
            return None
        is_whole = value.dtype.kind in "biu" and value.size <= _MOST_COPIED
        return of_buffer(np.asarray(value, float)) if is_whole else None

    def excuse(self, candidate: Candidate, frame: FrameType) -> str | None:
        key = _ERRSTATE_KEYS.get(candidate.kind)
        if not key or not issubclass(candidate.born_in or object, np.ndarray | np.generic):
            return None
        if not _is_ignored(key):
            return None
        in_jit_code = any(library is None for library, _ in candidate.event.addresses)
        if in_jit_code or in_users_library(candidate.event):
            return None
        if not any(_ignores(state, key) for state in _errstates(frame)):
            return None
        candidate.recheck = functools.partial(_is_ignored, key)
        return "np.errstate ignores it"


def _is_ignored(key: str) -> bool:
    return np.geterr()[key] == "ignore"  # type: ignore[literal-required,no-any-return]


@functools.cache
def _register_masked() -> None:
    search.register(sys.modules["numpy.ma"].MaskedArray, _view_masked, is_buffer=True)


search.register(np.ndarray, _view_array, is_buffer=True)
search.register(np.generic, lambda _: None)
for _scalar in (np.float16, np.float32, np.longdouble, np.complex64, np.clongdouble):
    search.register(_scalar, functools.partial(of_buffer, base=_scalar))
search.register_constants(np.nan, np.inf)
adapter = _Numpy()
