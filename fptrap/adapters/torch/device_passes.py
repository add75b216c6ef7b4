"""Backward passes on a device, which are judged once their marks have been read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fptrap.adapters.torch import (
    calls,
    escapes,
    nodes,
    ops,
    optimizers,
    private,
)
from fptrap.adapters.torch._hot import holds, outside
from fptrap.adapters.torch.device import device
from fptrap.adapters.torch.marks import bits_of
from fptrap.adapters.torch.passes import CHECKPOINT, MASKED, Graph, Pass
from fptrap.adapters.torch.patches import shielded
from fptrap.adapters.torch.replay import Call
from fptrap.adapters.torch.scaling import scaling
from fptrap.model import kinds
from fptrap.model.fault import Because
from fptrap.runtime import sensing
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.values.arrays import NAN


class OnDevice(Pass):
    """The nodes outside any model leave marks, which are judged when they have been read."""

    @shielded
    def begin(self) -> None:
        graph = self.graph
        self._stack = stacks.capture()
        self.noted: list[tuple[Any, list[Any], list[Any]]] = []
        self.losses = [] if device.is_plainly_clean(graph.losses) else device.mark(graph.losses)
        if self.losses:
            device.reach(self.losses, "the loss")
        self.find_calls()
        self.outside = outside(graph.hooked, [call.nodes for call in self.calls])
        self.hook.callback, self.hook.always = self._after_node, True
        self.hook.scans = True
        self.hook_nodes(self.outside)

    @shielded
    def _after_node(self, outputs: Sequence[Any], incoming: Sequence[Any], bits: int) -> None:
        if self.graph.is_differentiable:
            self.pass_on_trace(outputs)
        if bits or not device.is_plainly_clean(outputs):
            node = private.current_node()
            with private.no_torch_function():
                shows = ops.showing_in_backward(node, incoming, outputs)
            given, made = device.mark_ends(incoming, outputs, shows)
            self.noted.append((node, made, given))

    @shielded
    def finish(self, result: Sequence[Any]) -> None:
        gradients = self.graph.gradients(result)
        tensors = list(gradients.values())
        will_step = optimizers.will_step(each.variable for each in self.graph.leaves)
        if self.noted or not device.is_plainly_clean(tensors):
            marks = device.survey(tensors, can_wait=will_step and self.graph.accumulates)
            dropped = [node for node, gradient in gradients.items() if gradient is None]
            size = sum(each.nbytes for call in self.calls for each in call.gradients.values())
            kept = [(call, call.gradients) for call in self.calls]
            device.later(
                functools.partial(self._judge, list(gradients), marks, dropped, kept), size
            )
            for call in self.calls:
                call.gradients = {}
        else:
            self.release_calls()
        if not will_step:
            device.read()

    def _judge(
        self, ends: list[Any], found: list[Any], dropped: list[Any], kept: list[Any]
    ) -> None:
        marks = dict(zip(ends, found, strict=True))
        bad = [node for node, mark in marks.items() if mark and mark.bits]
        for call, gradients in kept:
            call.gradients = gradients
        guilty: list[nodes.Birth] = []
        if not bits_of(self.losses):
            search = nodes.Search(self.graph.nodes, self.outside)
            search.is_explained = bool(bad) and self._has_bad_start()
            for node, made, given in self.noted:
                # A checkpoint's own pass has had its verdict.
                search.is_explained |= type(node).__name__ == CHECKPOINT and bool(bits_of(made))
                if bits_of(made):
                    search.judge(node, nodes.values_of(made), nodes.values_of(given), [])
            guilty = search.reaching(bad + dropped if self.graph.accumulates else bad)
            for birth in search.births:
                if birth not in guilty:
                    sensing.contain(birth.event, MASKED, self.stack)
            if not all(birth.has_arrived for birth in guilty):
                device.report_held()
                self.report(guilty)
            elif (bad or guilty) and not (
                search.is_explained or escapes.training.has_bad_gradients
            ):
                self.look_inside(guilty, [marks[node] for node in bad])
            elif dropped and self.calls and self.graph.accumulates and not (bad or guilty):
                escapes.training.unseen_pass = self._blame_if_sharded
        if (bad or guilty or bits_of(self.losses)) and self.graph.accumulates:
            escapes.training.has_bad_gradients = True
        self.release_calls()

    def _has_bad_start(self) -> bool:
        is_garbage = any(code is private.GRAPHING for code, _ in self.stack)
        return is_garbage or bool(holds([_on_host(each) for each in self.graph.given]))

    def _blame_if_sharded(self, bad: list[Any]) -> None:
        if reasons := [each for each in map(calls.refusal_if_sharded, self.calls) if each]:
            self._report_found(reasons, [], bad)
            escapes.training.has_bad_gradients = True

    def look_inside(self, arrived: list[nodes.Birth], bad: list[Any]) -> None:
        self._report_found([calls.explain_gradients(call) for call in self.calls], arrived, bad)

    def _report_found(self, found: list[Any], arrived: list[nodes.Birth], bad: list[Any]) -> None:
        births = [birth for each in found if isinstance(each, list) for birth in each]
        value = bad[0].value() if bad else None
        if births or (arrived and not self.calls):
            self.report(births or arrived)
        elif not self.report_received(value):
            kind = kinds.INVALID if bits_of(bad) & NAN else kinds.OVERFLOW
            reasons = [Because(each) for each in found if isinstance(each, str)]
            if reasons or kind == kinds.OVERFLOW or not self.graph.accumulates:
                event = Event(kind, value, {"because": reasons[:1]})
                scaling.bad_gradient(event, self.stack, scale_free=False)
            elif scaling.tolerates():
                scaling.overflowed = True


def judge_captured(ran: list[Call], bad: list[Any]) -> None:
    """For the marks of bad gradients that a CUDA graph has left, whose losses were finite."""
    this = OnDevice(Graph(()))
    this.calls = ran
    this.look_inside([], bad)


def _on_host(tensor: Any) -> Any:
    return tensor.cpu() if isinstance(tensor, torch.Tensor) else None
