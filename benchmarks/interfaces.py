"""What the command line and the pytest plugin cost, beside the same runs without fptrap.

Each figure is the median over pairs of runs, in CPU time, child processes included.
"""

import os
import resource
import statistics
import subprocess
import sys

SMALL_TESTS = """\
import pytest

@pytest.mark.parametrize("i", range(5000))
def test_small(i):
    assert i * 0.5 <= i
"""
SCIPY_FILES = ("basic", "boxcox", "logit", "orthogonal", "spherical_bessel")
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def cpu_seconds(arguments, folder):
    # An installed package has its bytecode cached.
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(plain, watched, folder, rounds):
    """The added seconds and the ratio. The first pair only fills the caches."""
    times = [[cpu_seconds(run, folder) for run in (plain, watched)] for _ in range(rounds + 1)]
    added = statistics.median(under - without for without, under in times[1:])
    return added, statistics.median(under / without for without, under in times[1:])


def rows(folder, rounds):
    for name, watched in (
        ("import fptrap", ["-c", "import fptrap"]),
        ("start-up of the command line", ["-m", "fptrap", "-c", "pass"]),
        ("... with --json", ["-m", "fptrap", "--json", "r.json", "-c", "pass"]),
    ):
        added, _ = compare(["-c", "pass"], watched, folder, rounds)
        yield name, f"{added * 1000:+.0f} ms"

    (folder / "test_small.py").write_text(SMALL_TESTS)
    small = [*PYTEST, "test_small.py"]
    _, ratio = compare(small, [*small, "--fptrap"], folder, rounds)
    yield "pytest, 5,000 small tests", f"{ratio:.2f}x"

    scipy = [*PYTEST, "--pyargs", *(f"scipy.special.tests.test_{name}" for name in SCIPY_FILES)]
    watched = [*scipy, "--fptrap", "--fptrap-include=scipy"]
    cpu_seconds([*watched, "--fptrap-update-baseline"], folder)
    _, ratio = compare(scipy, watched, folder, max(1, rounds // 2))
    yield "pytest, part of scipy.special, with a baseline", f"{ratio:.2f}x"
