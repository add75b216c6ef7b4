"""Timing a workload unwatched and under each tool, interleaved in one run."""

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import fptrap


def watch(**settings):
    """A tool: fptrap, recording."""
    return lambda: fptrap.enabled(on_fault="record", **settings)


FPTRAP = {"trap": watch(), "flags": watch(backend="flags"), "thorough": watch(thorough=True)}


@dataclass
class Case:
    name: str
    #: Does the set-up, and returns the function to time.
    make: Callable[[], Callable[[], object]]
    #: By column, what returns the context manager to run under.
    tools: dict[str, Callable[[], contextlib.AbstractContextManager]] = field(
        default_factory=lambda: FPTRAP
    )
    #: If set, the figure is the added time in microseconds for each of this many events.
    events: int | None = None
    #: Whether the work runs once within the block before it is timed.
    warm: bool = True
    #: How many fault sites fptrap has to find, so that speed never comes from seeing less.
    faults: int = 0


def _seconds(case, work, tool):
    with warnings.catch_warnings(action="ignore"), tool() as watched:
        if case.warm:
            work()
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    if isinstance(watched, fptrap.Watch) and not watched.settings.thorough:
        assert len(watched.faults) == case.faults, watched.report()
    return seconds


def measure(case, rounds):
    """By tool, the median of its ratios to the unwatched run; or of the microseconds it adds.

    Each run is set against the unwatched ones just before and after it, as a shared machine's
    speed drifts by more than most of the differences.
    """
    work = case.make()
    figures = {name: [] for name in case.tools}
    after = _seconds(case, work, contextlib.nullcontext)
    for _ in range(rounds):
        for name, tool in case.tools.items():
            before, seconds = after, _seconds(case, work, tool)
            after = _seconds(case, work, contextlib.nullcontext)
            plain = (before + after) / 2
            figure = (seconds - plain) / case.events * 1e6 if case.events else seconds / plain
            figures[name].append(figure)
    unit = " µs" if case.events else "x"
    return {name: f"{statistics.median(each):.2f}{unit}" for name, each in figures.items()}
