"""A bad value that has turned up without an origin is traced back through the bytecode: to the line
that last assigned its variable, and on until a line's own inputs are clean."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType

from fptrap._fenv import Cause, Event
from fptrap.cpython import expressions, statements
from fptrap.cpython.bytecode import code_map
from fptrap.explain.because import assignment
from fptrap.model import kinds, traits
from fptrap.rule.classify import Answer, Finding
from fptrap.rule.provenance import Origin, Tag
from fptrap.runtime import adapter, origins
from fptrap.runtime.candidate import Candidate
from fptrap.runtime.origins import provenance
from fptrap.sensors import stacks
from fptrap.sensors.steps import Step
from fptrap.values import search
from fptrap.values.arrays import INF, MADE_NAN, NAN, Array
from fptrap.values.search import Floats, Search

_MOST_LINES = 12
_MOST_OBJECTS = 2000


def catch_up(view: Array) -> None:
    for each in adapter.active:
        if not provenance.tags_of(view.holder) and each.claims(view.holder):
            each.catch_up(view.holder)


def _bad_in(values: Iterable[object], bits: int = NAN | INF) -> list[Array]:
    found = Search(values, bits, Floats.OUTSIDE_OBJECTS, most_bad=8, most=_MOST_OBJECTS).bad
    return [each for each in found if not each.is_attribute or each.size > 1]


def _tags(view: Array) -> list[Tag]:
    catch_up(view)
    tags = provenance.tags_of(view.holder)
    return [
        each for each in tags if not (view.is_column and each.is_column) or each.name == view.name
    ]


def tags_for(values: Iterable[object], frame: FrameType, offset: int) -> list[Tag]:
    """Find origins for those bad values of an instruction that have none. Returns the new tags."""
    new: list[Tag] = []
    for view in _bad_in(values):
        had = provenance.tags_of(view.holder)
        if tags := _tags(view):
            new += [each for each in tags if each not in had]
            continue
        bits = view.holds(NAN) or INF
        # An Inf that is a Python float is a bound or a start value far more often than a result.
        if bits == INF and type(view.owner) is float:
            continue
        for origin in _trace(view, bits, frame, offset):
            tag = provenance.add(origin, view, bits)
            new.append(tag or Tag(origin, lambda view=view: view.holder, bits, False, None))
    return new


def _trace(view: Array, bits: int, frame: FrameType, offset: int) -> list[Origin]:
    trail: list[stacks.Place] = []
    for _ in range(_MOST_LINES):
        code = frame.f_code
        sources, called, has_older_input = [], [], False
        paths = statements.expression(code, offset).paths or statements.on_line(code, offset)
        for path, value in dict(expressions.resolve(frame, each) for each in paths).items():
            if type(value) is FunctionType:
                called.append(value.__code__)
            if not (bad := _bad_in([value], bits)) or (search.is_constant(value) and path[1:]):
                continue
            if tags := [tag for tag in _tags(bad[0]) if tag.bits & bits]:
                return _by_way_of([tag.origin for tag in tags], [(code, offset), *trail])
            found = assignment(frame, path, offset) or _set_by_library(frame, path, offset)
            has_older_input |= found is None
            if found and (found[0].f_code, found[1]) in [(code, offset), *trail]:
                found = _stored_constant(frame, path, bits)  # It is made from itself.
            if found and (found[0].f_code, found[1]) not in [(code, offset), *trail]:
                sources.append((bad[0], *found))
        known = _known_at((code, offset), bits) if trail and not has_older_input else None
        if known and (not sources or known.is_entry):
            return _by_way_of([known], trail)
        if not sources and (
            known := None if has_older_input else _lost((code, offset), called, bits)
        ):
            return _by_way_of([known], [(code, offset), *trail])
        if not sources:
            break
        trail.insert(0, (code, offset))
        view, frame, offset = sources[0]
    origin = _new_origin(view, bits, frame, offset)
    return _by_way_of([origin], trail) if origin else []


def _set_by_library(
    frame: FrameType, path: tuple[str, ...], offset: int
) -> tuple[FrameType, int] | None:
    """For an attribute of a library's object: the line that made that, or last called it."""
    if not path[1:]:
        return None
    holder = expressions.resolve(frame, path[:-1])[1]
    is_librarys = adapter.traits_of(type(holder)) & traits.SLOW
    return assignment(frame, path[:-1], offset) if is_librarys else None


def _stored_constant(
    frame: FrameType, path: tuple[str, ...], bits: int
) -> tuple[FrameType, int] | None:
    """A line that puts a bad constant into a variable. Hot code may have run it unseen."""
    for offset in statements.writes(frame.f_code).get(path, ()):
        constants = [
            each for each in expressions.named_values(frame, offset) if type(each) is float
        ]
        if search.holds(constants, bits):
            return frame, offset
    return None


def _known_at(place: stacks.Place, bits: int) -> Origin | None:
    """An origin on a line, or one whose value was last seen there: none is followed for good."""
    known = [each for each in origins.latest() if each.bits & bits]
    for places in (lambda origin: [stacks.user_place(origin.stack)], lambda origin: origin.trail):
        for origin in known:
            if any(_is_same_line(each, place) for each in places(origin)):
                return origin
    return None


def _lost(place: stacks.Place, called: list[CodeType], bits: int) -> Origin | None:
    """An origin whose value was lost from sight, by preference within what a line has called."""
    known = [each for each in origins.latest() if each.bits & bits]
    lost = [each for each in known if each.open and each.has_ended]
    # Repeats are only counted, so nothing knows their values. A repair of those is only assumed.
    repeated = sorted(filter(_is_only_counted, known), key=lambda each: each.is_repaired)
    within = [
        each
        for each in lost + repeated
        if any(at[0] in called or _is_same_line(at, place) for at in each.stack + each.trail)
    ]
    within += [
        each
        for each in known
        if not each.is_repaired and any(_is_same_line(at, place) for at in each.stack[1:])
    ]
    return next(iter(within + [each for each in lost if not each.is_entry]), None)


def _is_only_counted(origin: Origin) -> bool:
    is_often = origin.record is not None and origin.record.count > origins.ROUTINE_REPAIRS
    return not origin.is_entry and (is_often or origin.tally is not None)


def _is_same_line(one: stacks.Place, other: stacks.Place) -> bool:
    return one[0] is other[0] and stacks.locate(*one).line == stacks.locate(*other).line


def _by_way_of(found: list[Origin], trail: list[stacks.Place]) -> list[Origin]:
    for origin in found:
        for place in trail:
            origin.passes(place)
    return list(dict.fromkeys(found))


def _new_origin(view: Array, bits: int, frame: FrameType, offset: int) -> Origin | None:
    is_computed = code_map(frame.f_code).is_hot(offset) and view.holds(MADE_NAN)
    candidate = _candidate(
        kinds.INVALID if is_computed else kinds.NONFINITE, view, bits, frame, offset
    )
    if is_computed:
        return origins.begin(candidate, None)[0]
    return origins.enter(candidate, None)


def _candidate(kind: str, view: Array, bits: int, frame: FrameType, offset: int) -> Candidate:
    candidate = Candidate(Event(kind), stacks.capture(frame, offset))
    candidate.finding, candidate.bits = Finding(Answer.BORN, view, bits), bits
    return candidate


def after_hot_code(step: Step) -> None:
    """The flags backend has left a loop to itself. Its variables show what it has made."""
    frame = step.frame
    raised = {event.kind for event in step.events if event.cause == Cause.FLAG}
    writes = statements.hot_variables(frame.f_code)
    bad = {path: _bad_in([expressions.resolve(frame, path)[1]]) for path, _ in writes}
    found = []
    for path, offset in writes:
        for view in bad[path][:1]:
            if _tags(view) or search.is_constant(view.owner):
                continue
            kinds_of_inf = sorted(raised & {kinds.DIVBYZERO, kinds.OVERFLOW})
            if kinds_of_inf or (view.holds(INF) and type(view.owner) is not float):
                kind = (kinds_of_inf or [kinds.NONFINITE])[0]
            elif view.holds(MADE_NAN) or (not MADE_NAN and kinds.INVALID in raised):
                kind = kinds.INVALID
            else:
                continue
            named = {each[:1] for each in statements.expression(frame.f_code, offset).paths}
            inputs = [
                each for each in named - {path} if _bad_in([expressions.resolve(frame, each)[1]])
            ]
            outside = [each for each in inputs if each not in bad]
            if not outside:
                found.append((len(inputs), offset, kind, view))
    if found:
        _, offset, kind, view = min(found, key=lambda each: each[:2])
        candidate = _candidate(kind, view, view.holds(NAN | INF), frame, offset)
        candidate.facts["details"] = {
            "seen": "after its loop, which had run too often to be polled"
        }
        if kind == kinds.NONFINITE:
            origins.enter(candidate, None)
        else:
            step.delivery = origins.begin(candidate, frame)[1]
