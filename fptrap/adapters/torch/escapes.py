"""A NaN or Inf in a loss, a gradient or a weight is a fault. Whose is it?"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fptrap.adapters.torch import batches, facts, lineage, private, weights
from fptrap.adapters.torch._hot import holds
from fptrap.model import kinds
from fptrap.runtime import sensing
from fptrap.runtime.origins import note_recent
from fptrap.runtime.sensing import Candidate, Event, Origin
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Paused

ENDS = ("the loss", "a gradient", "a weight", "a weight or its state")
_REPAIRED = "repaired: replaced or masked"


class _Training:
    #: Whether a backward pass since the last step has left bad gradients, and has had its verdict.
    has_bad_gradients = False
    #: The origins that were last blamed; and those that have spoilt the weights, once any has.
    blamed: Sequence[Origin] = ()
    culprits: Sequence[Origin] | None = None
    #: The end of the last backward pass.
    moment: object = None
    #: If hooks have taken that pass's gradients away, as FSDP's do: what blames it for bad marks.
    unseen_pass: Callable[[list[Any]], None] | None = None


training = _Training()


def forget() -> None:
    vars(training).clear()


def _is_in_library(stack: stacks.Stack) -> bool:
    """Whether a library runs the loop, so that nobody has followed the value through it."""
    inner = stack[: stack.index(stacks.user_place(stack))]
    return any(not (stacks.locate(*each).module or "").startswith("torch.") for each in inner)


def reached(value: Any, fate: str, found: facts.Facts, leaves: Iterable[Any] = ()) -> None:
    """On the host. `leaves` are the tensors that it was computed from."""
    with Paused():
        if candidates := sensing.candidates():
            for candidate in candidates:
                _escape(candidate, value, fate, found)
            return
        stack, bits = stacks.capture(), holds(value)
        known = [each for each in sensing.origins_of(value) if not each.is_repaired]
        if training.culprits is not None:
            known = [each for each in known if not each.is_entry]
        known = known or batches.suspects()
        if not known and training.culprits is not None:
            return
        is_in_library = _is_in_library(stack)
        if not known and is_in_library:
            known = [each for each in sensing.recent(training.moment) if not each.is_repaired]
            known = [each for each in known if not each.is_entry or each.bits & bits]
        if not known and (named := weights.first_bad(weights.beside(leaves))):
            if are_weights_spoilt():
                return
            known = weights.origins_of(*named, stack)
        for origin in sorted(known, key=lambda origin: origin.fault.time):
            _blame(origin, fate, found)
        if not known and (is_in_library or found or not sensing.reached(value, fate)):
            event = Event(kinds.NONFINITE, value, found | {"library": None})
            _blame(sensing.found(event, stack), fate, {})


def spoil(tensors: list[Any]) -> None:
    """A step has used bad gradients. What follows from these weights needs no further report."""
    if training.culprits is None:
        births = [each for each in sensing.recent(None) if not each.is_entry and each.harm]
        training.culprits = training.blamed or births[-1:]
    for origin in training.culprits:
        sensing.carry(origin, tensors)


def blame_unseen_pass(marks: list[Any]) -> None:
    if training.unseen_pass:
        training.unseen_pass([each for each in marks if each and each.bits])


def are_weights_spoilt() -> bool:
    """For when one has turned out bad. A compiled step, for one, has used its gradients unseen."""
    if training.has_bad_gradients and training.culprits is None:
        spoil([])
    return training.culprits is not None


def _escape(candidate: Candidate, value: object, fate: str, found: facts.Facts) -> None:
    if "parameter" in found.get("details", ()):
        facts.merge(candidate.facts, found)
    if candidate.carrier is None:
        candidate.event.value = value
        candidate.take_value()
    sensing.escape(candidate, f"reached {fate}")


def _blame(origin: Origin | None, fate: str, found: facts.Facts) -> None:
    if origin is not None:
        if origin.is_entry:
            origin.fault.details = found.get("details", {}) | origin.fault.details
        sensing.blamed(origin, fate)
        training.blamed = [origin]


# What the lineage has found


def _event(origin: lineage.Origin) -> Event:
    if origin.mark and origin.mark.is_exact:
        origin.event.value = origin.mark.value()
    origin.is_reported = True
    return origin.event


def _hand_over(origin: lineage.Origin) -> list[Origin]:
    """The core's origins for one of the lineage's."""
    if origin.known or origin.is_reported:
        return origin.known
    if origin.is_entry and (named := weights.with_storage(origin.storage)):
        if not are_weights_spoilt():
            origin.known = weights.origins_of(*named, origin.stack)
    elif origin.is_entry and batches.suspects():
        origin.known = batches.suspects()
    elif found := sensing.found(_event(origin), origin.stack):
        origin.known = [found]
    origin.is_reported = True
    return origin.known


def report(origin: lineage.Origin) -> None:
    """For a birth whose value is still there, or has vanished without a repair."""
    for each in [] if origin.is_reported else _hand_over(origin):
        how = origin.absorbed and f"vanished in {origin.absorbed}"
        sensing.conclude(each, *(("absorbed", how) if how else ()))


def contain(origin: lineage.Origin, reason: str | None = None) -> None:
    at = origin.repaired and stacks.locate(*origin.repaired)
    reason = reason or (f"{_REPAIRED} at line {at.line}" if at else _REPAIRED)
    if reason.startswith(_REPAIRED):
        origin.event.facts = (origin.event.facts or {}) | {"outcome": "repaired"}
    sensing.contain(origin.event, reason, origin.stack)


def arrived(origins: Iterable[lineage.Origin], fate: str, found: facts.Facts) -> None:
    """The value of these has become a loss, a gradient or a weight."""
    births = [each for each in origins if not each.is_entry]
    for origin in births or origins:
        if not origin.is_reported and origin.event.facts is not None:
            facts.merge(origin.event.facts, found)
        for each in _hand_over(origin):
            _blame(each, fate, found)


def downloaded(origins: Iterable[lineage.Origin], value: object, stack: stacks.Stack) -> None:
    """From here on the core follows it. `stack` is that of the download."""
    is_printed = any(code in private.PRINTING for code, _ in stack)
    for origin in origins:
        if origin.is_entry and not origin.known and not weights.with_storage(origin.storage):
            continue
        origin.holders.clear()
        for each in _hand_over(origin) or training.culprits or ():
            sensing.carry(each, value, instead=True)
            # The call that is under way may raise because of it.
            note_recent(each, stacks.capture())
            if is_printed:
                sensing.conclude(each, "escaped", "printed", stacks.user_place(stack))


def replayed(births: list[lineage.Origin], outputs: list[Any]) -> None:
    """A replay has shown these births in a compiled call on the host, whose traps say less."""
    for candidate in sensing.candidates(unseen_too=True) if births else ():
        candidate.settled = True
    downloaded(births, outputs, [])
