"""The last steps of training: their number, loss, gradient norm and learning rate.

What lies on a device stays there until a report needs it.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch

from fptrap.adapters.torch import private
from fptrap.adapters.torch.marks import elements_of
from fptrap.model.fault import RunUp

MOST_STEPS = 32
#: More passes than this without a step are taken for a loop that has no optimizer.
MOST_ACCUMULATED = 32

_steps: deque[tuple[int, Any, Any, Any]] = deque(maxlen=MOST_STEPS)
#: The first loss since the last step.
_loss: Any = None
#: Backward passes since the last step.
passes = math.inf
#: The number of the step that is under way, or that comes next; None outside training.
step: int | None = None


def note_loss(loss: torch.Tensor | float | None) -> None:
    global _loss, step, passes
    passes += 1
    if loss is not None and _loss is None:
        _loss, step = _copy(loss) if isinstance(loss, torch.Tensor) else loss, step or 1


def _copy(loss: torch.Tensor) -> torch.Tensor | None:
    """The next launch of a CUDA graph takes the memory of its outputs back."""
    with private.unobserved():
        plain = elements_of(loss)
        return plain.clone() if plain is not None and plain.numel() == 1 else None


def begin_step(number: int, gradient_norm: Any, learning_rate: Any) -> None:
    global step, _loss, passes
    passes = 0
    if _steps and _steps[-1][0] == number:  # A second optimizer.
        _steps.pop()
    _steps.append((number, _loss, gradient_norm, learning_rate))
    step, _loss = number, None


def end_step() -> None:
    global step
    step = _steps[-1][0] + 1 if _steps else None


def has_optimizer() -> bool:
    """Whether a step is going to check the gradients that a pass adds to."""
    return passes <= MOST_ACCUMULATED


def has_stepped() -> bool:
    """Since the last loss. If it has not, that loss is dropped."""
    global _loss
    loss, _loss = _loss, None
    return loss is None


def forget() -> None:
    global _loss, step, passes
    passes = math.inf
    _steps.clear()
    _loss = step = None


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        value = private.innermost(value)
        value = None if value is None or value.is_meta or value.is_complex() else value.item()
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def run_up() -> RunUp | None:
    rows = list(_steps)
    if step is not None and _loss is not None and rows and rows[-1][0] < step:
        rows.append((step, _loss, None, None))
    if len(rows) < 2:
        return None
    with private.unobserved():
        numbers, *series = zip(*rows, strict=True)
        return RunUp(numbers, *(tuple(map(_number, each)) for each in series))
