"""Random programs: watching changes no bit, finds what the values show, and restores the FPU."""

import asyncio
import contextlib
import threading
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from isolation import in_child, kinds, library

import fptrap

QUICK = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "phases": [Phase.generate],
    "suppress_health_check": list(HealthCheck),
}
BINARY = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b]
BINARY += [np.power, np.fmod, np.hypot, np.maximum, np.arctan2, np.floor_divide, np.logaddexp]
UNARY = [np.log, np.log1p, np.exp, np.expm1, np.sqrt, np.sin, np.tanh, np.cosh, np.arccos]
UNARY += [np.arctanh, np.reciprocal, np.square, np.floor, np.sign, np.abs]


@st.composite
def operands(draw):
    dtype = draw(st.sampled_from([np.float64, np.float32, np.float16]))
    most, least = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    special = [1, 0, -0.0, -1, 0.5, 3, -2.5, 800, most, -most, least, np.inf, -np.inf, np.nan]
    size = draw(st.sampled_from([1, 2, 7, 16, 33, 257, 5000]))
    arrays = []
    for _ in range(2):
        stride = draw(st.sampled_from([1, 2, -1]))
        array = np.full(size * abs(stride), draw(st.sampled_from(special)), dtype)[::stride]
        changes = st.tuples(st.integers(0, size - 1), st.sampled_from(special))
        for index, value in draw(st.lists(changes, max_size=3)):
            array[index] = value
        arrays.append(array)
    return arrays


def evaluate(steps, values, after_each=lambda: None):
    """Each step takes its operands from the values so far."""
    values, taken = list(values), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function, *indices in steps:
            inputs = [values[index % len(values)] for index in indices]
            a, b = inputs[0], inputs[-1]
            values.append(function(a, b) if len(inputs) == 2 else function(a))
            taken.append((inputs, values[-1], after_each()))
    return taken, ([each.tobytes() for each in values], [str(each.message) for each in caught])


def is_birth(inputs, result):
    new_nan = np.isnan(result) & ~np.any(np.isnan(inputs), axis=0)
    new_inf = np.isinf(result) & np.all(np.isfinite(inputs), axis=0)
    return bool(new_nan.any() or new_inf.any())


@in_child
def test_expressions_give_the_same_bits_and_a_fault_exactly_at_a_birth(backend):
    index = st.integers(0, 5)
    step = st.tuples(st.sampled_from(BINARY), index, index) | st.tuples(
        st.sampled_from(UNARY), index
    )

    @settings(max_examples=300, **QUICK)
    @given(st.lists(step, min_size=1, max_size=4), operands())
    def check(steps, values):
        _, plain = evaluate(steps, values)
        with fptrap.enabled(on_fault="record", backend=backend) as watch:
            taken, watched = evaluate(steps, values, watch.take)
        assert watched == plain
        assert not kinds(watch)
        for (function, *_), (inputs, result, faults) in zip(steps, taken, strict=True):
            assert bool(faults) == is_birth(inputs, result), (function, inputs, result, faults)

    check()


FLUSH_TO_ZERO, ROUND_UP, MASKS, STATUS_FLAGS = 0x8040, 0x4000, 0x1F80, 0x3F
BIG = 1e308
BLOCKS = ["invalid", "overflow", "disabled"]
TREES = st.recursive(
    st.sampled_from(["fault", "round", "flush"]),
    lambda tree: st.tuples(
        st.sampled_from([*BLOCKS, "thread", "task", "exception"]), st.lists(tree, max_size=3)
    ),
    max_leaves=10,
)


@pytest.mark.needs_traps
@in_child
def test_nested_blocks_restore_the_fpu_and_keep_the_programs_own_changes(backend):
    native = library()
    default = native.control_word() & ~STATUS_FLAGS
    expected, failures = threading.local(), []

    def word():
        return native.control_word() & ~STATUS_FLAGS

    def in_thread(trees, inherited):
        expected.changes = inherited
        try:
            asyncio.run(run_all(trees, None))
        except BaseException as error:
            failures.append(error)

    async def run_all(trees, innermost):
        for tree in trees:
            await run(tree, innermost)
            assert word() | MASKS == default ^ expected.changes

    async def run(tree, innermost):
        if tree == "fault":
            take = getattr(innermost, "take", list)
            take()
            BIG * 10.0  # Rounding up, this still gives Inf.
            is_watched = isinstance(innermost, fptrap.Watch) and innermost.watches("overflow")
            assert [fault.kind for fault in take()] == ["overflow"] * is_watched
            return
        if tree in ("round", "flush"):
            change = ROUND_UP if tree == "round" else FLUSH_TO_ZERO
            native.set_control_word(native.control_word() ^ change)
            expected.changes ^= change
            return
        node, trees = tree
        if node in BLOCKS:
            block = fptrap.disabled()
            if node != "disabled":
                block = fptrap.enabled(node, on_fault="record", backend=backend)
            before = fptrap.fenv.fegetexcept()
            try:
                with block:
                    await run_all(trees, block)
            finally:
                assert fptrap.fenv.fegetexcept() == before
                # Another thread's block may have left this one armed, until its next trap.
                assert node == "disabled" or (~word() & MASKS) >> 7 == before
        elif node == "thread":
            thread = threading.Thread(target=in_thread, args=[trees, expected.changes])
            thread.start()
            thread.join()
        elif node == "task":
            await asyncio.create_task(run_all(trees, innermost))
        else:
            with (
                contextlib.suppress(KeyError),
                fptrap.enabled(on_fault="record", backend=backend) as watch,
            ):
                await run_all(trees, watch)
                raise KeyError

    @settings(max_examples=120, **QUICK)
    @given(st.lists(TREES, max_size=3))
    def check(trees):
        in_thread(trees, 0)
        native.set_control_word(default)
        if failures:
            raise failures.pop()

    check()
