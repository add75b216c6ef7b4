"""Marks: what a tensor held at one moment, found out without making the host wait.

Small tensors are copied on their device, all those of one op by one kernel. Of a large one only the
largest magnitude is kept, and not even that if other marks tell what it holds. A tensor
in the host's memory is scanned on the spot.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fptrap.adapters.torch import private
from fptrap.adapters.torch._hot import DTYPES, holds
from fptrap.runtime import sensing
from fptrap.runtime.sensing import Origin
from fptrap.values.arrays import NAN, Array

#: A tensor is copied up to this many elements, so that a report can show its operands.
MOST_COPIED = 16_384
#: Beyond this many, a kernel takes longer than working out that it is needless.
MOST_SCANNED_TWICE = 262_144


class Mark:
    __slots__ = (
        "_copy",
        "_tensor",
        "_version",
        "bits",
        "dtype",
        "is_exact",
        "known",
        "memory",
        "shape",
    )

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape = DTYPES[tensor.dtype][0], tensor.shape
        # `Module.to` may swap a parameter's contents, which a weak reference would prevent.
        is_kept = isinstance(tensor, torch.nn.Parameter)
        self._tensor: Any = (lambda: tensor) if is_kept else weakref.ref(tensor)
        self._version = private.version(tensor)
        #: NAN and INF, once the mark has been read.
        self.bits = 0
        #: Whether `value` has the tensor's elements, and not only their largest magnitude.
        self.is_exact = False
        self._copy: torch.Tensor | None = None
        #: For the lineage.
        self.memory: Any = None
        self.known: list[Origin] = []

    @property
    def tensor(self) -> torch.Tensor | None:
        """If it is still alive, and has not been written to."""
        tensor: torch.Tensor | None = self._tensor()
        return tensor if tensor is not None and private.version(tensor) == self._version else None

    def value(self) -> torch.Tensor | None:
        """On the host. Only for explaining a bad result, as it may wait for the device."""
        if not self.is_exact and (tensor := elements_of(self.tensor)) is not None:
            copy = tensor.detach().to("cpu", copy=True)
            # Neither custom kernels nor inference mode count their writes.
            if not self.bits & ~holds(copy):
                self._copy, self.is_exact = copy, True
        return self._copy

    def take(self, copy: torch.Tensor, is_exact: bool) -> None:
        self._copy, self.is_exact, self.bits = copy, is_exact, holds(copy)

    def take_after(self, other: Mark) -> None:
        assert other._copy is not None
        self.take(other._copy.abs().max(), is_exact=False)


def elements_of(operand: object) -> torch.Tensor | None:
    """The dense tensor that has the floating-point elements of this one, if there are any."""
    if not isinstance(operand, torch.Tensor) or operand.dtype not in DTYPES:
        return None
    tensor: torch.Tensor | None = private.innermost(operand)
    if tensor is None or tensor.is_meta or not tensor.numel():
        return None
    try:
        # FSDP frees the memory of tensors that keep their shape.
        return tensor if tensor.untyped_storage().data_ptr() else None
    except RuntimeError:  # A compiled function's CUDA graph has taken it back.
        return None


class Marker:
    """To be used under `private.unobserved()`."""

    def __init__(self) -> None:
        #: By device and stream: flat tensors, their marks, and whether they hold whole copies.
        self._unread: dict[Any, list[tuple[torch.Tensor, list[Mark], bool]]] = {}
        #: Marks that are as bad as the worst of some others.
        self._inferred: list[tuple[Mark, list[Mark]]] = []
        #: The latest mark of a large tensor that fills its storage, with that and its version.
        self._latest: tuple[Mark, weakref.ref[Any], int] | None = None
        self.bytes = 0
        #: Set by each mark that turns out bad.
        self.has_found = False

    def infer(self, tensor: torch.Tensor, witnesses: list[Mark]) -> Mark:
        """A mark that takes no kernel, for a tensor that is bad only if one of these is."""
        self._inferred.append((mark := Mark(tensor), witnesses))
        self._remember(tensor, mark)
        return mark

    def forget_latest(self) -> None:
        """Something is about to run that may write without counting it."""
        self._latest = None

    def _remember(self, tensor: torch.Tensor, mark: Mark) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
            self._latest = mark, weakref.ref(storage), private.version(tensor)

    def _as_before(self, tensor: torch.Tensor) -> Mark | None:
        """What one op has made, the next one often takes."""
        if self._latest is None or tensor.is_inference():
            return None
        mark, storage, version = self._latest
        is_same = storage() is tensor.untyped_storage() and version == private.version(tensor)
        is_same = is_same and mark.dtype == DTYPES[tensor.dtype][0]
        return self.infer(tensor, [mark]) if is_same else None

    def mark(self, operands: Iterable[Any], copy: bool = True, inputs: int = 0) -> list[Any]:
        """The operands with a mark in place of each tensor of floats, and None for other tensors.

        With `copy`, small ones can be looked at later even if they are clean. The first
        `inputs` operands are not taken to have been written unless torch has counted that.
        """
        found: list[Any] = []
        groups: dict[tuple[Any, ...], list[tuple[torch.Tensor, Mark]]] = {}
        for operand in operands:
            if (tensor := elements_of(operand)) is None:
                found.append(None if isinstance(operand, torch.Tensor) else operand)
                continue
            is_large = is_costly(tensor)
            if is_large and len(found) < inputs and (mark := self._as_before(tensor)):
                found.append(mark)
                continue
            found.append(mark := Mark(tensor))
            if is_large:
                self._remember(tensor, mark)
            is_small = copy and tensor.numel() <= MOST_COPIED
            if not tensor.is_cpu:
                key = tensor.device, tensor.dtype, is_small
                groups.setdefault(key, []).append((tensor, mark))
            elif is_small:
                mark.take(tensor.detach().clone(), True)
            elif holds(tensor):
                mark.take(private.norms([tensor], math.inf)[0], False)
            if mark.bits:
                self.has_found = True
                # `torch.tensor(array, device=...)` goes by way of a tensor that nobody has seen.
                mark.known = sensing.origins_of(operand) or sensing.origins_at_hand()
        for (device, _, is_small), group in groups.items():
            tensors, marks = map(list, zip(*group, strict=True))
            if is_small:
                flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            else:
                flat = largest_magnitudes(tensors)
            stream = torch.accelerator.current_stream(device)
            self._unread.setdefault((device, stream), []).append((flat, marks, is_small))
            self.bytes += flat.nbytes
        return found

    def read(self) -> None:
        """This waits once for each stream that has marks."""
        unread, self._unread, self.bytes = self._unread, {}, 0
        inferred, self._inferred, self._latest = self._inferred, [], None
        for (_, stream), pieces in unread.items():
            pieces.sort(key=lambda piece: -piece[0].itemsize)  # So that each stays aligned.
            with stream:
                whole = torch.cat([flat.view(torch.uint8) for flat, _, _ in pieces]).cpu()
            address = whole.data_ptr()
            for flat, marks, is_exact in pieces:
                name, size = DTYPES[flat.dtype]
                if Array.at(whole, address, name, flat.shape, (size,)).is_bad():
                    part = whole[address - whole.data_ptr() :][: flat.nbytes]
                    _hand_out(part.view(flat.dtype), marks, is_exact)
                    self.has_found = True
                address += flat.nbytes
        for mark, witnesses in inferred:
            if bad := [each for each in witnesses if each.bits]:
                mark.take_after(max(bad, key=lambda each: each.bits & NAN))


def is_costly(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.numel() > MOST_SCANNED_TWICE


def largest_magnitudes(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return torch.linalg.vector_norm(tensors[0], math.inf).reshape(1)  # type: ignore[no-any-return]
    return torch.stack(private.norms(tensors, math.inf))


def _hand_out(numbers: torch.Tensor, marks: Sequence[Mark], is_exact: bool) -> None:
    if is_exact:
        parts = numbers.split_with_sizes([mark.shape.numel() for mark in marks])
        for mark, part in zip(marks, parts, strict=True):
            mark.take(part.view(mark.shape).clone(), True)
    else:
        for mark, part in zip(marks, numbers.unbind(), strict=True):
            mark.take(part, False)


def bits_of(marks: Iterable[Any]) -> int:
    bits = 0
    for mark in marks:
        bits |= mark.bits if type(mark) is Mark else 0
    return bits
