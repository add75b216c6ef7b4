"""PyTorch.

untrapped   CPU ops that raise no hardware exception, through `guards` on the `ops`
_casts      and `_roots`: native calls that are made to trap
guards      put into the dispatcher, and taken out when `_traffic` allows
_bypass     harmless calls of the most common ops go past their guards
device      tensors on a GPU, which leave `marks` and `surveys` that `lineage` follows late
calls       models on a device and `compiled` functions: their ends, and a `replay` in `isolation`
graphs      the calls and passes within a CUDA graph
backward    chooses between `host_passes` and `device_passes`, both of which are `passes`
nodes       are judged in those, with their `forward` `_lines`
optimizers  the gradients and weights of a step; `scaling`, `ranks` and `escapes` decide
batches     a DataLoader's samples, and `weights` by name: where bad values come in
callees     what torch's functions do to a bad value
_routine    when a step may take a short way, on which the `_engine` tells of events
history     the step and its run-up; `facts`, `births` and `hints` add the rest of a report
private     all use of torch's private API
"""

from __future__ import annotations

import weakref
from types import CodeType, FrameType

import torch

from fptrap import symbols
from fptrap.adapters.torch import (
    _engine,
    backward,
    batches,
    callees,
    calls,
    compiled,
    escapes,
    facts,
    forward,
    graphs,
    hints,
    history,
    ops,
    optimizers,
    private,
    ranks,
    saving,
    untrapped,
    weights,
)
from fptrap.adapters.torch._hot import view
from fptrap.adapters.torch._lines import trace
from fptrap.adapters.torch.device import device
from fptrap.adapters.torch.guards import guards
from fptrap.adapters.torch.marks import elements_of
from fptrap.adapters.torch.patches import shielded
from fptrap.adapters.torch.scaling import scaling
from fptrap.cpython.bytecode import variable
from fptrap.cpython.expressions import named_values
from fptrap.explain.hints import hint_for
from fptrap.model import kinds
from fptrap.model.fault import Fault
from fptrap.runtime import scope, sensing
from fptrap.runtime.sensing import Adapter, Candidate, Origin
from fptrap.sensors import stacks
from fptrap.values import search
from fptrap.values.arrays import INF, NAN

_OPS = {"divide": "div", "multiply": "mul", "subtract": "sub", "power": "pow", "half": "to"}


def _is_mask_kept(candidate: Candidate, frame: FrameType) -> bool:
    """Whether a library has pushed a mask, made of the lowest number there is, on to -inf."""
    carrier = candidate.carrier and candidate.carrier.owner
    if candidate.kind != kinds.OVERFLOW or sensing.is_user(frame):
        return False
    if not isinstance(carrier, torch.Tensor) or carrier.is_complex():
        return False
    with private.unobserved():
        for each in named_values(frame, candidate.stack[0][1]):
            if type(each) is torch.Tensor and each.dtype == carrier.dtype and each.is_cpu:
                was_lowest = each == torch.finfo(each.dtype).min
                if each.shape == carrier.shape and torch.equal(~carrier.isfinite(), was_lowest):
                    return torch.equal(carrier.isneginf(), was_lowest) and bool(was_lowest.any())
    return False


def _mode() -> tuple[bool, ...]:
    """What the choice of sensors depends on."""
    return scope.asked_for("marks"), scope.asked_for("save"), untrapped.has_traps()


class _Torch(Adapter):
    selectors = callees.SELECTORS

    def __init__(self) -> None:
        self._patches = [*scaling.patches]
        self._patches += backward.patches if private.has(private.BACKWARD) else []
        self._patches += optimizers.patches if private.has(private.STEPS) else []
        self._patches += batches.patches() if private.has(private.LOADERS) else []
        #: The outermost module around the latest birth.
        self._model: weakref.ref[torch.nn.Module] | None = None
        self._accelerator = private.accelerator_type()
        self._patches += graphs.patches if self._accelerator == "cuda" else []
        self._device_in_use = self._open = False
        if self._accelerator and private.has(private.GUARDS):
            private.when_in_use(self._accelerator, self._watch_device)

    def start(self) -> None:
        self._open, self._mode = True, _mode()
        for phrase in private.lacking():
            sensing.unwatched(phrase)
        if private.has(private.GUARDS):
            if scope.asked_for("marks"):
                self._watch("cpu")
            else:
                untrapped.start()
            if self._device_in_use:
                self._watch_device()
        _engine.connect()
        if private.has(private.FORWARD_LINES):
            forward.start()
        for patch in self._patches:
            patch.apply()
        if private.has(private.CALLS):
            compiled.start()
            if scope.asked_for("save"):
                calls.watch_modules(keep_latest=True)

    def adjust(self) -> None:
        if self._mode != _mode():
            self.settle()
            self.stop()
            self.start()

    def _watch(self, device_type: str) -> None:
        device.watch(device_type)
        forward.keep_to_anomaly_mode()
        if private.has(private.CALLS):
            calls.watch_modules(keep_latest=False)
            compiled.start()

    @shielded
    def _watch_device(self) -> None:
        self._device_in_use = True
        if self._open and self._accelerator and not private.is_in_bad_fork(self._accelerator):
            self._watch(self._accelerator)

    def stop(self) -> None:
        self._open = False
        guards.switch_off()
        untrapped.stop()
        device.stop()
        forward.stop()
        calls.stop()
        compiled.stop()
        batches.forget()
        optimizers.stop()
        scaling.begin_step()
        for patch in self._patches:
            patch.undo()

    def settle(self) -> None:
        device.check_weights()
        device.read(everything=True)
        scaling.summarise()

    def is_generated(self, code: CodeType) -> bool:
        return private.is_generated(code)

    def traits(self, callee: object) -> int:
        return callees.traits_of(callee)

    def claims(self, value: object) -> bool:
        if not (device.types and isinstance(value, torch.Tensor)):
            return False
        with private.no_torch_function():
            return "cpu" in device.types or (device.covers(value) and value.is_floating_point())

    def catch_up(self, value: object) -> None:
        device.read()
        if (plain := elements_of(value)) is not None:
            escapes.downloaded(device.lineage.origins_in(plain.untyped_storage()), value, [])

    def excuse(self, candidate: Candidate, frame: FrameType) -> str | None:
        is_tensor = issubclass(candidate.born_in or torch.Tensor, torch.Tensor)
        if is_tensor and callees.is_on_garbage(*stacks.user_place(candidate.stack)):
            return "its input is uninitialised memory"
        return scaling.excuse(candidate)

    def blamed(self, origin: Origin) -> None:
        if escapes.training.culprits is None:
            weights.name_entry(origin)
            batches.name_sample(origin.fault)
        if (fate := (origin.fault.fate or "").removeprefix("reached ")) in escapes.ENDS:
            facts.add_details(vars(origin.fault), found_in=fate)
        self._add_step(origin.fault)
        saving.save_step(origin.fault)
        ranks.announce(origin.fault)

    def describe(self, candidate: Candidate, frame: FrameType) -> None:
        if _is_mask_kept(candidate, frame):
            sensing.dismiss(candidate, "a mask has gone from the lowest number to -inf")
            return
        value = candidate.carrier and candidate.carrier.owner
        found = candidate.facts
        node = private.current_node()
        here = trace(frame)
        self._model = here.outer
        facts.add_details(found, module=facts.module_path(here))
        # A checkpoint runs the forward pass again within a node, and that is no backward fault.
        if node is not None and not any(private.is_recomputation(code) for code, _ in here.stack):
            facts.add_node(found, node.name(), facts.trace_of(node))
        if isinstance(value, torch.Tensor):
            with private.no_torch_function():
                optimizers.describe(found, value, frame)
            module = here.inner and here.inner()
            eps = variable(frame, "eps", None if module is None else vars(module).get("eps"))
            found["hint"] = found.get("hint") or hints.for_eps(eps, found.get("dtype"))

    def _add_step(self, fault: Fault) -> None:
        if history.step is not None:
            fault.when.setdefault("step", str(history.step))
            run_up = history.run_up() if fault.kind != kinds.NONFINITE else None
            if run_up and (fault.kind == kinds.OVERFLOW or run_up.grew):
                fault.run_up = run_up

    def finish(self, fault: Fault, candidate: Candidate) -> None:
        if fault.kind == kinds.NONFINITE and "received from" not in fault.details:
            return  # Until it is blamed.
        self._add_step(fault)
        model = self._model() if self._model else None
        if (
            model is not None
            and "module" in fault.details
            and candidate.is_from_inf
            and not fault.origin
        ):
            self._add_weight(fault, model)
        value = candidate.carrier and candidate.carrier.owner
        if isinstance(value, torch.Tensor) and "parameter" not in fault.details:
            batch = batches.present()
            if samples := batch and batch.samples(value, candidate.bits & (NAN | INF)):
                fault.details = {"sample": samples} | fault.details
        ranks.announce(fault)
        saving.save_step(fault)
        self._name_op(fault, candidate)

    def _add_weight(self, fault: Fault, model: torch.nn.Module) -> None:
        if escapes.training.culprits is None and (named := weights.first_bad(weights.of(model))):
            weights.explain(fault, *named)
            entry = weights.entry_of(named[1])
            fault.origin = entry.fault.location if entry else None
            fault.hint = "this follows from the bad weight; find out where that came from"

    def _name_op(self, fault: Fault, candidate: Candidate) -> None:
        name = fault.operation or ""
        is_tensor = issubclass(candidate.born_in or object, torch.Tensor) or "node" in fault.details
        if "::" in name or not (is_tensor or fault.kind == kinds.INTDIV):
            return
        functions = symbols.function_names(candidate.event.addresses)
        op = ops.in_native_stack(reversed(functions)) if private.has(private.GUARDS) else None
        # Flags, and traps in worker threads, come without the caller's native stack.
        if not op and is_tensor:
            call = None if "node" in fault.details else candidate.operation
            called = candidate.facts.get("operation") or (call.name if call else None)
            names = [_OPS.get(each, each) for each in (called, name) if each]
            op = next((f"aten::{x}" for x in names if hasattr(torch.ops.aten, x)), None)
        if op and not fault.hint:
            infinite = {each for each in fault.operands if each.endswith("inf")}
            given = bool(infinite), infinite == {"-inf"}
            fault.hint = hints.for_op(ops.base_name(op), fault.kind, fault.dtype or "", *given)
        fault.hint = fault.hint or hint_for(fault)
        fault.operation = op or fault.operation or fault.details.get("node")


search.register(torch.Tensor, view, is_buffer=True)
adapter = _Torch()
compiled.hide_fptrap()
