"""The Python interface: when the exception arrives, whose it is, and what it says."""

import cases
import pytest
from support import compile_library, run_python, run_script

import fptrap


@pytest.mark.parametrize("name", cases.names("raising.py"))
def test_block(name, backend):
    cases.check_passes("raising.py", name, backend)


@pytest.mark.needs_traps
@pytest.mark.parametrize("name", cases.names("native.py"))
def test_native_library(name):
    cases.check_passes("native.py", name, "trap")


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("divbyzer",), {}, "did you mean 'divbyzero'"),
        ((1 << 20,), {}, "FE_"),
        ((), {"on_fault": "explode"}, "unknown action"),
        ((), {"backend": "magic"}, "unknown backend"),
        ((), {"strickt": True}, "did you mean 'strict'"),
    ],
)
def test_wrong_argument_is_refused_before_the_block(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        fptrap.enabled(*arguments, **keywords)


def test_importing_changes_nothing():
    done = run_python(
        "-c",
        """
import os, signal, sys
def state():
    status = list(open("/proc/self/status")) if os.path.exists("/proc") else []
    handlers = [line for line in status if "SigCgt" in line], signal.getsignal(signal.SIGFPE)
    return handlers, list(sys.meta_path), dict(os.environ), sys.gettrace()
before = state()
import fptrap
from fptrap import enabled, fenv, FE_INVALID
assert state() == before
assert not {"torch", "pytest", "numpy", "rich", "psutil"} & set(sys.modules)
if hasattr(sys, "monitoring"):
    assert not any(map(sys.monitoring.get_tool, range(6)))
""",
    )
    assert done.returncode == 0, done.stderr


def test_flag_functions_keep_their_meaning_inside_a_block(tmp_path, backend):
    source = f"""
        import fptrap
        from fptrap.fenv import *
        huge = 1e308
        feclearexcept(FE_ALL_EXCEPT)
        feraiseexcept(FE_DIVBYZERO)
        with fptrap.enabled(on_fault="record", backend={backend!r}) as watch:
            huge * 10
            assert fetestexcept(FE_OVERFLOW | FE_INVALID) == FE_OVERFLOW
            feclearexcept(FE_OVERFLOW)
            assert fetestexcept(FE_OVERFLOW | FE_DIVBYZERO) == FE_DIVBYZERO
        assert fetestexcept(FE_OVERFLOW | FE_DIVBYZERO | FE_INVALID) == FE_DIVBYZERO
        assert [fault.kind for fault in watch.faults] == ["overflow"]
    """
    done = run_script(tmp_path, source)
    assert done.returncode == 0, done.stderr


def test_warn_prints_each_site_once_and_goes_on(tmp_path, backend):
    source = f"""
        import fptrap
        huge = 1e308
        with fptrap.enabled(on_fault="warn", backend={backend!r}) as watch:
            for _ in range(3):
                huge * 10
        print(watch.faults[0].count, "1 site" in watch.report())
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "3 True\n"
    assert done.stderr.count("    huge * 10") == 2


def test_library_that_lets_an_exception_out(tmp_path, backend):
    package = tmp_path / "site-packages"
    package.mkdir()
    (package / "solver.py").write_text(
        "def solve(x, repair):\n"
        "    y = x * 10\n"
        "    if repair:\n"
        "        y = 0.0\n"
        "    raise ValueError('no convergence')\n"
        "def each(x, callback):\n"
        "    callback(x * 10)\n"
        "def quietly(x):\n"
        "    x * 10\n"
    )
    source = f"""
        import sys, fptrap
        sys.path.insert(0, "site-packages")
        import solver
        def outcome(call, **settings):
            try:
                with fptrap.enabled(backend={backend!r}, **settings):
                    call()
            except Exception as error:
                print(type(error).__name__, type(error.__context__).__name__)
            else:
                print("clean")
        outcome(lambda: solver.solve(1e308, repair=True))
        outcome(lambda: solver.solve(1e308, repair=False))
        outcome(lambda: solver.each(1e308, lambda value: print("called")))
        outcome(lambda: solver.quietly(1e308))
        outcome(lambda: solver.quietly(1e308), include="solver")
    """
    assert run_script(tmp_path, source).stdout.splitlines() == [
        "ValueError NoneType",
        "FloatingPointFault ValueError",
        "FloatingPointFault NoneType",
        "clean",
        "FloatingPointFault NoneType",
    ]


@pytest.mark.needs_traps
def test_integer_division_is_located_even_if_the_code_then_crashes(tmp_path):
    library = compile_library(tmp_path, "int f(int a, int b) { return *(int *)(long)(a / b); }")
    source = f"""
        import ctypes, fptrap
        with fptrap.enabled():
            ctypes.CDLL({str(library)!r}).f(1, 0)
    """
    done = run_script(tmp_path, source)
    assert done.returncode < 0
    assert "program.py:4 in <module> (native.so+0x" in done.stderr
