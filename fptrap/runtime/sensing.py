"""All that an adapter asks of the core, and tells it."""

from __future__ import annotations

from types import FrameType

from fptrap._fenv import Cause, Event
from fptrap.cpython.bytecode import code_map
from fptrap.cpython.expressions import named_values
from fptrap.model import kinds
from fptrap.model.fault import Fault
from fptrap.rule.provenance import Origin
from fptrap.runtime import origins, outcomes, scope, untracked
from fptrap.runtime.adapter import Adapter, by_trait, definition
from fptrap.runtime.births import enclosing_selector
from fptrap.runtime.candidate import Candidate
from fptrap.runtime.dispatch import failed
from fptrap.runtime.findings import Delivery
from fptrap.runtime.inside import is_user
from fptrap.runtime.operation import Operation
from fptrap.runtime.origins import provenance
from fptrap.runtime.scope import watching
from fptrap.runtime.usercode import in_users_library
from fptrap.sensors import owners, steps
from fptrap.sensors.atomic import Paused as paused
from fptrap.sensors.checks import set_threaded_type
from fptrap.sensors.router import has_events, post, take_events
from fptrap.sensors.stacks import Place, Stack
from fptrap.sensors.steps import Until
from fptrap.values.arrays import INF, NAN
from fptrap.values.search import Search

__all__ = [
    "Adapter",
    "Candidate",
    "Cause",
    "Event",
    "Operation",
    "Origin",
    "by_trait",
    "definition",
    "enclosing_selector",
    "failed",
    "has_events",
    "in_users_library",
    "is_user",
    "paused",
    "post",
    "set_threaded_type",
    "take_events",
    "watching",
]


def births() -> int:
    """How many births the present watch has reported or excused since its faults were taken."""
    watch, _ = scope.watch_for()
    return watch.births if watch else 0


def candidates(unseen_too: bool = False) -> list[Candidate]:
    """This thread's confirmed births that are still inside library frames, oldest first."""
    waiting = steps.steps_from(owners.program_frame())
    inside = [
        each for step in reversed(waiting) if step.until != Until.DONE for each in step.candidates
    ]
    unsettled = [each for each in inside if not each.settled]
    return [each for each in unsettled if unseen_too or not (each.is_lost or each.is_unseen)]


def _deliver(delivery: Delivery | None, frame: FrameType | None) -> None:
    """In raise mode the user's frame gets the exception, or raise_pending()."""
    if delivery and frame and is_user(frame):
        step = steps.wait(frame, Until.NEXT)
        step.delivery = step.delivery or delivery


def _frame() -> FrameType | None:
    innermost = owners.program_frame()
    return owners.user_frame(innermost) or innermost


def _candidate(event: Event, stack: Stack) -> Candidate:
    candidate = Candidate(event, stack, dict(event.facts or {}))
    with paused():
        candidate.take_value()
    return candidate


def escape(candidate: Candidate, fate: str | None = None) -> Fault | None:
    """Make a fault of a candidate at once. With a fate, such as "reached the loss", it escaped."""
    with paused():
        origin, delivery = origins.begin(candidate, _frame(), fate, at_once=True)
        _deliver(delivery, _frame())
    return None if origin is None or origin.is_excused else origin.fault


def dismiss(candidate: Candidate, reason: str) -> None:
    with paused():
        origins.contain(candidate, reason)


def report(event: Event, stack: Stack, fate: str | None = None) -> Fault | None:
    """The same for a birth that was found late, at a stack from stacks.capture()."""
    return escape(_candidate(event, stack), fate)


def found(event: Event, stack: Stack, count: int = 1) -> Origin | None:
    """A birth, or with the kind "nonfinite" an entry, whose `event.value` is then followed."""
    candidate = _candidate(event, stack)
    candidate.count = count
    with paused():
        if event.kind == kinds.NONFINITE:
            origin = origins.enter(candidate, _frame())
        else:
            origin, delivery = origins.begin(candidate, _frame())
            _deliver(delivery, _frame())
        if origin:
            origins.note_recent(origin, owners.capture())
    return origin


def contain(event: Event, reason: str, stack: Stack | None = None) -> None:
    dismiss(Candidate(event, stack or owners.capture(), dict(event.facts or {})), reason)


def suspect(event: Event, stack: Stack) -> None:
    with paused():
        origins.suspect(Candidate(event, stack, dict(event.facts or {})))


def origins_of(value: object) -> list[Origin]:
    """Those of a value, or of what can be reached from it."""
    with paused():
        return list({tag.origin: None for tag in provenance.tags_among([value])})


def origins_at_hand() -> list[Origin]:
    """Those of the values that the user's line names, if that has called native code directly."""
    frame = owners.program_frame()
    is_direct = frame is not None and is_user(frame)
    with paused():
        named = named_values(frame, frame.f_lasti) if frame and is_direct else []
        return list({tag.origin: None for tag in provenance.tags_among(named) if not tag.is_gone()})


def carry(origin: Origin, value: object, instead: bool = False) -> None:
    """Say that a value's bad elements come from an origin; `instead` of its earlier values."""
    with paused():
        for tag in origin.tags.copy() if instead else ():
            tag.close()
        for view in Search([value], NAN | INF, most_bad=32).bad:
            provenance.add(origin, view, view.holds(NAN | INF))


def repaired(origin: Origin, place: Place) -> None:
    """Its value has gone where the core cannot follow it, and has been replaced there."""
    with paused():
        origin.close()
        origin.passes(place)
        origin.repair = "replaced or masked", list(origin.trail)
        outcomes.update(origin)


def conclude(
    origin: Origin, outcome: str | None = None, fate: str | None = None, place: Place | None = None
) -> None:
    """Give the verdict on a birth now, as its values cannot be followed any further."""
    with paused():
        if outcome:
            origin.suffers(outcome, fate, place)
        outcomes.update(origin)
        outcomes.conclude(origin)


def entries() -> list[Origin]:
    """Those of the present watch, the latest first."""
    watch, _ = scope.watch_for()
    return [each for each in list(watch.origins.values())[::-1] if each.is_entry] if watch else []


def moment() -> object:
    return origins.recent[-1] if origins.recent else None


def recent(since: object) -> list[Origin]:
    """The origins that have had an occurrence after a `moment()`."""
    latest = list(origins.recent.copy())
    start = max((at + 1 for at, each in enumerate(latest) if each is since), default=0)
    return list({origin: None for origin, _ in latest[start:]})


def reached(value: object, fate: str) -> bool:
    """A value's bad elements have reached "the loss", "a weight" or the like.

    Its origins have escaped, and entries become faults. Returns whether it has any origin.
    """
    frame = owners.user_frame(owners.program_frame())
    offset = code_map(frame.f_code).head(frame.f_lasti) if frame else 0
    with paused():
        tags = [tag for tag in provenance.tags_among([value]) if not tag.is_gone()]
        if frame and not tags:
            tags = untracked.tags_for([value], frame, offset)
        for origin in {tag.origin: None for tag in tags}:
            blamed(origin, fate)
    return bool(tags)


def blamed(origin: Origin, fate: str, place: Place | None = None) -> Fault | None:
    """The same for one origin, whose value the adapter has followed to `place`, or to here."""
    frame = owners.user_frame(owners.program_frame())
    if frame and not place:
        place = frame.f_code, code_map(frame.f_code).head(frame.f_lasti)
    with paused():
        fault, delivery = outcomes.raise_alarm(origin, f"reached {fate}", frame, place)
        _deliver(delivery, frame)
    return fault


def raise_pending() -> None:
    """Raise now what this thread's frames are still owed."""
    for step in steps.steps_from(owners.program_frame()):
        if step.delivery and (error := step.delivery.take()):
            raise error


def unwatched(phrase: str) -> None:
    for watch in scope.opened:
        watch.add_unwatched(phrase)


def note(sentence: str) -> None:
    if watch := scope.watch_for()[0]:
        watch.add_note(sentence)
