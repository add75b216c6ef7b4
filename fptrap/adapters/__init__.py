"""Knowledge of particular libraries. Each is loaded once the program has imported its library."""

from __future__ import annotations

import sys

from fptrap.adapters import waiting
from fptrap.adapters.waiting import when_imported
from fptrap.runtime import scope
from fptrap.runtime.adapter import active
from fptrap.runtime.dispatch import failed
from fptrap.sensors.atomic import Paused
from fptrap.system import interrupts
from fptrap.system.imports import preload

__all__ = ["adjust", "settle", "start", "stop", "when_imported"]

#: The module that each waits for. numexpr starts its threads before its own import is over.
_MODULES = (
    "numpy",
    "scipy",
    "pandas",
    "xarray",
    "numexpr.interpreter",
    "ctypes",
    "cffi",
    "numba",
    "torch",
    "uvloop",
    "jax",
    "polars",
    "pyarrow",
    "dask",
)


def start() -> None:
    _start("common")
    waiting.when_any_imported(_MODULES, _start)


def adjust() -> None:
    """One watch has opened or closed beside others."""
    with Paused():
        for adapter in active:
            try:
                adapter.adjust()
            except Exception as error:
                failed(error)


def settle() -> None:
    for adapter in active:
        try:
            adapter.settle()
        except Exception as error:
            with Paused():
                failed(error)


def stop() -> None:
    waiting.cancel()
    while active:
        active[-1].stop()  # It stays listed until it has stopped, in case Ctrl-C cuts that short.
        active.pop()


def _start(module: str) -> None:
    library = module.partition(".")[0]
    with Paused():
        try:
            name = f"{__name__}.{library}"
            preload(name)
            adapter = sys.modules[name].adapter
            adapter.start()
            active.append(adapter)
        except Exception as error:  # This runs inside the program's own import.
            interrupts.pass_on(error)
            for watch in scope.opened:
                watch.add_unwatched(f"{library}, as its adapter failed ({error!r:.200})")
