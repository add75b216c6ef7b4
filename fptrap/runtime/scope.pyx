"""Which watch an event belongs to: the innermost block of its thread or task, or else any open."""

from _thread import get_ident

from fptrap cimport _fenv

from fptrap.model import kinds
from fptrap.runtime.findings import Findings
from fptrap.sensors.atomic import blocks

#: The open watches of the whole process, oldest first.
opened = []
present_blocks = blocks.get

cdef str NONFINITE = kinds.NONFINITE


cpdef tuple watch_for(str kind=NONFINITE):
    """The watch for an event of the calling thread or task, and whether it is that one's own."""
    cdef bint has_block = False
    for block in reversed(<tuple>present_blocks()):
        if not isinstance(block, Findings):  # disabled()
            # A skipped division has left a made-up quotient, so it is never let pass.
            if kind != kinds.INTDIV:
                return None, False
        elif block in opened:
            if accepts(block, kind):
                return block, True
            has_block = True
    for watch in opened[::-1]:
        if accepts(watch, kind) and (watch.fallback or not has_block):
            return watch, watch.fallback
    return None, False


def watching():
    """False inside `disabled()`, and while fptrap itself computes."""
    return not _fenv.is_paused() and watch_for()[0] is not None


def asked_for(str setting):
    """Whether any open watch has this setting on."""
    return any([getattr(watch.settings, setting) for watch in opened])


cdef bint accepts(watch, str kind) except -1:
    if kind is not NONFINITE and not watch.watches(kind):
        return False
    return kind not in watch.local_kinds or watch.opener == get_ident()
