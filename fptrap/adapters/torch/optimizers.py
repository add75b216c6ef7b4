"""Optimizer steps: no bad gradient goes in, and a fault within names the parameter and the step.

A step is seen by the `record_function` that torch opens around it. Dynamo ignores those, whereas
a step hook would make it compile a compiled step again.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from _thread import get_ident
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.optim import Optimizer

from fptrap.adapters.torch import calls, escapes, facts, hints, history, private, weights
from fptrap.adapters.torch._hot import DTYPES, are_alike, gradients_of, holds, norm
from fptrap.adapters.torch._routine import routine
from fptrap.adapters.torch.device import Unmarked, device
from fptrap.adapters.torch.lineage import Origin
from fptrap.adapters.torch.marks import bits_of, elements_of
from fptrap.adapters.torch.patches import patch_around, shielded
from fptrap.adapters.torch.scaling import scaling
from fptrap.cpython.bytecode import variable
from fptrap.model import kinds
from fptrap.runtime import scope, sensing
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Paused
from fptrap.values.arrays import NAN

#: On a device, weights and their state are checked at each power of two, and at this interval.
STATE_EVERY = 64


@dataclass
class _History:
    steps: int = 0
    names: dict[int, str] | None = None
    #: The ids of its parameters, and of those on a device that are known to be bad.
    parameters: set[int] = field(default_factory=set)
    bad: set[int] = field(default_factory=set)
    #: The storages of its parameters on a device.
    storages: set[int] = field(default_factory=set)
    #: How many groups of parameters its last step has sorted for foreach or fused kernels.
    sorted_groups: int = 0


_histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()
#: The ids of the optimizers that have taken no step unwatched since their last watched one.
_up_to_date: set[int] = set()
#: By thread.
_stepping: dict[int, _Step] = {}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _belongings(optimizer: Optimizer, parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """A parameter and its state."""
    yield parameter
    state = optimizer.state.get(parameter, {})
    yield from (each for each in state.values() if isinstance(each, torch.Tensor))


def _step_facts(optimizer: Optimizer, parameter: Any, number: int) -> facts.Facts:
    found: facts.Facts = {}
    name = None
    for group in optimizer.param_groups:
        for position, each in enumerate(group["params"]):
            if each is parameter:
                name = _name(optimizer, group, position)
                dtype = DTYPES.get(parameter.dtype, (None,))[0]
                found["hint"] = hints.for_eps(group.get("eps"), dtype)
    facts.add_details(found, parameter=name, step=f"{number} ({type(optimizer).__name__})")
    return found


def _name(optimizer: Optimizer, group: dict[str, Any], position: int) -> str | None:
    if "param_names" in group:
        return str(group["param_names"][position])
    record = _histories[optimizer]
    if record.names is None:
        record.names = {id(tensor): name for name, tensor in weights.everywhere()}
    return record.names.get(id(group["params"][position]))


def _steps_taken(optimizer: Optimizer) -> int:
    """As its state tells; 0 for an optimizer that does not count, such as SGD."""
    step: object = next(iter(optimizer.state.values()), {})
    with Paused(), private.unobserved():
        count = step.get("step", 0) if isinstance(step, dict) else 0
        return int(count) if not isinstance(count, torch.Tensor) or count.is_cpu else 0


def describe(found: facts.Facts, value: object, frame: FrameType) -> None:
    """Add the facts of the step that this thread is in, if any. `value` shows the fault."""
    if (step := _stepping.get(get_ident())) is None:
        return
    optimizer = step.optimizer
    owners = (
        parameter
        for parameter in _parameters(optimizer)
        if any(each is value for each in _belongings(optimizer, parameter))
    )
    # For a temporary, the parameter is the one that the optimizer's loop has come to.
    parameter = next(owners, variable(frame, "param", variable(frame, "p")))
    facts.merge(found, _step_facts(optimizer, parameter, _histories[optimizer].steps))


def _describer(step: _Step, owners: list[torch.Tensor]) -> Callable[[int], facts.Facts]:
    return lambda position: _step_facts(step.optimizer, owners[position], step.number)


@dataclass(slots=True)
class _Step:
    optimizer: Optimizer
    record: _History
    #: With a closure, the gradients are made within the step.
    has_closure: bool
    number: int = 0
    is_routine: bool = False
    is_on_device: bool = False
    bad_gradients: bool = False
    unmarked: Unmarked | None = None
    #: The verdict on its gradients, while that is put off.
    verdict: Callable[[], None] | None = None


def is_stepping() -> bool:
    return bool(_stepping)


def will_step(leaves: Iterable[torch.Tensor]) -> bool:
    """Whether an optimizer that has been seen before will look at these gradients."""
    known = [each.parameters for each in list(_histories.values())]
    return any(id(leaf) in parameters for leaf in leaves for parameters in known)


@shielded
def _before_step(optimizer: Optimizer, has_closure: bool) -> None:
    if (record := _histories.get(optimizer)) is None:
        record = _histories[optimizer] = _History()
    step = _stepping[get_ident()] = _Step(optimizer, record, has_closure)
    step.is_on_device = bool(device.types) and device.covers_any(_parameters(optimizer))
    if id(optimizer) not in _up_to_date:
        parameters = _parameters(optimizer)
        _up_to_date.add(id(optimizer))
        record.steps = _steps_taken(optimizer) or record.steps
        record.parameters, record.bad = set(map(id, parameters)), set()
        if step.is_on_device:
            with private.unobserved():
                plain = [each for each in map(elements_of, parameters) if each is not None]
                record.storages = set(map(private.storage_identity, plain))
            device.put_off.run()  # An optimizer that is done with must not be kept alive.
            marks = device.survey(parameters)
            device.later(lambda: _newly_bad(record, parameters, marks))
    step.number = record.steps = record.steps + 1
    sorts_all = record.sorted_groups == len(optimizer.param_groups)
    record.sorted_groups = 0
    if has_closure:
        return
    verdict = _measure_gradients(step)
    if sorts_all and step.is_on_device and type(optimizer).__module__.startswith("torch.optim."):
        step.verdict = verdict
    else:
        verdict()


def _after_sorting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The last moment before torch's own optimizers write. The device has had work until now."""
    groups = original(*args, **kwargs)
    if (step := _stepping.get(get_ident())) and step.unmarked:
        step.record.sorted_groups += 1
        if step.verdict:
            step.unmarked.__exit__()
            _conclude(step)
            _raise_before_step()
            step.unmarked.__enter__()
    return groups


@shielded
def _conclude(step: _Step) -> None:
    verdict, step.verdict = step.verdict, None
    if verdict:
        verdict()


def _raise_before_step() -> None:
    try:
        sensing.raise_pending()
    except BaseException:
        _stepping.pop(get_ident(), None)
        raise


@shielded
def after_backward() -> None:
    if (step := _stepping.get(get_ident())) and private.current_node() is None:
        _measure_gradients(step)()
        if step.is_on_device:
            private.mark_here(False)


def _measure_gradients(step: _Step) -> Callable[[], None]:
    """Anything may have written them since the backward pass. Returns what gives the verdict."""
    gradients = gradients_of(step.optimizer.param_groups)
    size: Any = norm(gradients)
    marks = []
    if step.is_on_device:
        device.is_training = True
        size = _norm_on_device(gradients) if size is None else size
        marks = device.mark([size]) if isinstance(size, torch.Tensor) else []
        if marks:
            device.vouch(gradients, marks[0])
    return functools.partial(_check_gradients, step, gradients, size, marks)


def _check_gradients(step: _Step, gradients: list[Any], size: Any, marks: list[Any]) -> None:
    optimizer = step.optimizer
    if step.is_on_device:
        device.read(everything=True, is_urgent=bool(marks))
    is_bad = bits_of(marks) if marks else type(size) is not float or not math.isfinite(size)
    history.begin_step(step.record.steps, size, optimizer.param_groups[0].get("lr"))
    # A fused optimizer is told of an overflow, and skips the step by itself.
    if is_bad and getattr(optimizer, "found_inf", None) is None:
        describe = _describer(step, _parameters(optimizer))
        step.bad_gradients = _judge_gradients(step, gradients, describe)
    escapes.training.has_bad_gradients, escapes.training.unseen_pass = False, None


def _norm_on_device(gradients: list[Any]) -> torch.Tensor | None:
    """In three kernels. None unless they are all on one device."""
    with Paused(), private.unobserved():
        tensors = [each for each in gradients if each is not None]
        if not are_alike(tensors):
            tensors = [each for each in map(elements_of, tensors) if each is not None]
            if len({each.device for each in tensors}) != 1:
                return None
        if tensors[0].is_cpu:
            return None
        is_narrow = all(each.itemsize == 2 for each in tensors)
        norms = private.norms(tensors, 2, dtype=torch.float32 if is_narrow else None)
        size: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return size


def _judge_gradients(
    step: _Step, gradients: list[Any], describe: Callable[[int], facts.Facts]
) -> bool:
    if step.is_on_device:
        marks = device.mark_now(gradients)
        is_bad = bool(bits_of(marks))
    else:
        is_bad = bool(holds(gradients))
    if is_bad and step.is_on_device and not escapes.training.has_bad_gradients:
        escapes.blame_unseen_pass(marks)
    if is_bad and not scaling.used_unchecked() and not escapes.training.has_bad_gradients:
        if step.is_on_device:
            device.reach(marks, "a gradient", describe)
            device.read()
        else:
            _found_bad(gradients, describe, "a gradient")
    return is_bad


def _found_bad(tensors: list[Any], describe: Callable[[int], facts.Facts], where: str) -> None:
    position = next(index for index, tensor in enumerate(tensors) if holds(tensor))
    escapes.reached(tensors[position], where, describe(position))


@shielded
def _after_step() -> None:
    if (step := _stepping.pop(get_ident(), None)) is None:
        return
    if step.unmarked:
        step.unmarked.__exit__()
    _conclude(step)
    optimizer = step.optimizer
    if step.is_on_device:
        private.mark_here(not calls.here.is_inside)
        device.catch_up()
        _mark_weights(step)
    else:
        watch = scope.watch_for()[0]
        # Flags do not show what a worker thread has done in place.
        unseen = watch is not None and watch.backend == "flags" and not watch.births
        if sensing.candidates() or (unseen and not step.bad_gradients):
            owners, tensors = _with_state(optimizer)
            if holds(tensors):
                _found_bad(tensors, _describer(step, owners), "a weight or its state")
                step.bad_gradients = True
    if step.bad_gradients:
        escapes.spoil([] if step.is_on_device else _parameters(optimizer))
    history.end_step()


def _with_state(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The parameters and their state, and for each of those its parameter."""
    with private.no_torch_function():
        pairs = [(p, each) for p in _parameters(optimizer) for each in _belongings(optimizer, p)]
    return [owner for owner, _ in pairs], [tensor for _, tensor in pairs]


def _mark_weights(step: _Step) -> None:
    """Bad weights show in the next outputs, and stay bad, as a bad state does."""
    count, stack = step.number, stacks.capture()
    is_due = count.bit_count() == 1 or count % STATE_EVERY == 0
    check = functools.partial(_check_weights, step, stack, with_state=is_due)
    device.put_off.add(id(step.optimizer), step.record.storages, check)
    if is_due or step.bad_gradients:
        device.put_off.run()


def _check_weights(step: _Step, stack: stacks.Stack, with_state: bool) -> None:
    optimizer, record = step.optimizer, step.record
    owners = tensors = _parameters(optimizer)
    if with_state:
        owners, tensors = _with_state(optimizer)
    if device.is_plainly_clean(tensors):
        return
    marks, describe = device.survey(tensors), _describer(step, owners)

    def judge() -> None:
        # One that has an origin was bad before the step.
        bad = [at for at in _newly_bad(record, owners, marks) if not marks[at].memory[0].origins]
        if bad and not step.bad_gradients:
            mark, found = marks[bad[0]], describe(bad[0])
            infinite = kinds.DIVBYZERO if found.get("hint") else kinds.OVERFLOW
            found |= {"operation": f"{type(optimizer).__name__}.step", "dtype": mark.dtype}
            mark.value()
            event = Event(kinds.INVALID if mark.bits & NAN else infinite, facts=found)
            birth = Origin(event, stack, mark)
            escapes.arrived([birth], "a weight", {})
        else:
            birth = Origin(Event(kinds.INVALID), stack, None, is_reported=True)
        for position in bad:
            device.lineage.give_out(marks[position], [birth])

    device.later(judge)


def _newly_bad(record: _History, owners: list[Any], marks: list[Any]) -> list[int]:
    bad = [position for position, mark in enumerate(marks) if mark and mark.bits]
    new = [position for position in bad if id(owners[position]) not in record.bad]
    record.bad.update(id(owners[position]) for position in bad)
    return new


def _step_routinely(optimizer: Optimizer) -> bool:
    """False if the gradients need a closer look."""
    size, record = norm(gradients_of(optimizer.param_groups)), _histories.get(optimizer)
    if size is None or record is None or not math.isfinite(size):
        return False
    record.steps += 1
    _stepping[get_ident()] = _Step(optimizer, record, False, record.steps, is_routine=True)
    history.begin_step(record.steps, size, optimizer.param_groups[0].get("lr"))
    return True


def _enter(original: Callable[..., Any], record: record_function) -> Any:
    caller = sys._getframe(2)
    if calls.here.capture:
        calls.here.capture.has_step = True
    args: Any = variable(caller, "args")
    kwargs: Any = variable(caller, "kwargs")
    is_plain = len(args) == 1 and not kwargs and id(args[0]) in _up_to_date
    if not (is_plain and routine.holds() and _step_routinely(args[0])) and device.is_wanted():
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        _before_step(args[0], has_closure)
        _raise_before_step()
        step = _stepping.get(get_ident())
        if step and step.is_on_device and not has_closure:
            step.unmarked = Unmarked()
            step.unmarked.__enter__()
    return original(record)


def _exit(original: Callable[..., Any], record: record_function, *exception: object) -> Any:
    if (step := _stepping.get(get_ident())) and step.is_routine and not sensing.candidates():
        del _stepping[get_ident()]
        history.end_step()
    else:
        _after_step()
    return original(record, *exception)


patches = [
    patch_around(record_function, "__enter__", _enter, private.STEP_CODE),
    patch_around(record_function, "__exit__", _exit, private.STEP_CODE),
]
if hasattr(*private.GROUP_SORTER):
    patches.append(patch_around(*private.GROUP_SORTER, _after_sorting))


def stop() -> None:
    _up_to_date.clear()
    history.forget()
    routine.end()
    escapes.forget()
