"""Marks for all of a model's weights or gradients, at the cost of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fptrap.adapters.torch import private
from fptrap.adapters.torch._hot import holds
from fptrap.adapters.torch.marks import Mark, Marker, largest_magnitudes


class Survey:
    """Of tensors that `are_alike`, and None. To be used under `private.unobserved()`.

    Its kernel can wait while no op uses them, and is needless if their norm turns out finite.
    """

    def __init__(self, tensors: list[Any], marker: Marker) -> None:
        self._tensors, self._marker = tensors, marker
        self._present = [each for each in tensors if each is not None]
        self.count = len(self._present)
        self._whole: Mark | None = None
        #: The mark of a norm of them all.
        self.witness: Mark | None = None
        #: Once it has been read, this has a mark for each bad tensor.
        self.marks: list[Any] = [None] * len(tensors)

    @functools.cached_property
    def _storages(self) -> set[int]:
        return set(map(private.storage_identity, self._present))

    def shares_memory(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(private.storage_identity(each) in self._storages for each in tensors)

    def is_within(self, tensors: list[Any]) -> bool:
        return set(map(id, tensors)).issuperset(map(id, self._present))

    def launch(self) -> None:
        if self._whole is None:
            [self._whole] = self._marker.mark([largest_magnitudes(self._present)])

    def hand_out(self) -> None:
        if self.witness and not self.witness.bits:
            return
        if self._whole is None:
            self.launch()
            self._marker.read()
        if not (self._whole and self._whole.bits):
            return
        largest = iter(self._whole.value())  # type: ignore[arg-type]
        for position, tensor in enumerate(self._tensors):
            if tensor is not None and holds(number := next(largest)):
                self.marks[position] = Mark(tensor)
                self.marks[position].take(number, is_exact=False)


class PutOff:
    """Checks of weights that are needless while nothing turns out bad, and no op writes them."""

    def __init__(self) -> None:
        #: By optimizer: its storages, and its check.
        self._checks: dict[int, tuple[set[int], Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._checks)

    def add(self, key: int, storages: set[int], check: Callable[[], None]) -> None:
        """It takes the place of the same optimizer's last one."""
        self._checks[key] = storages, check

    def is_among(self, tensors: Iterable[torch.Tensor]) -> bool:
        written = set(map(private.storage_identity, tensors))
        return any(not written.isdisjoint(each) for each, _ in list(self._checks.values()))

    def run(self) -> None:
        checks, self._checks = self._checks, {}
        for _, check in checks.values():
            check()
