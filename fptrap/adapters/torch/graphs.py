"""CUDA graphs: the ends of what was captured are marked after each launch.

The graph itself stays as it is. Those that torch launches within a watched call are that call's.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fptrap.adapters.torch import calls, device_passes, escapes, ops, private
from fptrap.adapters.torch.device import Unmarked, device, watching
from fptrap.adapters.torch.marks import bits_of
from fptrap.adapters.torch.patches import patch_around, shielded
from fptrap.adapters.torch.replay import Capture
from fptrap.runtime import sensing
from fptrap.sensors import stacks

_LAUNCH = ops.stand_in("CUDAGraph.replay")
_captures: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()


def _is_programs() -> bool:
    return watching() and not calls.here.is_inside and private.current_node() is None


def _begin(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_programs():
        shielded(device.check_weights)()  # The graph may write them unseen.
        shielded(device.read)()  # Nodes that are kept alive would bring their stream in.
    result = original(graph, *args, **kwargs)
    if _is_programs():
        calls.here.capture = _captures[graph] = Capture()
    return result


def _end(original: Callable[..., Any], graph: Any) -> Any:
    calls.here.capture = None
    return original(graph)


def _reset(original: Callable[..., Any], graph: Any) -> Any:
    _captures.pop(graph, None)
    return original(graph)


def _launch(original: Callable[..., Any], graph: Any) -> Any:
    if not (_is_programs() and device.is_wanted()):
        return original(graph)
    if (capture := _captures.get(graph)) is None:
        sensing.unwatched("CUDA graphs that were captured before watching began")
        capture = Capture()
    _note_calls(capture)
    with Unmarked():
        result = original(graph)
    _mark_ends(capture)
    sensing.raise_pending()
    return result


@shielded
def _note_calls(capture: Capture) -> None:
    device.make_room()
    for call, _ in capture.calls:
        call.keep_random(device.types)
        call.refusal = "the graph has changed the weights since" if capture.has_step else None


@shielded
def _mark_ends(capture: Capture) -> None:
    stack, outputs = stacks.capture(), []
    ran = [call.again(stack) for call, _ in capture.calls]
    for call, (_, tensors) in zip(ran, capture.calls, strict=True):
        storages = [each.untyped_storage() for each in tensors]
        device.later(functools.partial(device.lineage.abandon, storages))
        outputs += calls.mark_outputs(call, tensors)
    if not capture.leaves:
        return
    losses = device.mark(capture.losses)
    device.follow_later(_LAUNCH, outputs, losses)
    device.reach(losses, "the loss")
    with private.no_torch_function():
        gradients = device.survey([each.grad for each in capture.leaves])
    device.read()  # The gradients that a replay starts from last only until the next launch.
    if bits_of(gradients) and not bits_of(losses):
        device_passes.judge_captured(ran, [each for each in gradients if each and each.bits])
    escapes.training.has_bad_gradients = bool(bits_of(gradients)) and not capture.has_step


patches = [
    patch_around(torch.cuda.CUDAGraph, "capture_begin", _begin),
    patch_around(torch.cuda.CUDAGraph, "capture_end", _end),
    patch_around(torch.cuda.CUDAGraph, "reset", _reset),
    patch_around(torch.cuda.CUDAGraph, "replay", _launch),
]
