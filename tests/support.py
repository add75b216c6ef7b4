"""Helpers for tests that run a program in a child process, or compile a library."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fptrap

#: Children import the same fptrap as the tests do, wherever they run.
IMPORT_ROOT = str(Path(fptrap.__file__).parent.parent)


def run_python(*arguments, cwd=None, env=None, timeout=120, input=None):
    """Run this interpreter. `env` is added to the environment; a value of None removes a name."""
    inherited = {name: value for name, value in os.environ.items() if "FPTRAP_" not in name}
    if "site-packages" not in IMPORT_ROOT:
        inherited["PYTHONPATH"] = IMPORT_ROOT
    environment = {
        name: str(value) for name, value in (inherited | (env or {})).items() if value is not None
    }
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        timeout=timeout,
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
    )


def run_script(folder, source, *options, **keywords):
    """Save source text as program.py and run it, after any interpreter options."""
    script = Path(folder, "program.py")
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    return run_python(*options, script, cwd=folder, **keywords)


def compile_library(folder, source, *flags, name="native", suffix=".c"):
    """Build a shared library with debug information, and return its path."""
    file = Path(folder, name + suffix)
    file.write_text(textwrap.dedent(source))
    library = file.with_suffix(".so")
    compiler = "gfortran" if suffix == ".f90" else "cc"
    command = [compiler, "-O1", "-g", "-shared", "-fPIC", file, "-o", library, *flags, "-lm"]
    subprocess.run(command, check=True, cwd=folder, timeout=120)
    return library
