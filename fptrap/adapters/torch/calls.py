"""Calls that are watched at their ends: compiled functions, and on a device the outermost module.

Nothing is done for the ops inside. The call is noted, and replayed if what comes out of it is bad.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch

from fptrap.adapters.torch import (
    escapes,
    forward,
    isolation,
    nodes,
    ops,
    private,
    replay,
    trees,
    weights,
)
from fptrap.adapters.torch._hot import holds
from fptrap.adapters.torch.device import Unmarked, device
from fptrap.adapters.torch.isolation import Refused
from fptrap.adapters.torch.lineage import Origin
from fptrap.adapters.torch.marks import bits_of
from fptrap.adapters.torch.patches import patch_around, shielded
from fptrap.adapters.torch.replay import Call, Capture
from fptrap.model import kinds
from fptrap.model.fault import Because
from fptrap.runtime.sensing import Event
from fptrap.sensors import stacks
from fptrap.sensors.atomic import Paused
from fptrap.system.patches import Patch
from fptrap.values.arrays import NAN

#: A site is replayed at this many bad results, and then at each power of two up to the last.
FIRST_REPLAYS, LAST_REPLAY = 4, 4096
#: Under this key the nodes of a call's outputs keep it alive.
_KEY = "fptrap call"


class _Thread(threading.local):
    is_inside = False
    call: Call | None = None
    #: The frame of the compiled function that this thread is in, and what ends that call.
    compiled: tuple[FrameType, Span] | None = None
    #: The latest call of a module, or the latest that was bad. It is kept only for `save`.
    latest: Call | None = None
    capture: Capture | None = None


here = _Thread()
#: The calls whose nodes are alive.
_learning: dict[int, weakref.ref[Call]] = {}
_bad_results: Counter[object] = Counter()
_last_found: dict[object, list[Origin]] = {}
#: The sites that cannot be replayed, whose ops leave marks from then on.
_marked_inside: set[object] = set()
_keeps_latest = False


def _site(callee: object, stack: stacks.Stack) -> object:
    return getattr(type(callee), "__qualname__", None), *stack[:1], stacks.user_place(stack)


class Span:
    """From the start of an outermost call to its end."""

    call: Call | None = None
    unmarked: Unmarked | None = None

    @shielded
    def begin(self, callee: Any, args: Any, kwargs: dict[str, Any], is_compiled: bool) -> None:
        here.is_inside = True
        if not (stack := stacks.capture()) or not device.is_wanted():
            private.mark_here(False)
            if here.capture:
                self.call = Call(callee, args, kwargs, stack, device.types)
            return
        device.make_room()
        if _marked_inside and not is_compiled and _site(callee, stack) in _marked_inside:
            private.mark_here(True)
            return
        call = Call(callee, args, kwargs, stack, device.types)
        call.keep_random(device.types)
        call.is_compiled = is_compiled or private.is_compiled_module(callee)
        if _keeps_latest and isinstance(callee, torch.nn.Module):
            call.keep_buffers()
            here.latest = call
        if device.types and ("cpu" in device.types or not _is_on_host(call)):
            self.unmarked = Unmarked()
            self.unmarked.__enter__()
            forward.leave_out(True)
        if self.unmarked or call.is_compiled:
            self.call = here.call = call

    @shielded
    def end(self, result: Any) -> None:
        here.is_inside, here.call = False, None
        if self.unmarked:
            forward.leave_out(False)
            self.unmarked.__exit__()
        if device.types:
            private.mark_here(True)
        if self.call and here.capture:
            here.capture.add(self.call, trees.tensors_in(result))
        elif self.call and not self.call.has_trained:
            note_outputs(self.call, trees.tensors_in(result))


def _is_on_host(call: Call) -> bool:
    """Arguments on the host may well be for a model that is not."""
    tensors: Any = [tensor for tensor, _, _ in call.tensors]
    if not all(tensor.is_cpu for tensor in tensors):
        return False
    return isinstance(call.callee, torch.nn.Module) and all(
        each.is_cpu for each in call.callee.parameters()
    )


def note_outputs(call: Call, outputs: list[torch.Tensor]) -> None:
    call.nodes = range(call.nodes.start, private.next_node_number())
    with private.no_torch_function():
        for position, output in enumerate(outputs if call.nodes else ()):
            node: Any = output.grad_fn
            if node is not None and (number := private.node_number(node)) in call.nodes:
                call.outputs.setdefault(number, {})[output.output_nr] = position
                node.metadata[_KEY] = call
                _learning[id(call)] = weakref.ref(call, functools.partial(_learning.pop, id(call)))
        on_device = any(map(device.covers, outputs))
    if not on_device:
        if bits := holds(outputs):
            with Paused():
                escapes.replayed(
                    [each for each in _explain(call, bits) if not each.is_entry], outputs
                )
    elif not device.is_plainly_clean(outputs):
        mark_outputs(call, outputs)


def mark_outputs(call: Call, outputs: list[torch.Tensor]) -> list[Any]:
    marks = device.mark(outputs, copy=False)
    size = sum(tensor.nbytes for tensor, _, _ in call.tensors if not tensor.is_sparse)
    device.later(functools.partial(_judge, call, marks), size)
    return marks


def learning() -> list[Call]:
    return [call for each in list(_learning.values()) if (call := each())] if _learning else []


def forget(call: Call) -> None:
    _learning.pop(id(call), None)


def covers(node: Any) -> bool:
    """Whether a replay would look into this node."""
    number = private.node_number(node)
    return any(number in call.nodes for call in learning())


def _judge(call: Call, marks: list[Any]) -> None:
    origins = _explain(call, bits) if (bits := bits_of(marks)) else []
    for origin in origins:
        origin.thread = threading.get_ident()
    for mark in filter(None, marks):
        device.lineage.give_out(mark, origins if mark.bits else ())


def _is_due(site: object) -> bool:
    _bad_results[site] += 1
    count = _bad_results[site]
    return count <= FIRST_REPLAYS or (count <= LAST_REPLAY and count.bit_count() == 1)


def _explain(call: Call, bits: int) -> list[Origin]:
    """The origins of a call's bad outputs."""
    site = _site(call.callee, call.stack), bits
    given = _given(call)
    if not _is_due(site):
        return given or [each.again() for each in _last_found.get(site, ())]
    _blame(call)
    try:
        outcome = replay.run(call)
    except Refused as refusal:
        found = given or [_at_call(call, bits, _not_replayed(call, refusal))]
        if not given and escapes.training.culprits is not None:
            found[0].is_reported = True  # It only follows from the spoilt weights.
    else:
        found = [each for origin in outcome.origins for each in _before_call(origin)]
        if not outcome.bits:
            found = [_at_call(call, bits, _not_shown(call, outcome))]
        if call.is_training:
            found = [each for each in found if not _is_buffer(each)] or found
        _add_weight(found)
        _try_wider(call, [each for each in found if each in outcome.origins and not each.is_entry])
    _last_found[site] = [each.again() for each in found if each not in given]
    return found


def _before_call(origin: Origin) -> Sequence[Origin]:
    """What is an entry to a replay may have been seen on its way into a weight or an argument."""
    earlier = device.lineage.origins_in(origin.storage) if origin.is_entry else ()
    known = [each for one in earlier if one.is_entry for each in one.known]
    if known and (named := weights.with_storage(origin.storage)):
        weights.explain(known[0].fault, *named)
    return earlier or [origin]


def _is_buffer(origin: Origin) -> bool:
    """The call itself may have spoilt one, as batch norm does with its running mean."""
    named = weights.with_storage(origin.storage) if origin.is_entry and not origin.known else None
    return named is not None and not isinstance(named[1], torch.nn.Parameter)


def _blame(call: Call) -> None:
    if call.buffers is not None:
        here.latest = call


def _given(call: Call) -> list[Origin]:
    """The origins of the NaNs in its arguments."""
    marks = device.mark_now([tensor for tensor, _, _ in call.tensors])
    bad = [mark for mark in marks if mark and mark.bits & NAN]
    return [origin for mark in bad for origin in device.lineage.take_in(mark, call.stack)]


def _add_weight(found: list[Origin]) -> None:
    """An infinite weight is no fault by itself, but explains the NaN that is made from it."""
    births = [each for each in found if not (each.is_entry or each.is_reported)]
    for entry in [each for each in found if each.is_entry] if births else ():
        if (named := weights.with_storage(entry.storage)) and births[0].event.facts is not None:
            births[0].event.facts.setdefault("because", []).append(Because(weights.account(*named)))
            return


def _try_wider(call: Call, births: list[Origin]) -> None:
    facts = births[0].event.facts if births else None
    if facts and facts.get("dtype") in ("float16", "bfloat16"):
        try:
            if not replay.run(call, is_widened=True).bits:
                facts.setdefault("because", []).append(Because("the result is finite in float32"))
        except Refused:
            pass


def _not_replayed(call: Call, refusal: Refused) -> str:
    if call.is_compiled or call.refusal:
        return f"the call was not replayed, as {refusal}"
    _marked_inside.add(_site(call.callee, call.stack))
    return f"the call was not replayed, as {refusal}; its next calls are watched op by op"


def refusal_if_sharded(call: Call) -> str | None:
    return _not_replayed(call, Refused(replay.SHARDED)) if call.is_sharded else None


def _not_shown(call: Call, outcome: replay.Outcome) -> str:
    if not call.is_compiled:
        _marked_inside.add(_site(call.callee, call.stack))
        return "not reproducible: a replay of the call was finite"
    if outcome.is_random:
        return "not reproducible: an eager replay, which draws other random numbers, was finite"
    return "only when compiled: an eager replay of the call was finite"


def _at_call(call: Call, bits: int, reason: str) -> Origin:
    kind = kinds.INVALID if bits & NAN else kinds.OVERFLOW
    callee = private.unwrapped(call.callee)
    name = callee.__name__ if type(callee) is FunctionType else type(callee).__name__
    facts = {"operation": name, "because": [Because(reason)]}
    return Origin(Event(kind, facts=facts), call.stack, None)


def explain_gradients(call: Call) -> list[nodes.Birth] | str | None:
    """The births inside a call; or why none can be named; or None if it is not looked into."""
    if not call.gradients or not _is_due((_site(call.callee, call.stack), "backward")):
        return None
    _blame(call)
    try:
        outcome = replay.run(call, backward=True)
    except Refused as refusal:
        return _not_replayed(call, refusal)
    return outcome.births or _not_shown(call, outcome)


# Modules


class _Detour:
    """Stands where a module looks for its compiled form, and takes the outermost call."""

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any] | None:
        if torch.compiler.is_compiling() or here.is_inside:
            return None
        is_call = sys._getframe(1).f_code is private.MODULE_CALL and is_outermost(module)
        return functools.partial(_call_module, module) if is_call else None


def is_outermost(module: object) -> bool:
    return not (here.is_inside or isolation.is_rehearsing()) and private.is_plain_call(module)


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    span, result = Span(), None
    try:
        span.begin(module, args, kwargs, False)
        result = private.call_module(module)(*args, **kwargs)
        return result
    finally:
        span.end(result)


_detour = Patch(*private.MODULE_DETOUR, lambda _: _Detour())


# Clipping, which has several ops for each parameter

_TOTAL_NORM = ops.stand_in("torch.nn.utils.clip_grad_norm_")


def _total_norm(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or here.is_inside or not device.is_wanted():
        return original(tensors, *args, **kwargs)
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    return device.as_one_norm(_TOTAL_NORM, tensors, lambda: original(tensors, *args, **kwargs))


def _clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or here.is_inside:
        return original(*args, **kwargs)
    with Unmarked():
        return original(*args, **kwargs)


_clipping = [patch_around(*private.TOTAL_NORM, _total_norm), patch_around(*private.CLIPPING, _clip)]


def watch_modules(keep_latest: bool) -> None:
    global _keeps_latest
    _keeps_latest |= keep_latest
    for patch in (_detour, *(_clipping if device.types else ())):
        patch.apply()


def stop() -> None:
    global _keeps_latest
    _keeps_latest, here.latest, here.capture = False, None, None
    for patch in (_detour, *_clipping):
        patch.undo()
    for table in (_bad_results, _last_found, _marked_inside):
        table.clear()
