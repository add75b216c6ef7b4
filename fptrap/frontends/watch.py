"""`enabled()`, `disabled()` and the Watch behind every interface."""

from __future__ import annotations

import os
from _thread import RLock, get_ident
from collections.abc import Callable, Iterable
from typing import Any, TextIO, cast

from fptrap import _fenv, adapters, processes
from fptrap.frontends.blocks import decorate
from fptrap.model.fault import Fault, Report, worst_first
from fptrap.model.settings import Settings, SettingsError, load
from fptrap.runtime import blame, control, dispatch, outcomes, scope, usercode
from fptrap.runtime.findings import Findings
from fptrap.sensors import backends, checks, router
from fptrap.sensors.atomic import Block, Holding, Paused, Switch
from fptrap.system import forks
from fptrap.system.imports import preload

_lock = RLock()
_session: Watch | None = None


class Watch(Findings, Switch):
    """A context manager and decorator that watches the whole process while it is open.

    It can be opened again, also from several threads at once; its findings add up.
    """

    def __init__(
        self, settings: Settings, *, user_files: Iterable[str] = (), fallback: bool = False
    ) -> None:
        super().__init__(settings, user_files, fallback)
        self._is_on = False

    def start(self) -> None:
        self.__enter__()

    def stop(self) -> None:
        """Close the watch. In raise mode, this raises a fault that has not been raised yet."""
        self.__exit__(None, None, None)

    def _switch(self) -> None:
        with Holding(_lock):
            if not self.depth:
                self._close()
            elif not self._is_on:
                self._open()

    def _open(self) -> None:
        router.connect(dispatch)
        backend = backends.choose(self.settings.backend)
        processes.follow(self, self._settle)
        self.backend, self.opener = backend.name, get_ident()
        self.by_value = self.settings.thorough or backend.by_value
        if backend.note:
            self.add_note(backend.note)
        if self not in scope.opened:
            scope.opened.append(self)
        usercode.configure(scope.opened)
        control.update(scope.opened)
        if len(scope.opened) == 1:
            adapters.start()
        else:
            adapters.adjust()
        self._is_on = True

    def _close(self) -> None:
        self._is_on = False
        if self in scope.opened:
            scope.opened.remove(self)
        control.update(scope.opened)
        if scope.opened:
            usercode.configure(scope.opened)
            adapters.adjust()
        else:
            adapters.stop()
        processes.unfollow(self)

    def _raise_owed(self, error: BaseException | None) -> None:
        owed, self.deliveries = self.deliveries, []
        faults = [fault for delivery in owed if (fault := delivery.take())]
        if faults and error is None:
            raise faults[0]

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return decorate(self, function)

    def _settle(self, of_all_threads: bool = True) -> None:
        if not self.depth or _fenv.is_paused():
            return
        router.sense_now()
        adapters.settle()
        with Paused():
            outcomes.settle(self, of_all_threads)
            control.gaps(self)
            processes.collect(self)

    def _before_leaving(self, error: BaseException | None) -> None:
        # The interfaces see to uncaught exceptions by themselves.
        is_uncaught = isinstance(error, Exception) and not (self.fallback or _fenv.is_paused())
        blamed = self.blame(error) if error is not None and is_uncaught else []
        if error is not None and blamed and self.settings.on_fault == "raise":
            with Paused():
                preload("fptrap.report.text")
                from fptrap.report.text import fault_text

                error.add_note("\n" + "\n\n".join(map(fault_text, blamed)))
        self._settle(of_all_threads=self.depth == 1)

    def blame(self, error: BaseException, failed_test: bool = False) -> list[Fault]:
        """Say that an exception has ended the program or a test. Returns the faults behind it."""
        with Paused():
            try:
                return blame.blame(self, error, failed_test)
            except Exception as failure:
                dispatch.failed(failure)
                return []

    @property
    def faults(self) -> list[Fault]:
        """One for each site, in order of first sight."""
        self._settle()
        return sorted(self.fault_sites.values(), key=lambda fault: fault.time)

    @property
    def contained(self) -> list[Fault]:
        """What tripped the FPU and is no fault, each with its `reason`."""
        self._settle()
        return list(self.contained_sites.values())

    @property
    def entries(self) -> list[Fault]:
        """Where a NaN or Inf came in without arithmetic, and did no harm. The worst come first."""
        self._settle()
        return worst_first(self.entry_sites.values())

    @property
    def suspected(self) -> list[Fault]:
        """Traps that show a birth which no value could confirm or clear."""
        self._settle()
        return worst_first(self.suspected_sites.values())

    def snapshot(self) -> Report:
        faults, contained = self.faults, list(self.contained_sites.values())
        return Report(
            self.backend,
            faults,
            contained,
            list(self.unwatched),
            list(self.notes),
            entries=worst_first(self.entry_sites.values()),
            suspected=worst_first(self.suspected_sites.values()),
            failures=list(self.failures),
        )

    def take(self) -> list[Fault]:
        """The faults so far, which are then forgotten."""
        faults = self.faults
        self.fault_sites, self.deliveries, self.births = {}, [], 0
        self.origins, self.repairs = {}, {}
        checks.renew_polls()
        return faults

    def add_user_files(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        self.user_files += paths
        usercode.add_paths(paths)

    def report(self, file: TextIO | None = None, *, verbose: bool = False) -> str:
        """Print the report, by default to stderr, and return it as plain text."""
        from fptrap.report.text import print_report, report_text

        report = self.snapshot()
        with Paused():
            print_report(report, file, verbose=verbose)
            return report_text(report, verbose=verbose)


class _Disabled(Block):
    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return decorate(self, function)


def _kind_names(kinds: Iterable[object]) -> tuple[object, ...]:
    names: list[object] = []
    for kind in kinds:
        if isinstance(kind, list | tuple | set | frozenset):
            names += _kind_names(kind)
        elif type(kind) is not int:
            names.append(kind)
        elif not kind or kind & ~_fenv.FE_ALL_EXCEPT:
            raise SettingsError(f"{kind:#x} is no combination of the FE_* constants")
        else:
            names += [name for name, bit in _fenv.BITS.items() if kind & bit]
    return tuple(names)


def _load(kinds: tuple[object, ...], settings: dict[str, Any]) -> Settings:
    if "trap" in settings:
        kinds = (*kinds, settings.pop("trap"))
    return load(trap=_kind_names(kinds) or None, **settings)


def enabled(*kinds: int | str | Iterable[str], **settings: Any) -> Watch:
    """Watch for the given kinds; by default FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW.

    The keywords are `on_fault` ("raise", "warn" or "record"), `strict`, `thorough`, `include`,
    `ignore`, `backend` and the other settings.
    """
    if len(kinds) == 1 and callable(kinds[0]):  # @fptrap.enabled, without brackets
        return cast(Watch, enabled(**settings)(kinds[0]))
    return Watch(_load(kinds, settings))


def disabled(function: Callable[..., Any] | None = None, /) -> Any:
    """Stop watching this thread or task, and the native work that it starts."""
    return _Disabled()(function) if function else _Disabled()


def enable(*kinds: int | str | Iterable[str], **settings: Any) -> Watch:
    """Watch every thread until disable(). This replaces the watch of an earlier call."""
    global _session
    watch = Watch(_load(kinds, settings), fallback=True)
    disable()
    _session = watch
    watch.start()
    return watch


def disable() -> None:
    """Close the watch that enable() opened, if any."""
    global _session
    watch, _session = _session, None
    if watch:
        watch.stop()


def current() -> Watch | None:
    """The watch that a fault of the calling thread or task would go to."""
    return cast("Watch | None", scope.watch_for()[0])


def _forget_parent() -> None:
    global _lock
    _lock = RLock()
    forks.abandon_imports()
    for watch in scope.opened:
        watch.fault_sites, watch.contained_sites, watch.deliveries = {}, {}, []
        watch.entry_sites, watch.suspected_sites, watch.failures = {}, {}, []
        watch.origins, watch.repairs, watch.pending = {}, {}, {}
        watch.shown, watch.opener = [], get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
