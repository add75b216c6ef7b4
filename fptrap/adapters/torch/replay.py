"""Looking inside a call whose result or gradients were bad, by running it again op by op."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from fptrap.adapters.torch import forward, isolation, nodes, ops, private, trees
from fptrap.adapters.torch._hot import walk
from fptrap.adapters.torch._lines import trace
from fptrap.adapters.torch.isolation import Refused, Undo
from fptrap.adapters.torch.lineage import Lineage, Origin
from fptrap.adapters.torch.marks import Marker, bits_of
from fptrap.runtime.sensing import Event
from fptrap.sensors.stacks import Stack
from fptrap.system.patches import Patch, around

SHARDED = "it communicates with other ranks"
_NARROW = (torch.float16, torch.bfloat16)


class Call:
    """A call of an outermost module or a compiled function, with all that it takes to repeat it."""

    def __init__(
        self, callee: Any, args: Any, kwargs: dict[str, Any], stack: Stack, device_types: set[str]
    ) -> None:
        self.callee, self.stack, self.is_compiled = callee, stack, False
        self.is_training = getattr(callee, "training", None)
        #: The tensors among the arguments, without their history, and what those were like.
        self.tensors: list[tuple[torch.Tensor, int, bool]] = []
        with private.no_torch_function():
            self.arguments = trees.map_tensors(self._keep, (args, kwargs))
        self.has_grad = torch.is_grad_enabled()
        self.is_inference = torch.is_inference_mode_enabled()
        self.autocast = {
            each: torch.get_autocast_dtype(each)
            for each in ("cpu", *device_types)
            if torch.is_autocast_enabled(each)
        }
        #: By type of device: the state of its generator; and for an accelerator, its index.
        self.random: dict[str, torch.Tensor] = {}
        self.index: int | None = None
        #: The numbers of the nodes that it made, once it has ended.
        self.nodes = range(first := private.next_node_number(), first)
        #: By node's number and position there, the position among the call's outputs.
        self.outputs: dict[int, dict[int, int]] = {}
        #: The gradients that have arrived at those, by position.
        self.gradients: dict[int, torch.Tensor] = {}
        #: Whether it has run a backward pass of its own, and so may have changed the weights.
        self.has_trained = False
        #: Why it cannot be replayed, if that is known beforehand.
        self.refusal: str | None = None
        #: As they were before the call, if it is to be saved.
        self.buffers: dict[str, torch.Tensor] | None = None

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.callee, torch.nn.Module) and private.is_sharded(self.callee)

    def keep_random(self, device_types: set[str]) -> None:
        self.random = {"cpu": torch.get_rng_state()}
        for each in device_types - {"cpu"}:
            self.index = torch.get_device_module(each).current_device() if each != "mps" else None
            self.random[each] = torch.get_device_module(each).get_rng_state()

    def again(self, stack: Stack) -> Call:
        """As a CUDA graph has just made it, whose next launch will overwrite the arguments."""
        made = copy.copy(self)
        made.stack, made.tensors = stack, []
        with private.unobserved():
            made.arguments = trees.map_tensors(
                lambda tensor: made._keep(tensor.clone()), self.arguments
            )
        made.tensors = [
            (*new[:2], old[2]) for new, old in zip(made.tensors, self.tensors, strict=True)
        ]
        return made

    def keep_buffers(self) -> None:
        with private.unobserved():
            self.buffers = {name: each.clone() for name, each in self.callee.named_buffers()}

    def release(self) -> None:
        """Its nodes may live on, as in a list of losses."""
        if self.buffers is None:
            self.arguments, self.tensors = None, []

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        kept = tensor if tensor.grad_fn is None else private.detached(tensor)
        self.tensors.append((kept, private.version(kept), tensor.requires_grad))
        return kept


@dataclass
class Capture:
    """What has been put into a CUDA graph. The tensors are those that each launch writes."""

    #: With their outputs.
    calls: list[tuple[Call, list[torch.Tensor]]] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    leaves: list[torch.Tensor] = field(default_factory=list)
    has_step: bool = False

    def add(self, call: Call, outputs: list[torch.Tensor]) -> None:
        self.calls.append((call, list(map(private.detached, outputs))))
        for position, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.register_hook(functools.partial(call.gradients.__setitem__, position))  # type: ignore[no-untyped-call]


@dataclass
class Outcome:
    """What a replay has shown."""

    #: The origins of the bad elements of its outputs.
    origins: list[Origin] = field(default_factory=list)
    #: The births that reached a gradient.
    births: list[nodes.Birth] = field(default_factory=list)
    bits: int = 0
    is_random: bool = False


class ReachedBackward(BaseException):
    """The call has come to a backward pass of its own, and so its outputs are these losses."""


class _Ops(TorchDispatchMode):
    """Marks each op, and reads the marks at once."""

    def __init__(self, call: Call, undo: Undo, is_widened: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self._undo, self._is_widened = call, undo, is_widened
        self._marker, self.lineage = Marker(), Lineage("_fptrap_replayed")
        self.is_random = False
        #: The births since the last node.
        self.events: list[Event] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def mark(self, operands: list[Any], copy: bool = True) -> list[Any]:
        with private.unobserved():
            marks = self._marker.mark(operands, copy)
            self.lineage.attach(marks)
            self._marker.read()
        return marks

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._undo.before_op(overload, args, kwargs)
        self.is_random |= torch.Tag.nondeterministic_seeded in overload.tags
        op = ops.op(overload.name())
        if self._is_widened and not op.writes and overload.name() != "aten::view.dtype":
            args, kwargs = trees.map_leaves(_widened, (args, kwargs))
        is_marked = not self._is_widened and ops.computes(overload.name())
        kept = self.mark(op.inputs(args, kwargs)) if is_marked and op.overwrites else None
        result = overload(*args, **kwargs)
        self._undo.after_op(overload, result)
        if is_marked:
            outputs = self.mark(op.outputs(args, kwargs, result), copy=False)
            if bits_of(outputs) or self.lineage.open:
                here = trace()
                here.stack.extend(self._call.stack)
                inputs = kept or self.mark(op.inputs(args, kwargs))
                with private.unobserved():
                    born = self.lineage.follow(op, inputs, outputs, here, threading.get_ident())
                self.events += [each.event for each in born]
        return result


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _without_checkpoint(original: Any, function: Any, *args: Any) -> Any:
    """The old kind of checkpoint does not work with `autograd.grad`."""
    return function(*args[1:]) if isolation.is_rehearsing() else original(function, *args)


def _eagerly(original: Callable[[Any], Any], callback: Any) -> Any:
    return None if isolation.is_rehearsing() else original(callback)


_checkpoint = Patch(torch.utils.checkpoint.CheckpointFunction, "apply", around(_without_checkpoint))


@functools.cache
def _stance(compiler: Any) -> Patch:
    return Patch(compiler, private.STANCE, around(_eagerly))


@contextlib.contextmanager
def _as_then(call: Call, is_widened: bool) -> Iterator[None]:
    """The replay's thread ends with it, so only what threads share has to be put back."""
    modules = {each: torch.get_device_module(each) for each in call.random.keys() - {"cpu"}}
    if call.index:
        torch.accelerator.set_device_index(call.index)
    if modules:  # This thread's stream need not be the program's.
        torch.accelerator.synchronize()
    now = {each: module.get_rng_state() for each, module in modules.items()}
    for each, dtype in () if is_widened else call.autocast.items():
        torch.set_autocast_enabled(each, True)
        torch.set_autocast_dtype(each, dtype)
    torch.set_autocast_cache_enabled(False)
    torch.autograd.set_multithreading_enabled(False)
    try:
        for each, module in modules.items():
            module.set_rng_state(call.random[each])
        torch.set_rng_state(call.random["cpu"])
        with torch.inference_mode(call.is_inference):
            torch.set_grad_enabled(call.has_grad and not is_widened)
            yield
    finally:
        for each, module in modules.items():
            module.set_rng_state(now[each])
            torch.accelerator.synchronize()


def _run(call: Call, backward: bool, is_widened: bool, undo: Undo) -> Outcome:
    kept = iter(call.tensors)

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        learns = next(kept)[2]
        return private.detached(tensor).requires_grad_() if learns else tensor

    callee = private.unwrapped(call.callee)
    args, kwargs = trees.map_tensors(fresh, call.arguments)
    mode = _Ops(call, undo, is_widened)
    with _as_then(call, is_widened), isolation.Undoing(undo):
        if isinstance(callee, torch.nn.Module) and call.is_training not in (None, callee.training):
            for module in callee.modules():
                undo.keep_module(module)
                module.training = bool(call.is_training)
        with mode:
            try:
                outputs = trees.tensors_in(callee(*args, **kwargs))
            except ReachedBackward as reached:
                outputs = list(reached.args)
        marks = mode.mark(outputs, copy=False)
        outcome = Outcome(bits=bits_of(marks))
        with private.unobserved():
            for mark in marks:
                outcome.origins += mode.lineage.take_in(mark, call.stack) if mark else ()
        if backward:
            outcome.births = _run_backward(call, outputs, mode)
    outcome.origins, outcome.is_random = list(dict.fromkeys(outcome.origins)), mode.is_random
    return outcome


def _run_backward(call: Call, outputs: list[Any], mode: _Ops) -> list[nodes.Birth]:
    """`grad` touches neither `.grad` nor the hooks that DDP has on the leaves' nodes."""
    roots = [outputs[position] for position in call.gradients]
    graph, hooked, leaves = walk([each.grad_fn for each in roots], nodes.MOVERS)
    search = nodes.Search(graph, hooked, call.stack)

    def after_node(made: Any, incoming: Any) -> None:
        events, mode.events = mode.events, []
        if bits_of(marks := mode.mark(made, copy=False)):
            with private.unobserved():
                given = nodes.values_of(mode.mark(incoming))
                search.judge(private.current_node(), nodes.values_of(marks), given, events)

    mode.events = []
    handles = [node.register_hook(after_node) for node in hooked]
    try:
        with mode:
            gradients = torch.autograd.grad(
                roots,
                [each.variable for each in leaves],
                list(call.gradients.values()),
                retain_graph=True,
                allow_unused=True,
            )
    finally:
        for handle in handles:
            handle.remove()
    marks = mode.mark(list(gradients), copy=False)
    return search.reaching([leaf for leaf, m in zip(leaves, marks, strict=True) if m and m.bits])


def run(call: Call, backward: bool = False, is_widened: bool = False) -> Outcome:
    """Raises Refused. If it `is_widened`, it computes in float32 what it did in 16 bits."""
    if call.refusal or call.arguments is None:
        raise Refused(call.refusal or "its arguments are gone")
    if any(private.version(tensor) != version for tensor, version, _ in call.tensors):
        raise Refused("an argument has been changed since")
    if call.is_sharded:
        raise Refused(SHARDED)
    patches = [_checkpoint, *map(_stance, private.loaded_compiler())]
    with forward.noting():
        work = functools.partial(_run, call, backward, is_widened)
        return isolation.rehearse(work, patches)
