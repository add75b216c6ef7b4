"""Switching the sensors to match the open watches."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Sequence

from fptrap import _fenv, kinds, values
from fptrap.ledger import Ledger
from fptrap.sensors import backends, steps, threads


def update(opened: Sequence[Ledger]) -> None:
    """The kinds are those of all the watches together; the backend is the newest one's."""
    shared = local = polled = 0
    strict = by_value = inexact = False
    for ledger in opened:
        strict |= ledger.settings.strict
        by_value |= ledger.by_value
        inexact |= kinds.INEXACT in ledger.settings.trap
        for kind in ledger.settings.trap:
            polled |= _fenv.BITS[kind]
            if kind not in ledger.local_kinds:
                shared |= _fenv.BITS[kind]
            elif ledger.opener == get_ident():
                local |= _fenv.BITS[kind]
    by_flags = bool(opened) and opened[-1].backend == "flags"
    # The handler cannot wake the judge for an inexact result, so then the hooks stay on.
    steps.poll(polled if by_flags else 0, by_flags or inexact, by_value)
    if backends.why_no_traps() is None:
        _fenv.watch_here(0 if by_flags else local)
        _fenv.watch(bool(opened), 0 if by_flags else shared, strict)
        threads.refresh()
    else:
        _fenv.catch_divisions(bool(opened))
    if not opened:
        steps.rest()


def gaps(ledger: Ledger) -> None:
    """Say in a watch what the sensors have had to leave out."""
    if ledger.backend == "trap":
        threads.refresh()
        if names := ", ".join(threads.unarmed()):
            ledger.add_unwatched(f"threads that block SIGFPE ({names})")
    if _fenv.lost_events():
        ledger.add_unwatched("some traps, when more came at once than could be kept")
    if values.cut_short:
        values.cut_short = False
        caps = f"{values.MOST_OBJECTS:,} objects or {values.MOST_DEPTH} levels"
        ledger.add_note(f"A search for a bad value stopped after {caps}.")


def check_armed(ledger: Ledger) -> None:
    """To be called before any pause, which would put the masks right again."""
    if _fenv.disarmed_here():
        ledger.add_unwatched("part of this thread's run, after native code switched the traps off")
