"""The known ways in which floating-point traps kill, hang or change a program."""

import ctypes
import faulthandler
import math
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from ctypes import c_int

import numpy as np
import pytest
from isolation import copy_of_library, in_child, kinds, library, run

import fptrap

pytestmark = pytest.mark.needs_traps
MASKS = 0x1F80


def record(*arguments, **settings):
    return fptrap.enabled(*arguments, on_fault="record", backend="trap", **settings)


@in_child
def test_long_double_keeps_its_results_and_warnings():
    def outcomes():
        values = np.array([0, 1, -1, np.inf, np.nan, np.finfo(np.longdouble).max], np.longdouble)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            operations = np.divide, np.multiply, np.subtract, np.power
            results = [repr(each(values[:, None], values)) for each in operations]
            results += [repr(each(values)) for each in (np.log, np.sqrt, np.exp, np.float64)]
        return results, [str(warning.message) for warning in caught]

    plain = outcomes()
    with record():
        assert outcomes() == plain


@in_child
def test_overflow_that_is_raised_on_x87_is_seen():
    native = library()
    np.seterr(all="ignore")
    with record() as watch:
        native.raise_overflow_d()
        np.exp(np.full(40, 100, np.float32))
        np.full(4, 60000, np.float16) * 2
    assert kinds(watch) == ["overflow"] * 3


@in_child
def test_trap_under_a_lock_that_the_holder_of_the_gil_waits_for():
    native, with_gil = library(), library(ctypes.PyDLL)
    with record() as watch:
        thread = threading.Thread(target=lambda: native.trap_under_lock_d())
        thread.start()
        while not c_int.in_dll(native, "holding").value:
            time.sleep(0.001)
        with_gil.take_lock()
        thread.join()
    assert kinds(watch) == ["divbyzero"]


@in_child
def test_no_python_code_runs_inside_the_handler():
    import gc

    native = library(ctypes.PyDLL)
    inside, ran = c_int.in_dll(native, "inside"), []

    def note(*arguments):
        if inside.value:
            ran.append(arguments)

    sys.addaudithook(note)
    gc.callbacks.append(note)
    gc.set_threshold(1)
    for hook in (None, note):
        sys.setprofile(hook)
        with record() as watch:
            for number in range(20):
                exec(compile("[native.flagged_d()]", f"new{number}.py", "exec"), {"native": native})
        assert len(kinds(watch)) == 20
    assert not ran


@in_child
def test_errno_survives_a_trap():
    for native in (library(), library(ctypes.PyDLL)):
        with record():
            assert native.errno_after_trap(77) == ctypes.get_errno() == 77


@in_child
def test_worker_is_heard_while_its_caller_keeps_the_gil():
    native = library(ctypes.PyDLL)
    sys.setswitchinterval(100)
    with fptrap.enabled(backend="trap"), pytest.raises(fptrap.FloatingPointFault):
        native.in_new_thread_d()


@in_child
def test_fault_of_a_terminated_pool_worker_is_kept():
    warnings.simplefilter("ignore")
    with record() as watch, multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(math.prod, ([1e308, 10.0],))
    assert kinds(watch) == ["overflow"]


@in_child
def test_handler_that_is_set_inside_a_block_gets_no_trap():
    native, seen = library(), []
    setters = [
        faulthandler.enable,
        faulthandler.disable,
        lambda: signal.signal(signal.SIGFPE, lambda *_: seen.append(1)),
        lambda: signal.signal(signal.SIGFPE, signal.SIG_IGN),
        lambda: signal.signal(signal.SIGTRAP, signal.SIG_DFL),
        lambda: ctypes.CDLL(None).signal(signal.SIGFPE, None),
        native.install_handler,
        native.remove_handler,
    ]
    with record() as watch:
        for setter in setters:
            setter()
            assert not np.less(np.full(1, np.nan), native.one_by_zero_d()).any()
    assert [fault.count for fault in watch.faults] == [len(setters)]
    assert not seen


@in_child
def test_threads_that_block_the_signal_survive():
    native = library()
    with record() as watch:
        assert native.in_thread_born_blocking_d() == math.inf
        assert native.in_thread_that_blocks_d() == math.inf
        assert native.in_timer_d() == math.inf
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGFPE])
        assert native.one_by_zero_d() == math.inf
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGFPE])
        native.zero_by_zero_d()
    assert kinds(watch)[-1:] == ["invalid"]


@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"])
@in_child
def test_plugin_that_blocks_the_signal_in_the_call_that_loads_it(loader):
    native, plugin = library(getattr(ctypes, loader)), copy_of_library(".").encode()
    with record() as watch:
        assert native.call_plugin_d(b"./" + plugin, b"in_thread_born_blocking_d") == math.inf
        assert native.call_plugin_d(b"./" + plugin, b"in_thread_that_blocks_d") == math.inf
        os.environ["HAZARDS_WHEN_LOADED"] = "start a thread"
        assert native.call_plugin_d(b"./" + plugin, b"third_d") == 1 / 3
        native.call_plugin_d(b"./" + plugin, b"zero_by_zero_d")
    assert kinds(watch)[-1:] == ["invalid"]


@pytest.mark.parametrize("inside", [False, True])
@in_child
def test_library_that_blocks_the_signal_as_it_is_loaded(inside):
    path = os.path.abspath(copy_of_library("."))
    os.environ["HAZARDS_WHEN_LOADED"] = "block"
    with record():
        pass
    native = None if inside else library(path=path)
    with record() as watch:
        native = native or library(path=path)
        assert native.one_by_zero_d() == math.inf
    assert any("block SIGFPE" in gap for gap in watch.unwatched)


@in_child
def test_masks_that_are_restored_after_the_block_are_harmless():
    native = library()
    with record() as watch:
        armed = native.control_word()
    assert armed & MASKS != MASKS
    native.set_control_word(armed)
    assert native.one_by_zero_d() == math.inf
    assert native.control_word() & MASKS == MASKS
    assert not kinds(watch)


@in_child
def test_default_environment_leaves_the_traps_on():
    native = library()
    with record() as watch:
        native.reset_environment()
        native.one_by_zero_d()
    assert kinds(watch) == ["divbyzero"]


@pytest.mark.parametrize("divides", [0, 1])
@in_child
def test_sleeping_native_thread_is_not_interrupted(divides):
    native = library()
    native.start_sleeper(divides)
    for number, kind in enumerate(("invalid", "divbyzero", "overflow", "divbyzero") * 2):
        time.sleep(0.01)
        with record(kind):
            time.sleep(0.05)
        library(path=os.path.abspath(copy_of_library(".", f"{number}.so")))
    assert native.stop_sleeper() == 0


@in_child
def test_arming_does_not_prolong_a_timeout():
    import select

    waited = []

    def wait():
        start = time.monotonic()
        select.poll().poll(2000)
        waited.append(time.monotonic() - start)

    with record("invalid"):
        thread = threading.Thread(target=wait)
        thread.start()
    time.sleep(1.5)
    with record():
        thread.join()
    assert waited[0] < 3.4  # Begun afresh, it would take 3.5 seconds.


@in_child
def test_older_pool_is_armed_and_its_fault_reaches_the_caller():
    native, numbers = library(), (ctypes.c_double * 2)(1, 1)
    native.invert_in_parallel(numbers, 2)
    numbers[1] = 0
    with record() as watch:
        native.invert_in_parallel(numbers, 2)
    assert kinds(watch) == ["divbyzero"]


@in_child
def test_stale_flags_neither_mislead_nor_get_lost():
    native = library()
    native.one_by_zero_d(), native.zero_by_zero_d()
    with record() as watch:
        native.overflow_after_stale_flags_d()
        flags = native.control_word()
    assert kinds(watch) == ["overflow"]
    assert flags & 0xD == 0xD


@in_child
def test_code_without_unwind_tables_or_with_wrong_ones():
    page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(bytes.fromhex("660fefc0 f20f5ec0 c3"))  # pxor, divsd, ret
    jitted = ctypes.CFUNCTYPE(ctypes.c_double)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    native = library()
    faulthandler.enable()
    with record() as watch:
        jitted()
        native.wrong_tables_d()
    assert kinds(watch) == ["invalid", "invalid"]
    assert "divsd" in watch.report(open(os.devnull, "w"))  # noqa: SIM115


def divide_often():
    native = library()
    with record(), pytest.raises(ZeroDivisionError):
        native.divide_repeatedly(1000)
    print("went on", flush=True)
    with record():
        native.endless_division()


def test_repeated_integer_division_is_raised_once_and_an_endless_one_ends():
    done = run(divide_often)
    assert done.stdout == "went on\n"
    assert done.returncode == -signal.SIGFPE
    assert done.stderr.count("refused by the CPU") == 2
    assert "keeps repeating" in done.stderr
