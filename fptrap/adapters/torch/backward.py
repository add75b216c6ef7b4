"""Backward passes: the loss is checked before, the nodes meanwhile, and the gradients after."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fptrap.adapters.torch import (
    _engine,
    calls,
    forward,
    history,
    isolation,
    optimizers,
    private,
)
from fptrap.adapters.torch._hot import finite_loss
from fptrap.adapters.torch._routine import routine
from fptrap.adapters.torch.device import Unmarked, device, watching
from fptrap.adapters.torch.device_passes import OnDevice
from fptrap.adapters.torch.host_passes import OnHost, Routinely
from fptrap.adapters.torch.passes import Graph, Pass, wind_up
from fptrap.adapters.torch.patches import patch_around
from fptrap.adapters.torch.replay import ReachedBackward
from fptrap.adapters.torch.scaling import scaling
from fptrap.runtime import sensing
from fptrap.sensors.atomic import Paused


def _plan(graph: Graph) -> Pass | None:
    try:
        with private.no_torch_function():
            graph.explore()
            on_device = bool(device.types) and (
                device.covers_any(graph.tensors)
                or device.covers_any([each.variable for each in graph.leaves])
            )
            for root in graph.tensors:
                if not (root.is_cpu or device.covers(root)):
                    sensing.unwatched(f"tensors on {root.device}")
        outer = private.current_node()
        if (capture := calls.here.capture) and graph.accumulates:
            capture.losses += map(private.detached, graph.losses)
            capture.leaves += [each.variable for each in graph.leaves]
        if not device.is_wanted() or (on_device and outer and calls.covers(outer)):
            return None
        if graph.accumulates and outer is None:
            if scaling.scaler is None:
                loss = finite_loss(tuple(graph.losses[:1]))
                history.note_loss(next(iter(graph.losses), None) if loss is None else loss)
            if (call := calls.here.call) and not call.has_trained:
                call.has_trained = True
                calls.note_outputs(call, graph.tensors)
        return OnDevice(graph) if on_device else OnHost(graph)
    except Exception as error:
        with Paused():
            sensing.failed(error)
        return None


def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    if outer_listener := _engine.stop_listening():
        outer_listener(None)
    # `backward` has five arguments, and `grad` six: the fifth are its inputs.
    accumulates = kwargs.get("accumulate_grad")
    is_plain = len(args) == (5 if accumulates else 6) and not any(args[2 : 5 if accumulates else 4])
    if is_plain and accumulates is not None and routine.holds():
        is_special = scaling.scaler or calls.here.is_inside or calls.learning() or outer_listener
        if not (is_special or optimizers.is_stepping() or (loss := finite_loss(args[0])) is None):
            if accumulates:
                history.note_loss(loss)
            return Routinely().run(original, args, kwargs)
    graph = Graph(*args, **kwargs)
    if isolation.is_rehearsing():
        if graph.accumulates:
            raise ReachedBackward(*graph.roots)
        return original(*args, **kwargs)
    if (this := _plan(graph) if watching() else None) is None:
        with forward.noting(False):
            return original(*args, **kwargs)
    try:
        this.begin()
        sensing.raise_pending()
        forward.note_nodes(False)
        with Unmarked() if type(this) is OnDevice else nullcontext():
            result = original(*args, **kwargs)
    finally:
        this.clean_up()
    wind_up(this, result)
    return result


patches = [patch_around(*private.ENGINE, _run_backward)]
