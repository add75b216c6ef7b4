"""Repeats of a verdict, counted without the rule.

Where the operands are numbers or small NumPy arrays they need no signal either: the instruction
then runs muted, and its flags are read afterwards.
"""

import weakref
from types import BuiltinFunctionType

from cpython.contextvars cimport get_value

from fptrap cimport _fenv
from fptrap._fenv cimport Event
from fptrap.cpython cimport hooks
from fptrap.cpython.bytecode cimport CALL, FIRST_POLLS, OPERATOR, code_map, frame_map
from fptrap.cpython.frames cimport PyFrame_GetLasti, PyFrameObject
from fptrap.sensors.checks cimport checks, holds, poll_anew
from fptrap.sensors.flags cimport flags
from fptrap.sensors.owners cimport USER, known_owner
from fptrap.sensors.steps cimport DONE, NEXT, NO_RESULT, wait, wait_briefly, waiting
from fptrap.values.arrays cimport INF, NAN, small_ndarray_holds

from fptrap.model import traits
from fptrap.sensors.atomic import blocks


cdef enum:
    REPEATS_BEFORE_MUTING = 8
    MUTING_CREDIT = 300
    # How far out from a library's trap the user's call is looked for.
    MOST_LIBRARY_FRAMES = 30

cpdef enum Shows:
    # What the result has to show for a verdict to hold again.
    BIRTH
    NOTHING
    # A birth, which the selector around it has to take out.
    SELECTED
    # Nothing, although the library's code that the instruction called has trapped.
    REPAIRED_WITHIN


cdef class Tally:
    """A verdict on one kind of event at one instruction, and what has to be the same for it."""

    #: Asked at each repeat whether the reason still holds.
    cdef public object recheck
    #: For births that are repaired in place: called if the last one's value is still bad.
    cdef public object on_unrepaired
    #: The origin of the births that it counts.
    cdef public object origin
    #: Whether the record is in no watch yet.
    cdef public bint is_pending
    #: The offset of the selector's call.
    cdef public int selector
    cdef CodeMap map
    cdef Instruction *instruction
    cdef str kind
    cdef Shows shows
    cdef int bits, count
    cdef object result_type, record, watch, settings, sites, blocks, last

    def __init__(
        self, code, int offset, str kind, int bits, Shows shows, result_type, record, watch
    ):
        self.map = code_map(code)
        self.instruction = self.map.at(offset)
        self.kind, self.bits, self.shows, self.result_type = kind, bits, shows, result_type
        self.record, self.watch, self.blocks = record, watch, blocks.get()
        self.settings, self.sites = watch.settings, watch.fault_sites

    def start(self):
        """Count in the record from now on."""
        cdef Tally other
        key = <size_t>self.instruction
        repeats.tallies[key] = [self] + [
            other for other in repeats.tallies.get(key, ())
            if other.shows != self.shows or other.kind != self.kind
        ]
        repeats.in_libraries += self.shows == REPAIRED_WITHIN

    cpdef int stop(self) except -1:
        key = <size_t>self.instruction
        repeats.tallies[key] = [each for each in repeats.tallies.get(key, ()) if each is not self]
        return 0

    cdef bint is_current(self) except -1:
        watch = self.watch
        if get_value(blocks) is not self.blocks:
            return False
        return watch.settings is self.settings and watch.fault_sites is self.sites

    cdef bint fits(self, Event event, Step step, result, int *scanned) except -1:
        cdef bint is_birth = self.shows != NOTHING
        if self.shows == REPAIRED_WITHIN or type(result) is not self.result_type:
            return False
        if event.cause == _fenv.VALUE or event.facts or not self.is_current():
            return False
        if is_birth and self.record.reason is None and self.watch.excuses:
            return False
        cdef bint harmless = event.cause == _fenv.COMPARISON or event.cause == _fenv.CONVERSION
        if harmless and not event.raw.unfinished:
            return not is_birth
        if scanned[self.bits] < 0:
            scanned[self.bits] = holds(result, self.bits)
        if not scanned[self.bits]:
            return not is_birth
        if not harmless and (event.cause != _fenv.FLAG or self.bits != NAN):
            return is_birth
        if event.cause == _fenv.FLAG and self.instruction.is_basic:
            return is_birth
        if step.operands is None:
            return False
        if not any([holds(operand, NAN) for operand in step.operands]):
            return is_birth
        return not is_birth and isinstance(result, float)

    cdef bint still_holds(self, result) except -1:
        saved = _fenv.pause()
        try:
            if self.on_unrepaired is not None:
                last = self.last() if self.last is not None else None
                if last is not None and last is not result and holds(last, self.bits):
                    self.stop()
                    self.on_unrepaired()
                    return False
                self.last = weakref.ref(result)
            return self.recheck is None or self.recheck()
        finally:
            _fenv.resume(saved)

    cdef int add_one(self, result) except -1:
        record, watch = self.record, self.watch
        record.count += 1
        if self.shows == BIRTH:
            watch.births += 1
            self.origin.serial = waiting.serials
            if flags.polled and record.reason is None and self.instruction.polls < FIRST_POLLS // 2:
                poll_anew(self.map)  # Code with a fault is not left to itself.
            if watch.repeat_listeners and record.reason is None and not self.is_pending:
                saved = _fenv.pause()
                try:
                    for listener in watch.repeat_listeners:
                        listener(record)
                finally:
                    _fenv.resume(saved)
        self.count += 1
        if self.count > REPEATS_BEFORE_MUTING and self.shows != REPAIRED_WITHIN:
            if isinstance(result, float) or small_ndarray_holds(result) >= 0:
                self.instruction.muted = self.map.has_muted = True
                repeats.credit = MUTING_CREDIT
                hooks.expect_quietly(self.map, 2 * self.instruction.first)
        return 0


cdef class Repeats:
    cdef bint count(self, Step step, result) except -1:
        """Count a step's events if a tally covers each. Returns whether the rule can be spared."""
        cdef Event event
        cdef Tally known
        cdef Step selecting
        cdef Py_ssize_t index
        cdef list own = self.tallies.get(<size_t>step.map.at(step.offset)), matches = []
        if not own or step.candidates:
            return False
        # Each worker thread brings its own events, but the result is scanned once for each kind.
        cdef int[(NAN | INF) + 1] scanned = [-1, -1, -1, -1]
        for event in step.events:
            for known in own:
                if known.kind == event.kind and known.fits(event, step, result, scanned):
                    matches.append(known)
                    break
            else:
                return False
        for known in matches:
            if not known.still_holds(result):
                return False
        for index in range(len(matches)):
            event, known = step.events[index], matches[index]
            if known.shows == SELECTED:
                selecting = wait_briefly(step.frame, step.map, step.map.at(known.selector), DONE)
                selecting.events.append(event)
                selecting.tally = [known] if selecting.tally is None else [known, *selecting.tally]
            else:
                event.claimed = True
                known.add_one(result)
        return True

    cdef bint confirm(self, Step step, result) except -1:
        """Count the tallies that have waited for this result, if it is clean."""
        cdef Tally known
        cdef Event event
        cdef list waited = step.tally
        cdef int bits = 0
        step.tally = None
        for event in step.events:
            bits |= NAN if event.kind == "invalid" else INF
            for known in waited:
                if known.kind == event.kind:
                    break
            else:
                return False
        if result is NO_RESULT or holds(result, bits):
            for known in waited:
                known.stop()
            return False
        for known in waited:
            if known.shows == REPAIRED_WITHIN and type(result) is not known.result_type:
                return False
        for known in waited:
            known.add_one(result)
        return True

    cdef Step skip_library(self, frame):
        """The step of the user's call around a library's frame, if that is known to repair all.

        The library then runs on with the trap masked. No Python code runs here.
        """
        cdef Tally known
        cdef CodeMap mapped = frame_map(frame)
        cdef int depth = 0
        while known_owner(<object>mapped.code) != USER:
            frame, depth = frame.f_back, depth + 1
            if frame is None or depth > MOST_LIBRARY_FRAMES:
                return None
            mapped = frame_map(frame)
        own = self.tallies.get(<size_t>mapped.at(PyFrame_GetLasti(<PyFrameObject *>frame)), ())
        cdef list within = [each for each in own if (<Tally>each).shows == REPAIRED_WITHIN]
        if not (depth and within):
            return None
        for known in within:
            if not known.is_current():
                return None
        cdef Step step = wait(frame, NEXT)
        step.tally = within
        return step

    cdef int mute(self, frame, CodeMap mapped, Instruction *instruction) except -1:
        """Run the next instruction without traps, if it cannot clear a flag or call back."""
        cdef list operands = mapped.operands(frame, 2 * instruction.head, False)
        if not operands or instruction.role not in (CALL, OPERATOR):
            return 0
        for operand in operands[instruction.role == CALL:]:
            if type(operand) is float or type(operand) is int:
                continue
            if small_ndarray_holds(operand) >= 0 and not instruction.is_augmented:
                continue
            if not (isinstance(operand, float) and type(operand).__module__ == "numpy"):
                return 0
        if instruction.role == CALL and not is_plain_function(instruction, operands[0]):
            return 0
        cdef Step step = wait_briefly(frame, mapped, instruction, NEXT)
        step.operands = operands
        if not flags.polled and not step.is_muted:
            step.is_muted, step.unmuted = True, _fenv.mute()
        return 0


repeats = Repeats()
repeats.tallies = {}


cdef bint is_plain_function(Instruction *instruction, callee) except -1:
    if type(callee) is BuiltinFunctionType:
        return callee.__module__ in ("math", "builtins")
    cdef int known = checks.traits(instruction, callee)
    return known & (traits.READS_FLAGS | traits.HIDES_FLAGS) == traits.READS_FLAGS


def forget():
    cdef Tally known
    for own in repeats.tallies.values():
        for known in own:
            known.instruction.muted = known.map.has_muted = False
    repeats.tallies.clear()
    repeats.credit = repeats.in_libraries = 0
