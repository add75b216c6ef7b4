"""The sensor for tensors on a device, where nothing traps and each read costs a wait.

Each op leaves a mark: one reduction writes the lowest and highest element of its result into a
buffer on the device. The host reads the buffer in batches, and hands the marks to the lineage.
"""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from fptrap import judge, stacks
from fptrap._arrays import INF, NAN
from fptrap.atomic import Paused
from fptrap.integrations.torch import facts, ops, private
from fptrap.integrations.torch._hot import DTYPES, MarkGuard, holds, trace
from fptrap.integrations.torch.guards import Guards
from fptrap.integrations.torch.lineage import Backward, Lineage, Mark, Reach, Record
from fptrap.integrations.torch.ops import Op
from fptrap.judge import court

#: The numbers in one buffer, and how many ops may go by without a read.
SLOTS = 8192
#: A storage keeps its latest mark under this name, so that the mark goes when the memory does.
_ATTRIBUTE = "_fptrap_mark"


class _Buffer:
    """The marks of one device, dtype and stream, which are written and read in that stream."""

    def __init__(self, device: torch.device, dtype: torch.dtype, stream: Any) -> None:
        with torch.inference_mode(False), private.unobserved():
            self.numbers = torch.zeros(SLOTS, device=device, dtype=dtype)
            self.slots = self.numbers.unbind()
        self.stream = stream
        self.marks: list[Mark] = []
        self.used = 0

    def read(self) -> None:
        with self.stream or nullcontext(), private.unobserved():
            numbers = self.numbers[: self.used].tolist()
        for mark in self.marks:
            low, high = numbers[mark.slots[0]], numbers[mark.slots[1]]
            if mark.slots[0] == mark.slots[1]:  # Only the largest magnitude is known.
                low = -high
            mark.low, mark.high = low, high
            if not (math.isfinite(low) and math.isfinite(high)):
                mark.bits = NAN if math.isnan(low) or math.isnan(high) else INF
        self.marks, self.used = [], 0


class _Device:
    def __init__(self, device_type: str, sensor: _Marks) -> None:
        key = private.key_for_device(device_type)
        self.guards = Guards(functools.partial(ops.computing, key), MarkGuard, sensor)
        self.extremes = functools.partial(private.kernel(ops.MEASURE, key), private.key_set(key))
        module = torch.get_device_module(device_type)
        self.is_capturing = getattr(module, "is_current_stream_capturing", bool)
        self.has_streams = device_type != "cpu"


class _Marks:
    failed = staticmethod(court.failed)

    def __init__(self) -> None:
        #: The types of device that are being watched.
        self.devices: dict[str, _Device] = {}
        #: Whether an optimizer is at work, which reads numbers that it keeps on the host.
        self.stepping = False
        self._known_devices: dict[str, _Device] = {}
        self._buffers: dict[tuple[object, ...], _Buffer] = {}
        self._passes: list[Backward] = []
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._items: list[Record | Reach | Mark] = []
        self._lineage = Lineage()
        #: Tells this watch's marks from older ones, since which a tensor may have changed unseen.
        self._era = object()

    def watch(self, device_type: str) -> None:
        if device_type not in self._known_devices:
            self._known_devices[device_type] = _Device(device_type, self)
        self.devices[device_type] = self._known_devices[device_type]
        self.devices[device_type].guards.switch_on()

    def stop(self) -> None:
        if self.devices:
            self.forget()
        while self.devices:
            self.devices.popitem()[1].guards.switch_off()

    def covers(self, tensor: torch.Tensor) -> bool:
        return bool(self.devices) and tensor.device.type in self.devices

    def _may_mark(self) -> bool:
        if not judge.watching():
            return False
        for device_type, device in self.devices.items():
            if device.is_capturing():
                judge.unwatched(f"the inside of captured {device_type} graphs")
                return False
        return True

    # Marking

    def _buffer(self, tensor: torch.Tensor, room: int) -> _Buffer:
        device = tensor.device
        stream = None
        if self.devices[device.type].has_streams:
            stream = torch.accelerator.current_stream(device)
        key = device, tensor.dtype, stream
        buffer = self._buffers.get(key)
        if buffer is None:
            buffer = self._buffers[key] = _Buffer(device, tensor.dtype, stream)
        if buffer.used + room > SLOTS:
            self._read()
        return buffer

    def _measure(self, tensor: torch.Tensor, mark: Mark) -> None:
        tensor = _real_in_memory_order(tensor)
        buffer = self._buffer(tensor, 2)
        slot = buffer.used
        extremes = self.devices[tensor.device.type].extremes
        extremes(tensor, min=buffer.slots[slot], max=buffer.slots[slot + 1])
        mark.slots = slot, slot + 1
        buffer.used += 2
        buffer.marks.append(mark)

    def _measure_all(self, pairs: list[tuple[torch.Tensor, Mark]]) -> None:
        """The tensors of a foreach op take a few kernels together, as they do in the op."""
        groups: dict[object, list[tuple[torch.Tensor, Mark]]] = {}
        for tensor, mark in pairs:
            if len(pairs) < 8 or tensor.is_complex():
                self._measure(tensor, mark)
            else:
                groups.setdefault((tensor.device, tensor.dtype), []).append((tensor, mark))
        for group in groups.values():
            for start in range(0, len(group), SLOTS):
                tensors, found = zip(*group[start : start + SLOTS], strict=True)
                buffer = self._buffer(tensors[0], len(tensors))
                slots = range(buffer.used, buffer.used + len(tensors))
                with private.unobserved():
                    largest = torch.stack(private.norms(tensors, math.inf))
                    buffer.numbers[slots.start : slots.stop] = largest
                for mark, slot in zip(found, slots, strict=True):
                    mark.slots = slot, slot
                buffer.used = slots.stop
                buffer.marks += found

    def _marks(self, operands: Sequence[Any], written: bool, measure: bool = True) -> list[Any]:
        """The operands with a mark in place of each tensor of floats, and None for other tensors.

        A tensor that was not `written` keeps the mark that it has.
        """
        found: list[Any] = []
        new = []
        for tensor in operands:
            if not isinstance(tensor, torch.Tensor):
                found.append(tensor)
                continue
            dtype = DTYPES.get(tensor.dtype)
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if dtype is None or not is_dense or not tensor.numel():
                found.append(None)
                continue
            if tensor.device.type not in self.devices:
                found.append(_host_mark(tensor, dtype[0]) if not written else None)
                continue
            storage, layout = tensor.untyped_storage(), _layout(tensor)
            era, latest = getattr(storage, _ATTRIBUTE, (None, None))
            latest = latest if era is self._era else None
            same = latest is not None and latest.layout == layout
            if not written and (same or not measure):
                found.append(latest)
                continue
            mark = Mark(dtype[0], tensor.shape, layout)
            mark.source = None if same else latest
            if written or latest is None:
                setattr(storage, _ATTRIBUTE, (self._era, mark))
            found.append(mark)
            new.append((tensor, mark))
        self._measure_all(new)
        if not written:
            self._items += [mark for _, mark in new if mark.source]
        return found

    # What the guards call

    def before(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """The marks of the inputs, or None if the op is not to be watched."""
        if not self._may_mark():
            return None
        with Paused(), self._lock, private.no_torch_function():
            return self._marks(op.inputs(args, kwargs), written=False, measure=not op.waits)

    def after(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: Any, inputs: list[Any]
    ) -> None:
        node = private.current_node()
        with Paused(), self._lock, private.no_torch_function():
            outputs = op.outputs(args, kwargs, result)
            made = [mark for mark in self._marks(outputs, written=True) if mark]
            self._record(op, inputs, made, node)
            waits = op.waits or (op.copies and _is_download(args, outputs[0], kwargs))
            if len(self._items) > SLOTS:
                self._read()
        self._drop_traps()
        if node is None and waits and not self.stepping:
            self.flush()
        elif node is None and self._lineage.verdicts:
            self._deliver()

    def _drop_traps(self) -> None:
        """The CPU's workers are armed, but a device that they stand in for would not trap."""
        if "cpu" in self.devices and judge.has_events():
            judge.take_events()

    def _record(self, op: Op, inputs: list[Any], outputs: list[Mark], node: Any) -> None:
        thread = threading.get_ident()
        if node is not None and self._passes:
            forward, backward = facts.trace_of(node), self._passes[-1]
            self._items.append(Record(op, inputs, outputs, thread, forward, backward, node.name()))
        elif node is None and (here := trace()).stack:
            self._items.append(Record(op, inputs, outputs, thread, here))
        self._items += [mark for mark in outputs if mark.source]

    # What the rest of the integration calls

    def reach(
        self,
        tensors: Sequence[Any],
        role: str,
        describe: Callable[[int], facts.Facts] | None = None,
    ) -> list[Mark | None]:
        """Note that these have become a loss, gradients or parameters."""
        if not (self.devices and self._may_mark()):
            return []
        with Paused(), self._lock, private.unobserved():
            plain = [None if each is None else private.innermost(each) for each in tensors]
            found = self._marks(plain, written=False, measure=role != "parameter")
            self._items.append(Reach(found, role, stacks.capture(), describe))
        self._drop_traps()
        return found

    def run_as_one_op(self, run: Callable[[], Any], operands: list[Any]) -> Any:
        inputs = self.before(ops.COMPILED, (operands,), {})
        operands.clear()  # The graph frees its inputs as it goes.
        with Paused():
            result = run()
        if inputs is not None:
            self.after(ops.COMPILED, (), {}, result, inputs)
        return result

    def begin_backward(self, losses: list[torch.Tensor]) -> None:
        found = [mark for mark in self.reach(losses, "loss") if mark]
        outer = self._passes[-1] if self._passes and private.current_node() is not None else None
        self._passes.append(outer or Backward(stacks.capture(), found))

    def end_backward(self) -> None:
        del self._passes[-1:]

    def _read(self) -> None:
        for buffer in self._buffers.values():
            if buffer.used:
                buffer.read()
        items, self._items = self._items, []
        self._lineage.follow(items)

    def flush(self, everything: bool = False) -> None:
        """Read the marks and give the verdicts; with `everything`, also on unfinished calls."""
        if not (self.devices and self._may_mark()):
            return
        with Paused(), self._lock:
            self._read()
            if everything:
                self._lineage.close_calls()
            elif self._lineage.open and (stack := stacks.capture()):
                self._lineage.close_calls(threading.get_ident(), stacks.user_place(stack))
        if private.current_node() is None:
            self._deliver()

    def _deliver(self) -> None:
        with self._lock:
            verdicts, self._lineage.verdicts = self._lineage.verdicts, []
        for verdict in verdicts:
            verdict()


def _host_mark(tensor: torch.Tensor, dtype: str) -> Mark:
    mark = Mark(dtype, tensor.shape, None)
    mark.bits = holds(tensor)
    return mark


def _axes_in_memory_order(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride, length), without the axes that only repeat elements."""
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted(((stride, length) for stride, length in axes if stride and length > 1))[::-1]


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    """Which elements of its storage a tensor has; the same for a transposed or reshaped one."""
    if tensor.is_contiguous():
        return tensor.dtype, tensor.storage_offset(), tensor.numel()
    axes, dense = _axes_in_memory_order(tensor), 1
    for stride, length in reversed(axes):
        dense = dense * length if stride == dense else 0
    return tensor.dtype, tensor.storage_offset(), dense or axes


def _real_in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that the reduction does not have to copy first."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.is_contiguous():
        return tensor
    axes = _axes_in_memory_order(tensor)
    return tensor.as_strided([length for _, length in axes], [stride for stride, _ in axes])


def _is_download(args: Sequence[Any], result: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether a copy has made the host wait for the device."""
    from_device = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in args)
    return result.is_cpu and from_device and not (kwargs.get("non_blocking") or any(args[2:]))


marks = _Marks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=marks.forget)
