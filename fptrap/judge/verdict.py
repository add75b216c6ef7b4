"""The end of each suspect: a fault, or a contained event with its reason."""

from __future__ import annotations

import os
from types import FrameType

from fptrap import integrations, kinds, scope, stacks
from fptrap.fault import Fault
from fptrap.judge import comments, facts
from fptrap.judge.suspect import Suspect
from fptrap.ledger import Delivery, Ledger
from fptrap.sensors import steps
from fptrap.settings import Settings

BY_COMMENT = "ignored by a comment"
BY_PATTERN = "ignored by a pattern"


def site_of(suspect: Suspect) -> tuple[object, ...]:
    """The Fault.site that the suspect would have."""
    location = stacks.locate(*stacks.user_place(suspect.stack))
    forward = suspect.facts.get("forward")
    return suspect.kind, location.file, location.line, forward and (forward.file, forward.line)


def needs_facts(suspect: Suspect) -> bool:
    """Whether this occurrence would be shown. A repeat is only counted, unless it is raised."""
    ledger, _ = scope.ledger_for(suspect.kind)
    return ledger is not None and _only_counted_in(suspect, ledger) is None


def _only_counted_in(suspect: Suspect, ledger: Ledger) -> Fault | None:
    return None if ledger.settings.on_fault == "raise" else ledger.fault_sites.get(site_of(suspect))


def contain(suspect: Suspect, reason: str) -> None:
    ledger, _ = scope.ledger_for(suspect.kind)
    if suspect.settled or ledger is None:
        return
    suspect.settled = True
    known = ledger.contained_sites.get((*site_of(suspect), reason))
    suspect.record = known or facts.build(suspect, ledger, reason)
    ledger.contain(suspect.record, suspect.count)


def convict(suspect: Suspect, frame: FrameType | None) -> tuple[Fault | None, Delivery | None]:
    """Make a fault of a birth that has reached user code, unless the user has allowed for it.

    The delivery is the exception to raise in `frame`, if it is to be raised on the spot.
    """
    ledger, is_own = scope.ledger_for(suspect.kind)
    if suspect.settled:
        return None, None
    if suspect.kind == kinds.INTDIV:
        return _convict_division(suspect, frame, ledger, is_own)
    steps.explain_open_steps()
    if ledger is None:
        return None, None
    ledger.births += 1
    if reason := _excuse(suspect, frame, ledger):
        contain(suspect, reason)
        return None, None
    fault = _only_counted_in(suspect, ledger) or facts.build(suspect, ledger)
    if reason := ledger.excuse(fault, frame):
        contain(suspect, reason)
        return None, None
    suspect.settled = True
    delivery = ledger.record(fault, suspect.count, frame)
    suspect.record = ledger.fault_sites.get(fault.site)
    return fault, delivery if is_own else None


def _convict_division(
    suspect: Suspect, frame: FrameType | None, ledger: Ledger | None, is_own: bool
) -> tuple[Fault, Delivery]:
    """A made-up quotient must go no further, so nothing excuses it and it is always raised."""
    # The block may have ended while the call was running.
    ledger = ledger or Ledger(Settings(), (), fallback=False)
    suspect.settled = True
    fault = facts.build(suspect, ledger)
    owed = ledger.record(fault, suspect.count, frame)
    explains = not ledger.fallback and ledger.settings.on_fault != "warn"
    return fault, owed if owed and is_own else Delivery(fault, explains)


def _excuse(suspect: Suspect, frame: FrameType | None, ledger: Ledger) -> str | None:
    words = comments.ignored_kinds(location := stacks.locate(*stacks.user_place(suspect.stack)))
    if suspect.kind in words:
        return BY_COMMENT
    for word in sorted(words - set(kinds.ALL)):
        ledger.add_note(f"{location.file}:{location.line} ignores {word!r}, which is no kind.")
    if ledger.settings.ignore:
        libraries = [os.path.basename(path) for path, _ in suspect.event.addresses if path]
        innermost = stacks.locate(*suspect.stack[0])
        if ledger.settings.ignores(suspect.kind, location, innermost, libraries):
            return BY_PATTERN
    if frame and not ledger.is_strict(suspect.kind):
        for integration in integrations.active:
            if reason := integration.excuse(suspect, frame):
                return reason
    return None
