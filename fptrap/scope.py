"""Which watch an event belongs to: the innermost block of its thread or task, or else any open."""

from __future__ import annotations

from _thread import get_ident
from contextvars import ContextVar

from fptrap import kinds
from fptrap.ledger import Ledger

#: The open watches of the whole process, oldest first.
opened: list[Ledger] = []
#: The blocks that this thread or task is inside of, outermost first. None is `disabled()`.
_blocks: ContextVar[tuple[Ledger | None, ...]] = ContextVar("fptrap_blocks", default=())
present_blocks = _blocks.get


def enter(block: Ledger | None) -> None:
    _blocks.set((*_blocks.get(), block))


def leave(block: Ledger | None) -> None:
    # No token: a generator may end its block out of order, or in another context.
    blocks = _blocks.get()
    for index in reversed(range(len(blocks))):
        if blocks[index] is block:
            _blocks.set(blocks[:index] + blocks[index + 1 :])
            return


def ledger_for(kind: str = kinds.NONFINITE) -> tuple[Ledger | None, bool]:
    """The watch for an event of the calling thread or task, and whether it is that one's own."""
    has_block = False
    for block in reversed(_blocks.get()):
        if block is None:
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
