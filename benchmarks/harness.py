"""Timing a workload unwatched and under each tool, interleaved in one run."""

import contextlib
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
    """By tool, the ratio of its best time to the best unwatched time; or microseconds added."""
    work = case.make()
    tools = {None: contextlib.nullcontext} | case.tools
    best = dict.fromkeys(tools, float("inf"))
    for _ in range(rounds):
        for name, tool in tools.items():
            best[name] = min(best[name], _seconds(case, work, tool))
    plain = best.pop(None)
    if case.events:
        return {name: f"{(each - plain) / case.events * 1e6:.2f} µs" for name, each in best.items()}
    return {name: f"{each / plain:.2f}x" for name, each in best.items()}
