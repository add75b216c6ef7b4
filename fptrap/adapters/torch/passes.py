"""One call of autograd's engine, and what all ways of watching it have in common."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from fptrap.adapters.torch import (
    _lines,
    calls,
    escapes,
    facts,
    forward,
    nodes,
    optimizers,
    private,
    ranks,
)
from fptrap.adapters.torch._hot import NodeHook, walk
from fptrap.adapters.torch.patches import shielded
from fptrap.adapters.torch.replay import Call
from fptrap.adapters.torch.scaling import scaling
from fptrap.runtime import sensing
from fptrap.sensors import stacks

MASKED = "it did not reach a gradient"
#: Its backward runs a forward pass of its own.
CHECKPOINT = "CheckpointFunctionBackward"


class Graph:
    """What one call of the engine, which takes these arguments, is going to run."""

    def __init__(
        self,
        roots: Sequence[Any],
        given: Sequence[Any] = (),
        keep_graph: bool = False,
        create_graph: bool = False,
        inputs: Sequence[Any] = (),
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        *more: object,
        **others: object,
    ) -> None:
        self.roots, self.given, self.inputs = roots, given, inputs
        self.is_kept, self.is_differentiable = keep_graph, create_graph
        self.accumulates = accumulate_grad
        self.nodes: list[Any] = []
        self.hooked: list[Any] = []
        self.leaves: list[Any] = []

    def explore(self) -> None:
        starts = [node for node in map(_node_of, self.roots) if node is not None]
        self.tensors = [root for root in self.roots if type(root) is not GradientEdge]
        self.losses = [root for root in self.tensors if root.numel() == 1]
        if not private.runs_compiled_autograd():
            self.nodes, self.hooked, self.leaves = walk(starts, nodes.MOVERS)

    def gradients(self, result: Sequence[Any]) -> dict[Any, Any]:
        """What the pass has produced, by the node at which it was taken."""
        with private.no_torch_function():
            if not self.inputs:
                return {node: node.variable.grad for node in self.leaves}
            leaves = {id(each.variable): each for each in self.leaves}
            ends = [_node_of(each) or leaves.get(id(each)) for each in self.inputs]
            if self.accumulates:
                result = [getattr(each, "grad", None) for each in self.inputs]
            return dict(zip(ends, result, strict=True))


def _node_of(end: torch.Tensor | GradientEdge) -> Any:
    return end.node if isinstance(end, GradientEdge) else end.grad_fn


class Pass:
    """What passes on the host and on a device have in common."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.hook = graph, NodeHook()
        self.handles: list[Any] = []
        #: Other hooks do nothing afterwards, and go with their nodes.
        self.must_unhook = graph.is_kept
        self.bad_loss = False
        self._older_nodes: set[Any] = set()
        self._stack: stacks.Stack = []
        self.collectives = ranks.collectives()
        #: The calls that made some of the nodes.
        self.calls: list[Call] = []
        #: For a pass within another, as in a checkpoint.
        self.was_noting = forward.is_noting()

    @property
    def stack(self) -> stacks.Stack:
        self._stack = self._stack or stacks.capture()
        return self._stack

    def begin(self) -> None:
        raise NotImplementedError

    def finish(self, result: Sequence[Any]) -> None:
        raise NotImplementedError

    def find_calls(self) -> None:
        """Have the gradients kept that arrive at their outputs."""
        ends = {number: call for call in calls.learning() for number in call.outputs}
        for node in self.graph.nodes:
            if not ends:
                break
            if (call := ends.pop(number := private.node_number(node), None)) is not None:
                keep = functools.partial(_keep_gradients, call, call.outputs[number])
                self.handles.append(node.register_prehook(keep))
                self.calls += [] if call in self.calls else [call]

    def hook_nodes(self, chosen: list[Any]) -> None:
        self.handles += [node.register_hook(self.hook) for node in chosen]
        for node in chosen:
            if type(node).__name__ == CHECKPOINT:
                self.must_unhook = True
                self.handles.append(node.register_prehook(lambda _: forward.note_nodes(True)))
                self.handles.append(node.register_hook(lambda *_: forward.note_nodes(False)))

    @shielded
    def pass_on_trace(self, outputs: Sequence[Any]) -> None:
        """The nodes that a node's formula made have the same forward line."""
        trace = facts.trace_of(private.current_node())
        with private.no_torch_function():
            new = [output.grad_fn for output in outputs if output is not None]
        self._older_nodes = self._older_nodes or {None, *self.graph.nodes}
        while new and trace is not None:
            node = new.pop()
            if node not in self._older_nodes and private.STACK_KEY not in node.metadata:
                node.metadata[private.STACK_KEY] = trace
                new += [following for following, _ in node.next_functions]

    @shielded
    def clean_up(self) -> None:
        self.hook.callback = None
        for handle in self.handles if self.must_unhook or self.calls else ():
            handle.remove()
        if not self.graph.is_kept and private.current_node() is None:
            _lines.end_graph()
        forward.note_nodes(self.was_noting or private.current_node() is None)

    def release_calls(self) -> None:
        for call in self.calls:
            call.gradients = {}
            if not self.graph.is_kept:
                calls.forget(call)
                call.release()

    def report(self, births: list[nodes.Birth]) -> None:
        for birth in births:
            scaling.bad_gradient(birth.event, self.stack, birth.scale_free)

    def report_received(self, value: object) -> bool:
        """For bad gradients that no node of this rank has made."""
        if self.collectives is None or escapes.training.has_bad_gradients:
            return False
        if scaling.tolerates():
            scaling.overflowed = True
        elif event := ranks.received(self.collectives, value):
            scaling.bad_gradient(event, self.stack, scale_free=False)
        else:
            return False
        return True


def _keep_gradients(call: Call, positions: dict[int, int], incoming: Sequence[Any]) -> None:
    for number, position in positions.items():
        if incoming[number] is not None:
            call.gradients[position] = private.detached(incoming[number])


def wind_up(this: Pass, result: Any) -> None:
    this.finish(result)
    escapes.training.moment = sensing.moment()
    optimizers.after_backward()
    sensing.raise_pending()
