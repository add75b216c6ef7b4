"""Which node of a backward pass made the NaN or Inf that has reached a gradient?

A formula may make a NaN and mask it, and a NaN that the forward pass saved raises no exception
when it is used. So nodes are judged by their outputs, and events only add the kind and operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fptrap.adapters.torch import facts, hints, private
from fptrap.adapters.torch._hot import holds, view
from fptrap.model import kinds
from fptrap.runtime.sensing import Cause, Event
from fptrap.sensors.stacks import Stack
from fptrap.values.arrays import NAN


def _types(ops: str) -> frozenset[type]:
    return private.node_types([f"{op}Backward{each}" for op in ops.split() for each in range(4)])


#: These only move, repeat or drop elements, and so need no hook.
MOVERS = _types("""
    T Transpose Permute View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone Select Slice
    Split SplitWithSizes Unbind Cat Stack Neg Relu Threshold Sum
""")
#: A mask that comes later than this after an op is no evidence of anything.
_MOST_OPS_TO_MASK = 6
#: An Inf from these is taken for a pole where no event tells.
_HAVE_POLES = ("Sqrt", "Rsqrt", "Pow", "Log", "Div", "Reciprocal", "Acos", "Asin", "Atanh", "Xlogy")


@dataclass(eq=False)
class Birth:
    node: Any
    event: Event
    #: Whether no loss scale would have avoided it.
    scale_free: bool
    #: Whether it was in what arrived at the node, as after the engine's sum.
    has_arrived: bool = False


def values_of(marks: Sequence[Any]) -> list[Any]:
    return [mark and mark.value() for mark in marks]


class Search:
    """One backward pass. It is told of the `hooked` nodes that have bad outputs, in their order."""

    def __init__(self, graph: list[Any], hooked: list[Any], outer: Stack | None = None) -> None:
        self._graph, self._hooked, self._outer = graph, hooked, outer or []
        self.births: list[Birth] = []
        #: The nodes that have passed a bad value on, and along which edges.
        self.spoiled: dict[Any, list[Any]] = {}
        self.overflowed = False
        #: Whether a bad value was there from the start, or has had its report meanwhile.
        self.is_explained = False

    def judge(
        self, node: Any, outputs: Sequence[Any], incoming: Sequence[Any], events: list[Event]
    ) -> None:
        """The tensors are on the host. The event of a birth is taken out of the list."""
        bad = [position for position, output in enumerate(outputs) if holds(output)]
        if bad:
            self.spoiled[node] = [node.next_functions[position][0] for position in bad]
            if not (holds(incoming) if self.births else self.is_explained):
                self._add_birth(node, [outputs[each] for each in bad], incoming, events)
        self.overflowed |= any(event.kind == kinds.OVERFLOW for event in events)

    def _add_birth(
        self, node: Any, outputs: list[Any], incoming: Sequence[Any], events: list[Event]
    ) -> None:
        made, arrived = holds(outputs), bool(holds(incoming))
        sure = sorted(events, key=lambda event: event.cause in (Cause.COMPARISON, Cause.CONVERSION))
        event = next((each for each in sure if made & facts.bit_of(each)), None)
        if event is None:
            name = node.name()
            is_wide = all(_view(each).dtype != "float16" for each in outputs)
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            has_pole = name.startswith(_HAVE_POLES) and "Softmax" not in name
            is_pole = (has_pole or (is_custom and is_wide)) and not arrived
            infinite = kinds.DIVBYZERO if is_pole else kinds.OVERFLOW
            event = Event(kinds.INVALID if made & NAN else infinite)
            scale_free = is_pole and is_wide
        else:
            events.remove(event)
            overflowed = self.overflowed or any(each.kind == kinds.OVERFLOW for each in events)
            is_exact = event.cause in (Cause.ARITHMETIC, Cause.VALUE) and not (
                overflowed or arrived
            )
            scale_free = event.kind == kinds.DIVBYZERO or (event.kind == kinds.INVALID and is_exact)
        event.value = next(output for output in outputs if holds(output) & facts.bit_of(event))
        event.facts = self._describe(node, event, incoming, arrived)
        self.births.append(Birth(node, event, scale_free, arrived))

    def _describe(
        self, node: Any, event: Event, incoming: Sequence[Any], summed: bool
    ) -> facts.Facts:
        output = _view(event.value)
        found: facts.Facts = {"dtype": output.dtype} | (event.facts or {})
        found.pop("origin", None)
        facts.add_node(found, node.name(), facts.trace_of(node), self._outer)
        gradients = [each for each in map(_view, incoming) if each]
        if summed:
            facts.add_details(found, made_by="the sum of the gradients that arrive at this node")
        elif event.kind != kinds.OVERFLOW:
            index = output.first_birth((), NAN)
            zero = index is not None and (
                not gradients
                or any(not output.accepts(each) or each.item(index) == 0 for each in gradients)
            )
            found["hint"] = hints.for_node(node.name(), self._users(node), zero) or found.get(
                "hint"
            )
        return found

    def _users(self, node: Any) -> list[str]:
        near = {node}
        for _ in range(_MOST_OPS_TO_MASK):
            near |= {x for x in self._graph if any(edge[0] in near for edge in x.next_functions)}
        return [each.name() for each in near - {node}]

    def reaching(self, ends: list[Any]) -> list[Birth]:
        """The births from which a bad value has flowed to one of these nodes."""
        hooked = set(self._hooked) if self.births else set()
        return [birth for birth in self.births if self._reaches(birth.node, ends, hooked)]

    def _reaches(self, start: Any, ends: list[Any], hooked: set[Any]) -> bool:
        seen, waiting = set(), list(self.spoiled[start])
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                moved = [] if node in hooked else [edge[0] for edge in node.next_functions]
                waiting += self.spoiled.get(node, moved)
        return not seen.isdisjoint(ends)


def _view(gradient: Any) -> Any:
    return None if gradient is None else view(gradient)
