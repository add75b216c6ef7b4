"""The rule, applied late to marks: which op gave birth, and what became of the value?

The tensors may be gone by then. But each mark knows which memory it was taken from, so a birth can
be followed from op to op.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fptrap.adapters.torch import births, facts, ops
from fptrap.adapters.torch._lines import Trace
from fptrap.adapters.torch.marks import Mark, bits_of
from fptrap.adapters.torch.ops import Op
from fptrap.model import kinds
from fptrap.runtime import sensing
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.sensors.stacks import Place, Stack
from fptrap.values import search
from fptrap.values.arrays import NAN

#: How many origins one tensor carries.
MOST_CARRIED = 4


@dataclass(eq=False, slots=True)
class Memory:
    """A storage's origins. The storage holds this, so that the two go together."""

    lineage: object
    storage: weakref.ref[Any]
    origins: tuple[Origin, ...] = ()


@dataclass(eq=False)
class Origin:
    """A birth; or an entry, which is a bad input that no op was seen to make."""

    event: Event
    stack: Stack
    #: The mark in which it was first seen.
    mark: Mark | None
    thread: int = 0
    #: Where the value lies that no op has taken further.
    holders: set[Memory] = field(default_factory=set)
    #: The op that made it vanish without the program looking, or else the last that replaced it.
    absorbed: str | None = None
    repaired: Place | None = None
    is_reported: bool = False
    #: What the core knows it as.
    known: list[sensing.Origin] = field(default_factory=list)
    reads: int = 0

    @property
    def is_entry(self) -> bool:
        return self.event.kind == kinds.NONFINITE

    @property
    def storage(self) -> Any:
        """That in which it was first seen, if that is still alive."""
        return self.mark and self.mark.memory and self.mark.memory[0].storage()

    def again(self) -> Origin:
        """A further occurrence at the same site, if it is a birth that is not just passed on."""
        if self.is_entry or self.is_reported:
            return self
        return Origin(Event(self.event.kind, facts=dict(self.event.facts or {})), self.stack, None)

    def in_call(self, place: Place) -> bool:
        """Whether the user's code is still in the call of the birth, or in a selector around it."""
        own = stacks.user_place(self.stack)
        selector = sensing.enclosing_selector(*own) if place[0] is own[0] else None
        if selector is None:
            return place == own
        return selector in (place[1], sensing.enclosing_selector(*place))


class Lineage:
    def __init__(self, attribute: str) -> None:
        self._attribute, self._identity = attribute, object()
        #: The births whose outcome is not known yet, oldest first.
        self.open: dict[Origin, None] = {}

    def attach(self, marks: Iterable[Any]) -> None:
        """To be called while the tensors are alive. A mark learns whether it covers its memory."""
        for mark in marks:
            if type(mark) is Mark and (tensor := mark.tensor) is not None:
                storage = tensor.untyped_storage()
                memory = getattr(storage, self._attribute, None)
                if memory is None or memory.lineage is not self._identity:
                    memory = Memory(self._identity, weakref.ref(storage))
                    setattr(storage, self._attribute, memory)
                mark.memory = memory, tensor.nbytes >= storage.nbytes()

    def origins_in(self, storage: object) -> tuple[Origin, ...]:
        memory = getattr(storage, self._attribute, None)
        return memory.origins if memory and memory.lineage is self._identity else ()

    def abandon(self, storages: Iterable[object]) -> None:
        """They are used anew, which is no repair of what they held."""
        for storage in storages:
            if self.origins_in(storage):
                memory = getattr(storage, self._attribute)
                for origin in memory.origins:
                    if memory in origin.holders:
                        origin.holders.add(Memory(self._identity, memory.storage))

    def take_in(self, mark: Mark, stack: Stack) -> tuple[Origin, ...]:
        """The origins of what an op or an end of the step is given."""
        memory, is_whole = mark.memory
        if mark.bits and not memory.origins:
            mark.value()
            entry = Origin(Event(kinds.NONFINITE, facts={}), stack, mark, known=mark.known)
            memory.origins = (entry,)
        elif not mark.bits and is_whole:
            for origin in memory.origins:
                origin.holders.discard(memory)
            memory.origins = ()
        return memory.origins if mark.bits else ()

    def give_out(self, mark: Mark, origins: Iterable[Origin]) -> None:
        memory, is_whole = mark.memory
        for origin in memory.origins if is_whole else ():
            origin.holders.discard(memory)
        carried = dict.fromkeys((*(() if is_whole else memory.origins), *origins))
        ranked = sorted(carried, key=lambda origin: (origin.is_reported, origin.is_entry))
        memory.origins = tuple(ranked[:MOST_CARRIED])
        for origin in memory.origins:
            if not (origin.is_reported or origin.is_entry):
                origin.holders.add(memory)
                self.open[origin] = None

    def follow(
        self, op: Op, inputs: list[Any], outputs: list[Any], trace: Trace, thread: int
    ) -> list[Origin]:
        """Go through one op, whose marks have been read. Returns its births."""
        marks = [each for each in inputs if type(each) is Mark]
        carried: list[Origin] = []
        for mark in marks:
            for origin in self.take_in(mark, trace.stack):
                origin.holders.discard(mark.memory[0])
                carried.append(origin)
        if carried and not bits_of(outputs):
            _vanished(carried, op, bits_of(marks), stacks.user_place(trace.stack))
        born: list[Origin] = []
        for mark in outputs:
            if type(mark) is Mark:
                new = _origins_in(op, inputs, mark, carried, trace, thread) if mark.bits else []
                self.give_out(mark, carried + new if mark.bits else ())
                born += [origin for origin in new if not origin.is_entry]
        return born


def _vanished(origins: list[Origin], op: Op, bits: int, place: Place) -> None:
    for origin in origins:
        made_by = (origin.event.facts or {}).get("operation", "")
        if ops.absorbs(op.base, bits & NAN != 0, made_by) and not origin.in_call(place):
            origin.absorbed = origin.absorbed or op.name
        else:
            origin.repaired = place
            for known in origin.known if origin.is_entry else ():
                sensing.repaired(known, place)


def _origins_in(
    op: Op, inputs: list[Any], output: Mark, carried: list[Origin], trace: Trace, thread: int
) -> list[Origin]:
    marks = [each for each in inputs if type(each) is Mark]
    if bits_of(marks) & NAN and not ops.is_elementwise(op.base):
        return []
    values = [each.value() if type(each) is Mark else each for each in inputs]
    view = search.view(output.value())
    assert view is not None
    is_exact = output.is_exact and all(mark.is_exact or not mark.bits for mark in marks)
    found = []
    for event in births.in_op(op, values, view, by_element=is_exact):
        assert event.facts is not None
        shapes = [(mark.dtype, mark.shape) for mark in marks[:4]]
        facts.merge(event.facts, facts.of_op(op.name, output.dtype, shapes))
        facts.add_details(event.facts, module=facts.module_path(trace))
        if not output.is_exact:
            event.facts["dtype"] = output.dtype
        earlier = [each for each in carried if not each.is_entry]
        if event.kind == kinds.INVALID and earlier:
            event.facts["origin"] = stacks.locate(*stacks.user_place(earlier[0].stack))
        found.append(Origin(Event(event.kind, facts=event.facts), trace.stack, output, thread))
    if not (found or carried) and any(map(_is_bad_number, inputs)):
        found.append(Origin(Event(kinds.NONFINITE, facts={}), trace.stack, output, thread))
    return found


def _is_bad_number(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
