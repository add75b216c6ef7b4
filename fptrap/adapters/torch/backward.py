"""Backward passes: the loss is checked before, the nodes meanwhile, and the gradients after."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from fptrap.adapters.torch import (
    _engine,
    _lines,
    calls,
    escapes,
    facts,
    forward,
    history,
    isolation,
    nodes,
    ops,
    optimizers,
    private,
    ranks,
)
from fptrap.adapters.torch._hot import NodeHook, finite_loss, holds, outside, walk
from fptrap.adapters.torch._routine import routine
from fptrap.adapters.torch.device import Unmarked, device, watching
from fptrap.adapters.torch.marks import bits_of
from fptrap.adapters.torch.patches import patch_around, shielded
from fptrap.adapters.torch.replay import Call, ReachedBackward
from fptrap.adapters.torch.scaling import scaling
from fptrap.model import kinds
from fptrap.model.fault import Because
from fptrap.runtime import scope, sensing
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Paused
from fptrap.values.arrays import INF, NAN

MASKED = "it did not reach a gradient"
#: Its backward runs a forward pass of its own.
_CHECKPOINT = "CheckpointFunctionBackward"


class _Graph:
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


class _Pass:
    """What passes on the host and on a device have in common."""

    def __init__(self, graph: _Graph) -> None:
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
            if type(node).__name__ == _CHECKPOINT:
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


class _OnHost(_Pass):
    """Each node is judged as soon as it has run."""

    @shielded
    def begin(self) -> None:
        graph = self.graph
        if holds(graph.losses):
            self.bad_loss = True
            if not scaling.overflowed:
                escapes.reached(graph.losses, "the loss", {}, (x.variable for x in graph.leaves))
        self.prepare_search()
        is_settled = routine.is_settled()
        self.hook.scans = not (is_settled and graph.accumulates and history.has_optimizer())
        self.find_calls()
        self.hook_nodes(graph.hooked)
        is_special = self.must_unhook or self.calls or self.collectives is not None
        is_special = is_special or not is_settled or self.bad_loss or private.current_node()
        can_listen = _engine.works() and private.tensor_at and not device.types
        routine.allow_short_passes(bool(can_listen and not is_special))

    def prepare_search(self) -> None:
        self.search = nodes.Search(self.graph.nodes, self.graph.hooked)
        self.judged_before = sensing.births()
        self.hook.callback, self.hook.always = self._after_node, self.graph.is_differentiable

    def _after_node(self, outputs: Sequence[Any], incoming: Sequence[Any], bits: int) -> None:
        if self.graph.is_differentiable:
            self.pass_on_trace(outputs)
        if bits or sensing.has_events():
            self._judge_node(outputs if bits else (), incoming)

    @shielded
    def _judge_node(self, outputs: Sequence[Any], incoming: Sequence[Any]) -> None:
        node, events = private.current_node(), sensing.take_events()
        if self.bad_loss:  # What goes bad after a bad loss only follows from that.
            return
        with Paused():
            # A backward written in Python has been through the core, or is on its way.
            for candidate in sensing.candidates() if outputs else ():
                if candidate.facts.get("details", {}).get("node") == node.name():
                    candidate.settled = True
                    candidate.event.facts = candidate.facts
                    events.append(candidate.event)
            is_known = sensing.births() != self.judged_before
            self.search.is_explained = is_known or bool(holds(incoming) and holds(self.graph.given))
            self.search.judge(node, outputs, incoming, events)
        _dismiss(events, node)

    @shielded
    def finish(self, result: Sequence[Any]) -> None:
        if self.search.births or self.hook.last_events or self.collectives is not None:
            self._judge_gradients(self.graph.gradients(result))
        if self.bad_loss or self.search.spoiled:
            escapes.training.has_bad_gradients = True
            routine.end()
        if self.calls:
            self.release_calls()

    def _judge_gradients(self, gradients: dict[Any, Any]) -> None:
        events = self.hook.last_events or []
        with Paused():
            bad = [node for node, gradient in gradients.items() if holds(gradient)]
            # A hook may have used the gradient and dropped it.
            dropped = [node for node, gradient in gradients.items() if gradient is None]
            guilty = self.search.reaching(bad + dropped if self.graph.accumulates else bad)
            located = [each for birth in guilty for each in self._inside_compiled(birth)]
        self.report(located)
        for birth in self.search.births:
            if birth not in guilty:
                sensing.contain(birth.event, MASKED)
        if bad and not (self.bad_loss or guilty):
            values = [gradients[node] for node in bad]
            overflow = next((each for each in events if each.kind == kinds.OVERFLOW), None)
            if overflow and holds(values) & INF:
                events.remove(overflow)
                overflow.value = values
                overflow.facts = {"details": {"node": "AccumulateGrad"}, "library": None}
                scaling.bad_gradient(overflow, self.stack, scale_free=False)
            elif self.report_received(values):
                escapes.training.has_bad_gradients = True
        _dismiss(events, None)

    def _inside_compiled(self, birth: nodes.Birth) -> list[nodes.Birth]:
        number = private.node_number(birth.node)
        for call in self.calls:
            if number in call.nodes and birth.node.name().startswith("Compiled"):
                found = calls.explain_gradients(call)
                if isinstance(found, list):
                    return found
                if found and birth.event.facts is not None:
                    birth.event.facts["because"] = [Because(found)]
        return [birth]


class _OnDevice(_Pass):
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
                search.is_explained |= type(node).__name__ == _CHECKPOINT and bool(bits_of(made))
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
            self._report_found([*reasons], [], bad)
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
    this = _OnDevice(_Graph(()))
    this.calls = ran
    this.look_inside([], bad)


def _on_host(tensor: Any) -> Any:
    return tensor.cpu() if isinstance(tensor, torch.Tensor) else None


def _node_of(end: torch.Tensor | GradientEdge) -> Any:
    return end.node if isinstance(end, GradientEdge) else end.grad_fn


def _dismiss(events: list[Event], node: Any) -> None:
    for event in events:
        watch = scope.watch_for(event.kind)[0]
        if not (watch and watch.is_strict(event.kind)):
            sensing.contain(event, MASKED)
            continue
        event.facts = event.facts or {}
        if node is not None:
            facts.add_node(event.facts, node.name(), facts.trace_of(node))
        sensing.report(event, stacks.capture())


def _plan(graph: _Graph) -> _Pass | None:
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
        return _OnDevice(graph) if on_device else _OnHost(graph)
    except Exception as error:
        with Paused():
            sensing.failed(error)
        return None


class _Routinely:
    """A pass whose nodes get their hooks only once one of them has made something bad."""

    woken: _OnHost | None = None

    def run(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._arguments = args, kwargs
        routine.count_pass()
        if not (by_numbers := _lines.switch_off()):
            forward.leave_out(True)
        try:
            result = _engine.listening(self._after_event, original, args, kwargs)
        finally:
            if self.woken:
                self.woken.hook.callback = None
            _lines.end_graph()
            if not (by_numbers and _lines.switch(True, True)):
                forward.leave_out(False)
        has_origin = routine.has_new_origin()
        if has_origin or not (kwargs["accumulate_grad"] and history.has_optimizer()):
            self._check_ends(result, is_explained=has_origin)
        if self.woken:
            _finish(self.woken, result)
        elif routine.has_new_origin():
            sensing.raise_pending()
        return result

    def _graph(self) -> _Graph:
        graph = _Graph(*self._arguments[0], **self._arguments[1])
        graph.explore()
        return graph

    @shielded
    def _check_ends(self, result: Sequence[Any], is_explained: bool) -> None:
        """Unless a `backward` in Python has made it, what goes bad without a hook's notice has come
        from a NaN that the forward pass saved."""
        if not result and escapes.training.has_bad_gradients:
            return  # They have had their verdict, and may not have been cleared since.
        gradients = list(result or self._graph().gradients(result).values())
        if not (self.woken and self.woken.search.births) and holds(gradients):
            routine.end()
            escapes.training.has_bad_gradients |= is_explained
            if not is_explained:
                escapes.reached(gradients, "a gradient", {})

    @shielded
    def _after_event(self, addresses: range | None) -> None:
        node, outputs = private.current_node(), list(map(private.tensor_at, addresses or ()))
        if outputs and not holds(outputs):
            _dismiss(sensing.take_events(), node)
        elif node is not None or addresses is None:
            _engine.stop_listening()
            this = self.woken = _OnHost(self._graph())
            this.prepare_search()
            this.hook_nodes(this.graph.hooked)
            this.hook.wait_for_end()
            if outputs:  # What arrived at the node is gone. Without an event it was finite.
                this.hook(outputs, ())


def _finish(this: _Pass, result: Any) -> None:
    this.finish(result)
    escapes.training.moment = sensing.moment()
    optimizers.after_backward()
    sensing.raise_pending()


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
            return _Routinely().run(original, args, kwargs)
    graph = _Graph(*args, **kwargs)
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
        with Unmarked() if type(this) is _OnDevice else nullcontext():
            result = original(*args, **kwargs)
    finally:
        this.clean_up()
    _finish(this, result)
    return result


patches = [patch_around(*private.ENGINE, _run_backward)]
