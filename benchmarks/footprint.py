"""Time and memory that have no unwatched twin. Each is measured in a fresh process."""

import importlib.util
import subprocess
import sys

PROLOGUE = """
import time, psutil, fptrap
def megabytes():
    return psutil.Process().memory_info().rss / 1e6
"""
REPEATS = """
def repeat(times, huge=1e308):
    for _ in range(times):
        huge * 10
with fptrap.enabled(on_fault="record") as watch:
    repeat(1000)
    before = megabytes()
    repeat(1_000_000)
    print(f"{megabytes() - before:+.1f} MB")
assert watch.faults[0].count == 1_001_000
"""
FIRST_REPORT = """
import io, torch
ones, zeros = torch.ones(100), torch.zeros(100)
with fptrap.enabled(on_fault="record") as watch:
    before, start = megabytes(), time.perf_counter()
    ones / zeros
    text = watch.report(io.StringIO())
    print(f"{time.perf_counter() - start:.2f} s, {megabytes() - before:+.0f} MB")
assert "libtorch" in text or watch.backend == "flags"
"""


def _output(program):
    command = [sys.executable, "-c", PROLOGUE + program]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def rows():
    yield "memory over a million repeats of one fault", _output(REPEATS)
    if importlib.util.find_spec("torch"):
        yield "first report with names from libtorch", _output(FIRST_REPORT)
