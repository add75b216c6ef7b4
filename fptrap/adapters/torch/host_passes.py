"""Backward passes on the CPU, whose nodes are judged as they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fptrap.adapters.torch import (
    _engine,
    _lines,
    calls,
    escapes,
    facts,
    forward,
    history,
    nodes,
    private,
)
from fptrap.adapters.torch._hot import holds
from fptrap.adapters.torch._routine import routine
from fptrap.adapters.torch.device import device
from fptrap.adapters.torch.passes import MASKED, Graph, Pass, wind_up
from fptrap.adapters.torch.patches import shielded
from fptrap.adapters.torch.scaling import scaling
from fptrap.model import kinds
from fptrap.model.fault import Because
from fptrap.runtime import scope, sensing
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Paused
from fptrap.values.arrays import INF


class OnHost(Pass):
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
        # A `backward` in Python has had its verdict from the core, perhaps unseen by the hooks.
        has_birth = sensing.births() != self.judged_before
        is_spoilt = has_birth and holds(list(self.graph.gradients(result).values()))
        if self.bad_loss or self.search.spoiled or is_spoilt:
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


class Routinely:
    """A pass whose nodes get their hooks only once one of them has made something bad."""

    woken: OnHost | None = None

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
            wind_up(self.woken, result)
        elif routine.has_new_origin():
            sensing.raise_pending()
        return result

    def _graph(self) -> Graph:
        graph = Graph(*self._arguments[0], **self._arguments[1])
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
            this = self.woken = OnHost(self._graph())
            this.prepare_search()
            this.hook_nodes(this.graph.hooked)
            this.hook.wait_for_end()
            if outputs:  # What arrived at the node is gone. Without an event it was finite.
                this.hook(outputs, ())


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
