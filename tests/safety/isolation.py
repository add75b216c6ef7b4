"""Runs a function of a test module in a process of its own, with a time-out."""

import ast
import atexit
import ctypes
import functools
import inspect
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))  # for a child

from support import compile_library, run_python  # noqa: E402


@functools.cache
def library_path():
    """hazards.c, compiled once for all children."""
    if "HAZARDS_LIBRARY" in os.environ:
        return os.environ["HAZARDS_LIBRARY"]
    if sys.platform != "linux":
        import pytest

        pytest.skip("the hazards are those of Linux")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    source = (HERE / "hazards.c").read_text()
    return str(compile_library(folder, source, "-fopenmp", "-pthread", "-ldl", name="hazards"))


def library(loader=ctypes.CDLL, path=None):
    """Functions whose names end in `_d` return a double."""

    class Library(loader):
        def __getitem__(self, name):
            function = super().__getitem__(name)
            function.restype = ctypes.c_double if name.endswith("_d") else ctypes.c_int
            return function

    return Library(path or library_path(), use_errno=True)


def copy_of_library(folder, name="copy.so"):
    """The path of a library that has not been loaded yet."""
    return str(shutil.copy(library_path(), Path(folder, name)))


def run(function, *options, timeout=90, input=None, **arguments):
    """Call a function in a child, after any interpreter options. Arguments must be literals."""
    literals = {
        name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()
    }
    call = inspect.getfile(function), function.__name__, repr(literals)
    environment = {"HAZARDS_LIBRARY": library_path(), "OMP_WAIT_POLICY": "passive"}
    with tempfile.TemporaryDirectory() as folder:
        return run_python(
            *options, __file__, *call, cwd=folder, env=environment, timeout=timeout, input=input
        )


def in_child(test):
    """The test's body runs in a child, which has to end well and print nothing to stderr."""

    @functools.wraps(test)
    def parent(**arguments):
        done = run(test, **arguments)
        assert not (done.returncode or done.stderr), f"{done.returncode}: {done.stderr[-4000:]}"

    return parent


def kinds(watch):
    """The kinds of a watch's faults. A failure of fptrap's own fails the test."""
    found = [fault.kind for fault in watch.faults]
    assert not [gap for gap in watch.unwatched if "failed" in gap], watch.unwatched
    return found


if __name__ == "__main__":
    _, file, name, literals = sys.argv
    namespace = runpy.run_path(file)
    inspect.unwrap(namespace[name])(**ast.literal_eval(literals))
