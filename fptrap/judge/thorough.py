"""Thorough mode: a bad result from clean inputs is a fault, whether or not anything trapped."""

from __future__ import annotations

from fptrap import kinds, scope, stacks
from fptrap._arrays import INF, NAN
from fptrap._fenv import Event
from fptrap.judge import follow, facts, verdict
from fptrap.judge.operation import Operation
from fptrap.judge.suspect import Suspect
from fptrap.sensors import steps
from fptrap.values import Floats, Search

#: These give memory that nobody has written, or hand out a value that was made elsewhere.
_MAKE_NOTHING = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided ndarray Tensor"
    " FloatTensor DoubleTensor masked_all masked_all_like next anext send getattr globals locals"
    " vars eval result".split()
)
_SPELLINGS = frozenset(("nan", "inf", "infinity"))


def check(operation: Operation) -> None:
    step = operation.step
    ledger, _ = scope.ledger_for()
    # A birth since the instruction began, in a callback say, explains the result.
    if ledger is None or not ledger.by_value or step.births != steps.births_so_far():
        return
    result = Search([operation.result], NAN | INF, Floats.OUTSIDE_OBJECTS).bad
    if not result or operation.name in _MAKE_NOTHING:
        return
    # An object that is called, such as a model or an interpolator, brings its own inputs.
    inputs = [*operation.inputs, operation.callee]
    if _spells_constant(inputs) or Search(inputs, NAN | INF, Floats.OUTSIDE_OBJECTS).bad:
        return
    suspect = Suspect(Event(kinds.NONFINITE), stacks.capture(step.frame, step.offset))
    suspect.carrier, suspect.born_in = result[0], type(result[0].owner)
    if verdict.needs_facts(suspect, ledger):
        suspect.facts = facts.of_operation(operation, result[0], suspect.bits)
    follow.reach_user(suspect, step)


def _spells_constant(inputs: list[object], depth: int = 3) -> bool:
    for value in inputs:
        if type(value) is str and len(value) < 20:
            if value.strip(" \n+-").lower() in _SPELLINGS:
                return True
        elif type(value) in (list, tuple) and depth:
            if _spells_constant(value, depth - 1):  # type: ignore[arg-type]
                return True
    return False
