"""The sensor for tensors on a device, where nothing traps and each read costs a wait.

The ends of a step are marked, and so are the few ops outside any model. What is to be done about
the marks is put off until they are read, which a healthy step does once.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fptrap import _fenv
from fptrap.adapters.torch import escapes, facts, ops, private
from fptrap.adapters.torch._hot import MarkGuard, all_on_host, are_alike, holds
from fptrap.adapters.torch._lines import Trace, trace
from fptrap.adapters.torch.lineage import Lineage, Origin
from fptrap.adapters.torch.marks import Mark, Marker, bits_of, elements_of, is_costly
from fptrap.adapters.torch.ops import Op
from fptrap.adapters.torch.scaling import SKIPPED, scaling
from fptrap.adapters.torch.surveys import PutOff, Survey
from fptrap.runtime import scope, sensing
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Holding, Paused
from fptrap.system.originals import os
from fptrap.values import search
from fptrap.values.arrays import INF, NAN

#: The marks are read early once this many things wait for them, or this much memory.
MOST_WAITING, MOST_BYTES = 1024, 256 << 20
#: A birth waits for its repair through this many reads, or until the optimizer steps.
MOST_READS = 8
MOST_OPEN = 64


class _Thread(threading.local):
    #: Whether `Unmarked` has paused the CPU's sensors.
    is_muted = False


_thread = _Thread()


def watching() -> bool:
    return sensing.watching() or (_thread.is_muted and scope.watch_for()[0] is not None)


class Unmarked:
    """The ops in here leave no marks, and the host's sensors rest."""

    __slots__ = ("_saved", "_was_marking", "_was_muted")

    def __enter__(self) -> None:
        self._was_marking = private.is_marking_here()
        private.mark_here(False)
        self._saved, self._was_muted = None, _thread.is_muted
        if not _fenv.is_paused():
            self._saved, _thread.is_muted = _fenv.pause(), True

    def __exit__(self, *exception: object) -> None:
        if self._saved is not None:
            _thread.is_muted = self._was_muted
            _fenv.resume(self._saved)
            device.drop_traps()
        private.mark_here(self._was_marking)


class _Device:
    failed = staticmethod(sensing.failed)

    def __init__(self) -> None:
        #: The types of device that are being watched, and their names in the dispatcher.
        self.types: set[str] = set()
        self.backends: set[str] = set()
        #: Whether steps are read by themselves, so that the program's own waits need no read.
        self.is_training = False
        self._capturing: dict[str, Callable[[], bool]] = {}
        self._guarded: set[str] = set()
        self._libraries: list[object] = []
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._waiting: list[Callable[[], object]] = []
        self._bytes = 0
        #: Of the latest gradients, if its kernel has not been launched.
        self._survey: Survey | None = None
        self.put_off = PutOff()
        self._marker, self.lineage = Marker(), Lineage("_fptrap_memory")

    def watch(self, device_type: str) -> None:
        """The guards stay in the dispatcher. No call meets them unless its thread asks to."""
        key = private.key_for_device(device_type)
        if names := ops.marked(key) - self._guarded:
            private.open_mark_key()
            private.prepare_wrapped_numbers()
            guards = {(n, private.MARK_KEY): MarkGuard(ops.op(n), n, self) for n in names}
            self._libraries.append(private.override(guards))
            self._guarded |= names
        module = torch.get_device_module(device_type)
        if is_capturing := getattr(module, "is_current_stream_capturing", None):
            self._capturing[device_type] = is_capturing
        self.types.add(device_type)
        self.backends.add(key)
        private.mark_here(True)

    def stop(self, device_types: set[str] | None = None) -> None:
        for each in list(self.types if device_types is None else device_types):
            self.types.discard(each)
            self.backends.discard(private.key_for_device(each))
            self._capturing.pop(each, None)
            self._forget()
        self.is_training = False
        private.mark_here(bool(self.types))

    def check_weights(self) -> None:
        """Launch the checks that were put off."""
        try:
            if self.put_off and not self._that_captures():
                self.put_off.run()
        except RuntimeError as error:
            self._give_up(error)

    def catch_up(self) -> None:
        """Do what an urgent read has left, if that takes no wait."""
        if not self._marker.bytes:
            self.read()

    def after_fork(self) -> None:
        """The child of a fork cannot use its parent's device."""
        self._forget()
        self.stop(self.types - {"cpu"})

    def covers(self, tensor: torch.Tensor) -> bool:
        return bool(self.types) and tensor.device.type in self.types

    def covers_any(self, tensors: Sequence[torch.Tensor]) -> bool:
        if "cpu" in self.types:
            return True
        with private.no_torch_function():
            return not all_on_host(tensors) and any(map(self.covers, tensors))

    def is_wanted(self, op: Op | None = None) -> bool:
        if not watching():
            return False
        if self._capturing and (device_type := self._that_captures()):
            sensing.unwatched(f"the inside of captured {device_type} graphs")
            return False
        return True

    def _that_captures(self) -> str | None:
        try:
            for device_type, is_capturing in self._capturing.items():
                if is_capturing():
                    return device_type
        except RuntimeError as error:
            self._give_up(error)
        return None

    def _give_up(self, error: RuntimeError) -> None:
        """After a device-side assert, each call to the device fails."""
        reason = str(error).partition("\n")[0]
        sensing.unwatched(f"the last ops on the device, which has failed ({reason:.100})")
        self.stop(self.types - {"cpu"})

    def drop_traps(self) -> None:
        """The CPU's workers are armed, also where they stand in for a device."""
        if sensing.has_events():
            sensing.take_events()

    def is_plainly_clean(self, tensors: Sequence[Any]) -> bool:
        """Tensors on the host need no mark if they are finite and nothing is being followed."""
        if self._waiting or self.lineage.open:
            return False
        return all_on_host(tensors) and not holds(tensors)

    def mark(self, operands: Sequence[Any], copy: bool = True, inputs: int = 0) -> list[Any]:
        with Paused(), Holding(self._lock), private.unobserved():
            marks = self._marker.mark(operands, copy, inputs)
            self.lineage.attach(marks)
        return marks

    def mark_ends(
        self, inputs: Sequence[Any], outputs: Sequence[Any], shows: ops.Showing | None
    ) -> tuple[list[Any], list[Any]]:
        """Of an op or a node. Less than its whole output may do, if that `shows` elsewhere."""
        if shows and len(outputs) == 1:
            with Paused(), Holding(self._lock), private.unobserved():
                output = elements_of(outputs[0])
                if output is outputs[0] is not None and is_costly(output):
                    parts = [output.select(each, 0) for each in shows.along]
                    marks = self._marker.mark([*inputs, *parts], inputs=len(inputs))
                    witnesses = [each for each in marks if type(each) is Mark]
                    made = [self._marker.infer(output, witnesses)]
                    self.lineage.attach([*marks[: len(inputs)], *made])
                    return marks[: len(inputs)], made
        marks = self.mark([*inputs, *outputs], inputs=len(inputs))
        return marks[: len(inputs)], marks[len(inputs) :]

    def survey(self, tensors: list[Any], can_wait: bool = False) -> list[Any]:
        """For all of a model's weights or gradients. Once read, the list has marks for the bad."""
        present = [each for each in tensors if each is not None]
        if not are_alike(present) or all_on_host(present[:1]):
            return self.mark(tensors, copy=False)
        self._launch_survey()
        survey = self._survey = Survey(tensors, self._marker)
        if not can_wait:
            self._launch_survey()

        def hand_out() -> None:
            survey.hand_out()
            self.lineage.attach(filter(None, survey.marks))

        self._waiting.append(hand_out)
        return survey.marks

    def _launch_survey(self) -> None:
        survey, self._survey = self._survey, None
        if survey:
            with Paused(), Holding(self._lock), private.unobserved():
                survey.launch()

    def vouch(self, tensors: list[Any], norm: Mark) -> Survey | None:
        """The survey that waits, if it is among these tensors. Their norm then stands in for it."""
        if self._survey is None or not self._survey.is_within(tensors):
            return None
        self._survey.witness = self._survey.witness or norm
        return self._survey

    def make_room(self) -> None:
        """Before a model runs, and needs the memory that is being kept alive."""
        self._launch_survey()
        self._marker.forget_latest()
        if self._bytes > MOST_BYTES:
            self.read()

    def mark_now(self, operands: Sequence[Any]) -> list[Any]:
        """This waits."""
        marks = self.mark(operands, copy=False)
        with Paused(), Holding(self._lock), private.unobserved():
            self._marker.read()
        return marks

    def later(self, action: Callable[[], object], size: int = 0) -> None:
        """Do this once the marks made so far have been read. It keeps `size` bytes alive."""
        self._waiting.append(action)
        self._bytes += size
        if len(self._waiting) > MOST_WAITING or self._marker.bytes > MOST_BYTES:
            self.read()

    # What the guards call

    def before(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        if self._survey:
            with private.unobserved():
                used = map(elements_of, op.inputs(args, kwargs) + op.written(args, kwargs))
                if self._survey.shares_memory(x for x in used if x is not None and x.ndim):
                    self._launch_survey()
        if self.put_off and op.writes and not ops.erases(op.base):
            with private.unobserved():
                written = [x for x in map(elements_of, op.written(args, kwargs)) if x is not None]
            if self.put_off.is_among(written):
                self.put_off.run()
        if ops.asserts(op.base) and not self.is_plainly_clean(args[:1]):
            self.reach(self.mark(args[:1], inputs=1), op.name)
            self.read()  # Afterwards nothing could be read or replayed.
        return self.mark(op.inputs(args, kwargs)) if op.overwrites else None

    def after(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: Any, kept: Any
    ) -> None:
        self.drop_traps()
        if ops.erases(op.base):
            return
        if op.waits:
            self._after_wait(op.inputs(args, kwargs), result)
            return
        outputs = op.outputs(args, kwargs, result)
        inputs = op.inputs(args, kwargs) if kept is None else []
        if op.copies and outputs[0].is_cpu and not all(each.is_cpu for each in inputs):
            if not any(args[2:]):  # Or else it has not arrived yet.
                self._after_wait(inputs, outputs[0])
        elif not self.is_plainly_clean(outputs):
            given, made = self.mark_ends(inputs, outputs, ops.showing(op, args))
            self.follow_later(op, kept or given, made)

    def follow_later(self, op: Op, inputs: list[Any], outputs: list[Any]) -> None:
        if (here := trace()).stack:
            thread = threading.get_ident()
            self.later(functools.partial(self._follow, op, inputs, outputs, here, thread))

    def _after_wait(self, inputs: list[Any], result: object) -> None:
        with private.unobserved():
            is_bad = search.holds(result, NAN | INF)
        if is_bad:
            [mark], stack = self.mark(inputs[:1]), stacks.capture()
            self.later(lambda: escapes.downloaded(self.lineage.take_in(mark, stack), result, stack))
        if is_bad or not self.is_training:
            self.read()

    def _follow(
        self, op: Op, inputs: list[Any], outputs: list[Any], here: Trace, thread: int
    ) -> None:
        if self.lineage.open:
            self._end_calls(thread, stacks.user_place(here.stack))
        for birth in self.lineage.follow(op, inputs, outputs, here, thread):
            if scaling.explains(birth.event.kind, birth.stack):
                escapes.contain(birth, SKIPPED)
                birth.is_reported = True

    # Verdicts

    def reach(
        self, marks: Sequence[Any], fate: str, describe: Callable[[int], facts.Facts] | None = None
    ) -> None:
        """Note that these tensors have become the loss, or gradients."""
        self.later(functools.partial(self._reached, marks, fate, stacks.capture(), describe))

    def _reached(
        self,
        marks: Sequence[Any],
        fate: str,
        stack: stacks.Stack,
        describe: Callable[[int], facts.Facts] | None,
    ) -> None:
        for position, mark in enumerate(marks):
            if type(mark) is Mark and mark.bits:
                found = describe(position) if describe else {}
                escapes.arrived(self.lineage.take_in(mark, stack), fate, found)
                return

    def _end_calls(self, thread: int, place: stacks.Place) -> None:
        """In raise mode a birth does not wait for a repair beyond its own call."""
        watch = scope.watch_for()[0]
        if watch and watch.settings.on_fault == "raise":
            for birth in list(self.lineage.open):
                if birth.thread == thread and not birth.in_call(place):
                    self._close(birth)

    def report_held(self) -> None:
        """A birth whose value is still there comes before what a backward pass makes of it."""
        for birth in [each for each in self.lineage.open if each.holders]:
            self._close(birth)

    def _close(self, birth: Origin) -> None:
        del self.lineage.open[birth]
        if birth.holders or birth.absorbed:
            escapes.report(birth)
        elif not birth.is_reported:
            escapes.contain(birth)

    def read(self, everything: bool = False, is_urgent: bool = False) -> None:
        """Wait for the device, and judge. With `everything`, no birth waits for its repair.

        If it `is_urgent` to go on, as the device is idle, clean marks are left for the next read.
        """
        if not (self._waiting or self.lineage.open or self._marker.bytes) or private.current_node():
            return
        if self._that_captures():
            return
        with Paused(), Holding(self._lock), private.unobserved():
            try:
                if self._survey and not self._survey.witness:
                    self._launch_survey()
                self._survey = None
                self._marker.read()
                if self.put_off and self._marker.has_found:  # The weights come first.
                    later, self._waiting = self._waiting, []
                    self.put_off.run()
                    self._waiting += later
                    self._marker.read()
            except RuntimeError as error:
                self._give_up(error)
                return
            if is_urgent and not (self._marker.has_found or self.lineage.open):
                return
            waiting, self._waiting, self._bytes = self._waiting, [], 0
            self._marker.has_found = False
            for action in waiting:
                action()
            if self.lineage.open and (stack := stacks.capture()):
                self._end_calls(threading.get_ident(), stacks.user_place(stack))
            for birth in list(self.lineage.open):
                birth.reads += 1
                is_due = birth.reads > MOST_READS or len(self.lineage.open) > MOST_OPEN
                if everything or is_due or birth.is_reported or birth.absorbed:
                    self._close(birth)

    def as_one_norm(self, op: Op, inputs: list[Any], run: Callable[[], Any]) -> Any:
        """For a function that has an op for each of its many inputs."""
        with Unmarked():
            result = run()
        if not self.is_plainly_clean([result]):
            made = self.mark([result])
            survey = made[0] and self.vouch(inputs, made[0])
            given = survey.marks if survey and survey.count == len(inputs) else self.survey(inputs)
            here, thread = trace(), threading.get_ident()
            self.later(lambda: None if bits_of(given) else self._follow(op, [], made, here, thread))
        return result


device = _Device()
scaling.read = device.read
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=device.after_fork)
