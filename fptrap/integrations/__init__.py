"""Knowledge of particular libraries. Each is loaded once the program has imported its library."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from fptrap import interrupts, scope
from fptrap.atomic import Paused
from fptrap.imports import preload
from fptrap.integrations import waiting
from fptrap.integrations.base import Integration
from fptrap.integrations.waiting import when_imported

if TYPE_CHECKING:
    from fptrap.settings import Settings

__all__ = ["Integration", "active", "start", "stop", "when_imported"]

#: The module that each waits for. numexpr starts its threads before its own import is over.
_MODULES = ("numpy", "pandas", "numexpr.interpreter", "ctypes", "cffi", "numba", "torch")

#: Those that have been started.
active: list[Integration] = []


def start(settings: Settings) -> None:
    for module in _MODULES:
        when_imported(module, functools.partial(_start, module.partition(".")[0], settings))


def stop() -> None:
    waiting.cancel()
    while active:
        active[-1].stop()  # It stays listed until it has stopped, in case Ctrl-C cuts that short.
        active.pop()


def _start(library: str, settings: Settings) -> None:
    with Paused():
        try:
            name = f"{__name__}.{library}"
            preload(name)
            integration = sys.modules[name].integration
            integration.start(settings)
            active.append(integration)
        except Exception as error:  # This runs inside the program's own import.
            interrupts.pass_on(error)
            for ledger in scope.opened:
                ledger.add_unwatched(f"{library}, as its integration failed ({error!r:.200})")
