"""Does a birth inside a library reach user code? It is followed outwards, frame by frame."""

from __future__ import annotations

import contextlib
import sys
import weakref
from _thread import get_ident
from collections.abc import Iterable
from types import FrameType

from fptrap._fenv import Cause
from fptrap.cpython import expressions
from fptrap.cpython.bytecode import FREE_THREADED
from fptrap.model import kinds, traits
from fptrap.rule.classify import Answer, Evidence, Finding, Observation, classify
from fptrap.runtime import births, faults, observe, origins, scope
from fptrap.runtime.adapter import traits_of
from fptrap.runtime.candidate import Candidate, LibraryCall
from fptrap.runtime.operation import Operation
from fptrap.sensors import owners, steps
from fptrap.sensors.owners import Owner
from fptrap.sensors.steps import Step, Until
from fptrap.values import search
from fptrap.values.arrays import INF, NAN, Array
from fptrap.values.search import Floats, Memory, Search

#: Different library lines that are followed at once in one frame.
MOST_CANDIDATES = 64
#: How many of a call's old bad values are told from new ones.
MOST_OLD = 10_000
#: Most births in libraries are repaired, so a larger result is not scanned for a report.
MOST_DESCRIBED = 100_000
REPAIRED = "the library repaired it"


def is_user(frame: FrameType) -> bool:
    return owners.owner(frame) == Owner.USER


def _ends_library(frame: FrameType) -> bool:
    return owners.owner(frame) in (Owner.USER, Owner.EXECUTOR)


def _caller(frame: FrameType) -> FrameType | None:
    return frame.f_back and owners.program_frame(frame.f_back)


def _entry(frame: FrameType) -> tuple[FrameType, FrameType | None]:
    """The outermost frame of the library call that a frame is part of, and its caller."""
    while (caller := _caller(frame)) and not _ends_library(caller):
        frame = caller
    return frame, caller


def begin(candidate: Candidate, operation: Operation) -> None:
    """Take a candidate on from the instruction in which it was confirmed."""
    step = operation.step
    if _ends_library(step.frame):
        _leave(candidate, operation)
        return
    entry, caller = _entry(step.frame)
    outermost = steps.wait(entry, Until.EXIT)
    outermost.memo = outermost.memo or _inputs_of(entry, caller, _made(candidate, operation))
    if not outermost.candidates:
        outermost.quieten()
    candidate.call = outermost.memo
    if finding := candidate.finding:
        assert finding.carrier
        candidate.made = finding.carrier.shape, finding.elements(8)[0]
        if finding.carrier.size <= MOST_DESCRIBED:
            candidate.inner = finding.carrier.describe(candidate.bits)
        _remember(candidate, [finding.carrier])
    candidate.finding = None
    if candidate.is_unseen:
        _add(steps.wait(entry, Until.EXIT), candidate)
    elif cause := _earlier_inf(candidate, step.frame):
        cause.bits |= NAN
        origins.contain(candidate, observe.FROM_INF)
    else:
        _add(steps.wait(step.frame, Until.EXIT), candidate)


def _remember(candidate: Candidate, views: list[Array]) -> None:
    for view in views[:4]:
        with contextlib.suppress(TypeError):
            candidate.held_in = [*candidate.held_in[-15:], weakref.ref(view.holder)]


def _earlier_inf(candidate: Candidate, frame: FrameType) -> Candidate | None:
    """The birth in the same library call whose Inf this NaN was made from."""
    for step in steps.steps_from(frame) if candidate.is_from_inf else ():
        for other in step.candidates:
            is_followed = not (other.settled or other.is_lost or other.is_unseen)
            if other.call is candidate.call and other.kind != kinds.INVALID and is_followed:
                return other  # type: ignore[no-any-return]
    return None


def _made(candidate: Candidate, birth: Operation) -> Memory:
    """The bad outputs of an operation, which may have many, and may write a whole list in place."""
    if not (carrier := candidate.carrier):
        return Memory()
    lists = [each for each in birth.inputs if type(each) is list or type(each) is tuple]
    written = [each for each in lists if any(item is carrier.owner for item in each)]
    outputs = Search([birth.result, *written], candidate.bits, Floats.IN_LISTS, most_bad=MOST_OLD)
    return Memory([carrier, *outputs.bad])


def _inputs_of(entry: FrameType, caller: FrameType | None, new: Memory) -> LibraryCall:
    """Taken at the first birth in a call, which cannot have been stored anywhere else yet."""
    parameters = expressions.parameters(entry)
    named = expressions.named_values(caller, caller.f_lasti) if caller else []
    bad = Search([*parameters, *named], NAN | INF, most_bad=MOST_OLD).bad
    if not (old := [view for view in bad if not new.overlaps(view)]):
        return LibraryCall(Memory(), [], [])
    data = Search(parameters, NAN | INF, Floats.IN_LISTS, most_bad=observe.MOST_INPUTS)
    return LibraryCall(
        Memory(old), [view for view in data.bad if not new.overlaps(view)], data.names
    )


def _add(step: Step, candidate: Candidate) -> None:
    for other in step.candidates:
        if not other.settled and (other.kind, other.stack[0]) == (
            candidate.kind,
            candidate.stack[0],
        ):
            other.count += candidate.count
            other.stored |= candidate.stored
            other.is_lost &= candidate.is_lost
            other.is_unseen &= candidate.is_unseen
            other.held_in = [*other.held_in[-8:], *candidate.held_in[-8:]]
            other.made = None
            return
    if len(step.candidates) < MOST_CANDIDATES:
        step.candidates.append(candidate)
        return
    if watch := scope.watch_for(candidate.kind)[0]:
        watch.add_note(f"Only {MOST_CANDIDATES} births were followed within one library function.")
    origins.contain(candidate, "too many were being followed")


def _new_values(candidate: Candidate, roots: Iterable[object], most_bad: int = 1) -> Search:
    known = candidate.call.known if candidate.call else Memory()
    return Search(list(roots), candidate.bits, known=known, most_bad=most_bad)


def _kept(candidate: Candidate) -> dict[int, object]:
    """The arrays that held it, and still do."""
    alive = [each for reference in candidate.held_in if (each := reference()) is not None]
    return {id(each): each for each in alive if search.holds(each, candidate.bits)}


def returned(step: Step, value: object, unwinding: bool) -> None:
    """A library frame with candidates has returned, yielded or let an exception out."""
    caller = _caller(step.frame)
    variables = [*expressions.parameters(step.frame), *expressions.closure(step.frame)]
    for candidate in step.candidates:
        if candidate.settled:
            continue
        is_sought = not (candidate.is_lost or candidate.is_unseen)
        shown = False
        if is_sought and not unwinding:
            found = _new_values(candidate, [value])
            shown = bool(found.bad or found.cut_short or found.opaque)
            found = found if shown else _new_values(candidate, variables, 4)
            candidate.stored = not shown and bool(found.bad or found.cut_short)
            _remember(candidate, found.bad)
        if is_sought and not (shown or candidate.stored):
            # It may lie deep in an object that this frame has no name for.
            candidate.is_lost = True
        is_over = candidate.is_lost and (unwinding or not _kept(candidate))
        if caller is None or is_over or (candidate.is_unseen and unwinding):
            origins.contain(candidate, observe.UNSEEN if candidate.is_unseen else REPAIRED)
            if is_over and caller and not unwinding:
                _note_repair(candidate, step.frame)
        elif _ends_library(caller):
            _add(steps.wait(caller, Until.NEXT), candidate)
        else:
            _add(
                steps.wait(_entry(caller)[0] if candidate.is_lost else caller, Until.EXIT),
                candidate,
            )


def _note_repair(candidate: Candidate, frame: FrameType) -> None:
    """Have the user's call learn of it, so that further repeats can be left to the hooks."""
    if (caller := _entry(frame)[1]) and is_user(caller) and births.is_frequent(candidate):
        step = steps.wait(caller, Until.NEXT)
        if all(each.kind != candidate.kind or not each.settled for each in step.candidates):
            step.candidates.append(candidate)


def interrupted(step: Step, error: BaseException) -> None:
    """An exception has come up in a frame with candidates."""
    if step.until != Until.EXIT:
        for candidate in step.candidates:
            if candidate.is_lost or candidate.is_unseen:
                origins.contain(candidate, REPAIRED)
            else:
                births.report(candidate, step, f"reached {type(error).__name__}")
        return
    variables: list[object] = []
    traceback = error.__traceback__
    frames = [step.frame]
    while traceback:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    for frame in frames[: owners.MOST_FRAMES] if step.candidates else ():
        variables += expressions.local_values(frame)
    for candidate in step.candidates:
        candidate.stored = bool(_new_values(candidate, variables).bad)


def arrived(candidate: Candidate, operation: Operation) -> None:
    """The library call that a candidate was waiting for is over."""
    if candidate.settled:
        births.count_repairs_within(candidate, operation)
        return
    if origins.is_from_callback(candidate, operation.step) or _read_gaps(candidate, operation):
        origins.contain(candidate, observe.PASSED_ON)
        return
    found = _new_values(candidate, [operation.result], observe.MOST_OUTPUTS)
    is_readable = not (found.cut_short or found.opaque)
    if not found.bad and (candidate.stored or candidate.is_lost or not operation.has_result):
        roots = [*operation.inputs, operation.callee]
        found = _new_values(candidate, roots, observe.MOST_OUTPUTS)
        is_readable &= not found.cut_short
    outputs = found.bad
    if candidate.is_lost:
        kept = _kept(candidate)
        outputs, is_readable = [each for each in outputs if id(each.holder) in kept], True
    # Where no value has shown the birth, only one that the CPU made can be its result.
    evidence = (
        Evidence.INTERRUPTED if candidate.is_unseen and candidate.bits == NAN else Evidence.COMPUTED
    )
    call = candidate.call or LibraryCall(Memory(), [], [])
    inputs = [each for each in call.inputs if each.holds(candidate.bits)]
    known = operation.traits | (traits.ELEMENTWISE if _applies_arithmetic(operation) else 0)
    seen = Observation(
        candidate.bits, evidence, known, outputs, inputs, call.names, made=candidate.made
    )
    finding = classify(seen)
    if outputs and finding.answer != Answer.BORN and _repeats_fault(candidate):
        finding = Finding(Answer.BORN, outputs[0], candidate.bits)
    if finding.answer == Answer.BORN:
        candidate.finding, candidate.confirmed, candidate.is_unseen = finding, True, False
    elif outputs:
        candidate.confirmed = False
        origins.contain(candidate, observe.IN_INPUTS if inputs else REPAIRED)
        return
    elif not is_readable:
        candidate.confirmed, candidate.is_unseen = False, True
    # A result that could not be read, such as that of an `await`, was bad when it was returned.
    elif operation.has_result or candidate.stored or candidate.is_lost or candidate.is_unseen:
        origins.contain(candidate, observe.UNSEEN if candidate.is_unseen else REPAIRED)
        return
    _leave(candidate, operation)


def _read_gaps(candidate: Candidate, operation: Operation) -> bool:
    """Whether a flag may only show that a callback of `np.vectorize` has compared an old NaN."""
    if candidate.event.cause != Cause.FLAG or not issubclass(candidate.born_in or object, float):
        return False
    calls_back = traits.READS_FLAGS | traits.HIDES_FLAGS
    is_vectorized = traits_of(candidate.callee) & calls_back == calls_back
    return is_vectorized and bool(search.holds(operation.indirect_inputs, candidate.bits & NAN))


def _repeats_fault(candidate: Candidate) -> bool:
    """Once a fault has spoilt a model's weights, those would account for each repeat of it."""
    watch, _ = scope.watch_for(candidate.kind)
    is_kept = not (candidate.is_lost or candidate.is_unseen)
    return is_kept and watch is not None and faults.site_of(candidate) in watch.fault_sites


def _applies_arithmetic(operation: Operation) -> bool:
    """As in `column.apply(np.log)`."""
    functions = [each for each in operation.inputs[1:] if callable(each)]
    return any(traits_of(each) & traits.ELEMENTWISE for each in functions)


def _leave(candidate: Candidate, operation: Operation) -> None:
    if is_user(operation.frame):
        births.reach_user(candidate, operation)
    else:
        _hand_over(candidate, operation.step)


def _waiting_frame(thread: int) -> FrameType | None:
    """Another thread's innermost frame in a library or in user code."""
    # That thread runs on meanwhile, and a generator that yields loses its link to its caller.
    for _ in range(5):
        frame = sys._current_frames().get(thread)
        while frame and owners.owner(frame) < Owner.LIBRARY:
            frame = frame.f_back
        if frame:
            return frame
    return None


def _hand_over(candidate: Candidate, step: Step) -> None:
    """An executor ran a library function. Its result counts as the opening thread's own."""
    watch, _ = scope.watch_for(candidate.kind)
    frame = _waiting_frame(watch.opener) if watch and not FREE_THREADED else None
    if frame:
        candidate.stack = candidate.stack + owners.capture(frame)
    if frame and not is_user(frame):
        candidate.finding = None
        _add(steps.wait(frame, Until.EXIT), candidate)
    elif candidate.is_unseen:
        origins.contain(candidate, observe.UNSEEN)
    elif frame and watch and watch.opener != get_ident():
        births.begin(candidate, step)
    else:  # A process's result is out of sight once it is sent.
        births.report(candidate, step)


def called_back(callback: Step) -> list[Step]:
    """A library has called user code. Returns the steps between it and the user's outer frame."""
    found = []
    frame = _caller(callback.frame)
    for step in steps.steps_from(frame):
        while frame is not None and frame is not step.frame and not is_user(frame):
            frame = _caller(frame)
        if frame is not step.frame:
            break
        found.append(step)
    parameters = expressions.parameters(callback.frame)
    for step in found:
        for candidate in step.candidates if step.until != Until.DONE else ():
            if candidate.settled or candidate.is_lost or candidate.is_unseen:
                continue
            if candidate.call and any(each.holds(candidate.bits) for each in candidate.call.inputs):
                continue  # What it passes on may be a copy of those.
            if passed := _new_values(candidate, parameters).bad:
                candidate.finding = Finding(Answer.BORN, passed[0], candidate.bits)
                births.begin(candidate, callback)
    return found
