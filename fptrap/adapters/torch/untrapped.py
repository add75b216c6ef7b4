"""The sensor for CPU ops that raise no hardware exception: their guards scan the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fptrap.adapters.torch import _bypass, _casts, _roots, births, facts, ops, private
from fptrap.adapters.torch._hot import holds
from fptrap.adapters.torch.guards import guards
from fptrap.adapters.torch.ops import Op
from fptrap.runtime import scope, sensing
from fptrap.runtime.sensing import Cause, Event
from fptrap.sensors.atomic import Paused
from fptrap.values import search

#: An in-place op's input is copied up to this size, so that the report can show the operands.
MOST_ELEMENTS_KEPT = 4096


class _Sensor:
    failed = staticmethod(sensing.failed)

    def keep_inputs(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The inputs as they are before an in-place op; None for one that is large and finite."""
        written = op.written(args, kwargs)
        with Paused(), private.unobserved():
            return [
                _kept(each) if any(each is other for other in written) else each
                for each in op.inputs(args, kwargs)
            ]

    def bad_result(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        kept: list[Any] | None,
    ) -> None:
        if not sensing.watching():
            return
        with Paused(), private.unobserved():
            inputs = op.inputs(args, kwargs) if kept is None else kept
            # `out` may be one of the inputs, which is then lost.
            written = op.written(args, kwargs)
            inputs = [None if any(each is out for out in written) else each for each in inputs]
            outputs = filter(None, map(search.view, op.outputs(args, kwargs, result)))
            events = [event for output in outputs for event in births.in_op(op, inputs, output)]
        if events:
            _announce(events)


def _kept(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.clone() if tensor.numel() <= MOST_ELEMENTS_KEPT or holds(tensor) else None


def _announce(found: list[Event]) -> None:
    """Post one event for a NaN and one for an Inf, even if the op has trapped as well."""
    earlier = sensing.take_events()
    for birth in found:
        same = [event for event in earlier if facts.bit_of(event) == facts.bit_of(birth)]
        earlier = [event for event in earlier if event not in same]
        sure = [each for each in same if each.cause in (Cause.ARITHMETIC, Cause.RAISED)]
        event = next((each for each in sure if each.facts or each.kind == birth.kind), birth)
        event.facts = event.facts or birth.facts
        earlier.append(event)
    for event in earlier:
        sensing.post(event)


def has_traps() -> bool:
    return all(watch.backend == "trap" for watch in scope.opened)


@functools.cache
def _can_bypass() -> bool:
    """To be asked once the guards are in."""
    if (interface := private.native_interface()) is None:
        return False
    _bypass.connect(*interface)
    _bypass.switch(True)
    seen = []
    with private.unobserved(), torch.inference_mode(False):
        for exponent in (2.0, 3):
            torch.ones(1, dtype=torch.float32, device="cpu").pow(exponent)
            seen.append(_bypass.exponent_seen())
    return seen == [(0, 1 << 62), (1, 3)]


def start() -> None:
    roots_trap = has_traps() and _roots.watch(True)
    guards.scan(ops.untrapped(has_traps(), with_roots=not roots_trap), _Sensor())
    _bypass.switch(_can_bypass())
    _casts.watch(True)
    # The flags backend cannot read the flags of torch's worker threads.
    sensing.set_threaded_type(torch.Tensor)


def stop() -> None:
    _bypass.switch(False)
    _casts.watch(False)
    _roots.watch(False)
    sensing.set_threaded_type(None)
