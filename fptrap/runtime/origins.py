"""What a candidate becomes: a contained event, a suspected site, a birth or an entry."""

from __future__ import annotations

from collections import deque
from types import FrameType

from fptrap._fenv import Cause
from fptrap.model import kinds
from fptrap.rule.classify import Finding
from fptrap.rule.provenance import Origin, Place, Provenance
from fptrap.runtime import division, excuses, faults, outcomes, scope
from fptrap.runtime.candidate import Candidate
from fptrap.runtime.findings import Delivery, Findings
from fptrap.sensors import checks, owners, stacks, steps
from fptrap.sensors.stacks import Stack
from fptrap.sensors.steps import Step
from fptrap.values.arrays import NAN

#: After so many repairs in a row, the next birth at a site is taken to be repaired too.
ROUTINE_REPAIRS = 8
#: So many occurrences of one origin are followed through hot code.
MOST_FOLLOWED = 32
_MOST_SEARCHED = 200

provenance = Provenance()
#: The latest origins with the calls that were running, whose bad results they account for.
#: Go through a copy: without a GIL, even list() of a deque can meet another thread's change.
recent: deque[tuple[Origin, Stack]] = deque(maxlen=32)


def forget() -> None:
    provenance.clear()
    recent.clear()


def latest() -> list[Origin]:
    """Those of the present watch's newest sites, the newest first."""
    watch, _ = scope.watch_for()
    return list(watch.origins.values())[-_MOST_SEARCHED:][::-1] if watch else []


def note_recent(origin: Origin, callers: Stack) -> None:
    origin.serial = steps.latest_serial()
    recent.append((origin, callers))


def made_during(step: Step) -> list[Origin]:
    """The origins in the user code that an instruction has called, in this run of it."""
    place = step.frame.f_code, step.offset
    return [each for each, stack in recent.copy() if each.serial >= step.began and place in stack]


def is_from_callback(candidate: Candidate, step: Step) -> bool:
    """Whether a flag may only show that a call has compared what its callback gave it."""
    is_flag = candidate.event.cause == Cause.FLAG
    return is_flag and any(origin.bits & candidate.bits for origin in made_during(step))


def contain(candidate: Candidate, reason: str) -> None:
    watch, _ = scope.watch_for(candidate.kind)
    if candidate.settled or watch is None:
        return
    candidate.settled = True
    known = watch.contained_sites.get((*faults.site_of(candidate), reason))
    candidate.record = known or faults.build(candidate, watch, reason=reason)
    watch.contain(candidate.record, candidate.count)


def suspect(candidate: Candidate) -> None:
    """A trap shows a birth, and no value could confirm or clear it."""
    watch, _ = scope.watch_for(candidate.kind)
    frame = owners.user_frame(owners.program_frame())
    if candidate.settled or watch is None:
        return
    candidate.confirmed = False
    if reason := excuses.of(candidate, frame, watch):
        contain(candidate, reason)
        return
    candidate.settled = True
    known = watch.suspected_sites.get(faults.site_of(candidate))
    watch.suspect(known or faults.build(candidate, watch, frame), candidate.count)


def begin(
    candidate: Candidate, frame: FrameType | None, fate: str | None = None, at_once: bool = False
) -> tuple[Origin | None, Delivery | None]:
    """A birth has reached user code. With a fate it has escaped already.

    The delivery is the exception to raise in `frame`, if it is to be raised on the spot.
    """
    watch, is_own = scope.watch_for(candidate.kind)
    if candidate.kind == kinds.INTDIV and not candidate.settled:
        candidate.settled = True
        return None, division.record(lambda watch: faults.build(candidate, watch, frame), frame)[1]
    if candidate.settled or watch is None:
        return None, None
    watch.births += 1
    site = faults.site_of(candidate)
    earlier = watch.origins.get(site)
    if reason := excuses.of(candidate, frame, watch):
        return _excused(candidate, watch, reason, earlier), None
    raises = watch.settings.on_fault == "raise"
    trial = None if raises or watch.is_strict(candidate.kind) else outcomes.trial_around(frame)
    is_dropped = candidate.operation is not None and candidate.operation.drops(candidate.carrier)
    at_once = raises or (not trial and bool(at_once or fate or is_dropped or not candidate.carrier))
    origin = None if raises else _continued(earlier, candidate.stack[0], at_once)
    if origin is None:
        known = None if raises else watch.fault_sites.get(site)
        fault = known or faults.build(candidate, watch, frame)
        origin = Origin(fault, candidate.bits, candidate.stack, watch)
    if reason := watch.excuse(origin.fault, frame):
        return _excused(candidate, watch, reason, earlier), None

    candidate.settled = candidate.is_alarm = True
    watch.remember(site, origin)
    origin.born_at = earlier.born_at if earlier else origin.born_at
    origin.born_at.add(candidate.stack[0])
    origin.occurrences += 1
    if origin is not earlier and site not in watch.fault_sites:
        faults.announce(origin.fault, candidate, watch, frame)
    if origin.record and origin.record.reason:  # It is taken to be repaired, as so often before.
        origin.record.count += candidate.count
        candidate.record = origin.record
        _carry(origin, candidate, frame, is_open=False)
        return origin, None
    _carry(origin, candidate, frame)
    if fate:
        origin.suffers("escaped", fate, stacks.place_of(owners.user_frame(frame)))
    delivery = outcomes.count(origin, candidate.count, frame, at_once, trial)
    candidate.record = origin.record or origin.fault
    return origin, delivery if is_own else None


def _continued(earlier: Origin | None, place: Place, at_once: bool) -> Origin | None:
    """The origin of a site's last birth, if the next is to count as a part of that."""
    if earlier is None or earlier.is_excused or earlier.is_entry:
        return None
    outcomes.catch_up(earlier)
    watch, site = earlier.watch, earlier.fault.site
    if earlier.is_repaired and (at_once or place not in earlier.born_at):
        return None
    is_routine = watch.repairs.get(site, 0) >= ROUTINE_REPAIRS
    return earlier if is_routine or earlier in watch.pending or site in watch.fault_sites else None


def _excused(candidate: Candidate, watch: Findings, reason: str, earlier: Origin | None) -> Origin:
    """Its values still have an origin, so that they raise no alarm elsewhere."""
    contain(candidate, reason)
    assert candidate.record
    if not (earlier and earlier.record is candidate.record):
        earlier = Origin(candidate.record, candidate.bits, candidate.stack, watch, is_excused=True)
        earlier.record = candidate.record
        if faults.site_of(candidate) not in watch.origins:
            watch.remember(faults.site_of(candidate), earlier)
    _carry(earlier, candidate, None, is_open=False)
    return earlier


def enter(
    candidate: Candidate, frame: FrameType | None, is_constant: bool = False
) -> Origin | None:
    """A bad value has come into the program without arithmetic."""
    watch, _ = scope.watch_for()
    if watch is None:
        return None
    site = faults.site_of(candidate)
    origin = watch.origins.get(site)
    if reason := excuses.of(candidate, None, watch):
        return _excused(candidate, watch, reason, origin)
    candidate.settled = True
    if origin is None:
        known = watch.fault_sites.get(site) or watch.entry_sites.get(site)
        fault = known or faults.build(candidate, watch, frame)
        origin = Origin(fault, candidate.bits, candidate.stack, watch)
        watch.remember(site, origin)
        origin.is_entry, origin.is_constant = True, is_constant
    origin.bits |= candidate.bits
    origin.occurrences += 1
    if site not in watch.fault_sites:
        watch.enter(origin.fault)
    _carry(origin, candidate, frame)
    return origin


def floor_of(finding: Finding | None) -> int:
    """How many of the carrier's bad elements are older."""
    if not (finding and finding.carrier and (finding.inputs or finding.marks)):
        return 0
    return finding.carrier.count(finding.bits) - finding.elements(counts=True)[1]


def _carry(
    origin: Origin, candidate: Candidate, frame: FrameType | None, is_open: bool = True
) -> None:
    stack = candidate.stack
    note_recent(origin, stack[stack.index(stacks.user_place(stack)) + 1 :])
    finding = candidate.also_in or candidate.finding
    if not (finding and finding.carrier):
        return
    floor = 0 if origin.is_excused else candidate.floor or floor_of(finding)
    provenance.add(origin, finding.carrier, candidate.bits, floor, is_open)
    for view in finding.others:
        provenance.add(origin, view, candidate.bits, is_open=is_open)
    has_escaped = origin.harm is not None and origin.harm[0] == "escaped"
    # An entry that was printed before may yet reach a loss, but is not worth following for good.
    if is_open and origin.occurrences <= MOST_FOLLOWED and (origin.is_entry or not has_escaped):
        checks.follow(frame, origin.is_entry and not origin.bits & NAN)


def is_routine(origin: Origin, candidate: Candidate) -> bool:
    """Whether further births at its site may be counted without a look."""
    if origin.is_excused:
        return candidate.recheck is not None or origin.fault.reason in excuses.LASTING
    if origin.record and (origin.record.reason or origin.record.outcome == "escaped"):
        return True
    return origin.occurrences >= MOST_FOLLOWED
