"""Which watch an event belongs to: the innermost block of its thread or task, or else any open."""

from __future__ import annotations

from _thread import get_ident

from fptrap import kinds
from fptrap.atomic import blocks
from fptrap.ledger import Ledger

#: The open watches of the whole process, oldest first.
opened: list[Ledger] = []
present_blocks = blocks.get


def ledger_for(kind: str = kinds.NONFINITE) -> tuple[Ledger | None, bool]:
    """The watch for an event of the calling thread or task, and whether it is that one's own."""
    has_block = False
    for block in reversed(blocks.get()):
        if not isinstance(block, Ledger):  # disabled()
            # A skipped division has left a made-up quotient, so it is never let pass.
            if kind != kinds.INTDIV:
                return None, False
        elif block in opened:
            if _accepts(block, kind):
                return block, True
            has_block = True
    for ledger in reversed(opened):
        if _accepts(ledger, kind) and (ledger.fallback or not has_block):
            return ledger, ledger.fallback
    return None, False


def _accepts(ledger: Ledger, kind: str) -> bool:
    return ledger.watches(kind) and (kind not in ledger.local_kinds or ledger.opener == get_ident())
