"""Bad values that come to an instruction out of sight: from a callback, or through an iterator."""

from __future__ import annotations

from _thread import get_ident

from fptrap.rule.provenance import Origin, Tag
from fptrap.rule.uses import Effect
from fptrap.runtime import origins
from fptrap.runtime.operation import Operation
from fptrap.runtime.origins import provenance
from fptrap.values.arrays import Array


def made_in_callbacks(operation: Operation, outputs: list[Array]) -> list[Origin]:
    """The origins in user code that this call has run, whose values it has now handed back."""
    found = [
        origin
        for origin in dict.fromkeys(origins.made_during(operation.step))
        if not origin.is_repaired and any(each.holds(origin.bits) for each in outputs)
    ]
    for origin in found:
        origin.close()
        origin.passes(operation.place)
        for view in outputs:
            if bits := view.holds(origin.bits):
                provenance.add(origin, view, bits)
                operation.born |= bits
    return found


def passed_on(operation: Operation, outputs: list[Array]) -> list[Tag]:
    """The older values that an iterator or a callback has brought into its result."""
    found = []
    left = _left_by_other_threads() if operation.iterates else []
    for tag in provenance.tags_among(operation.indirect_inputs) + left:
        bits = tag.bits & ~operation.born
        heirs = [
            each
            for each in outputs
            if each.holds(bits) and (not tag.is_column or operation.may_move(tag.name, each))
        ]
        if heirs and not (tag.origin.is_repaired or tag.is_gone()):
            found.append(tag)
            # One round of a loop takes only a part.
            tag.take(Effect.NONE if operation.is_round else Effect.PASSED_ON, None, operation.place)
            for view in heirs:
                provenance.add(tag.origin, view, bits)
    for tag in found:
        operation.born |= tag.bits if tag in left else 0
    return found


def _left_by_other_threads() -> list[Tag]:
    """A pool's results are freed as its iterator hands them over."""
    known = reversed(origins.latest())
    unused = [tag for origin in known for tag in origin.tags.copy() if tag.is_open]
    return [tag for tag in unused if tag.thread != get_ident() and tag.holder() is None]
