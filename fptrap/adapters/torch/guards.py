"""Putting guards into torch's dispatcher, and taking them out.

That takes milliseconds, so a block that is entered again and again leaves them in, idle. So does
one that ends while other threads are busy. Idle guards go once the program uses them.

The guards that matter only for 16-bit floats, such as that of `mm`, go while a program has none.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace

from fptrap.adapters.torch import ops, private
from fptrap.adapters.torch._hot import Guard, Switch, on_narrow
from fptrap.adapters.torch._traffic import Traffic
from fptrap.system.originals import time

#: A block that starts within this time after the last one ended is taken to be in a loop.
REPEAT_SECONDS = 1.0
#: Passing on this many calls takes about as long as taking the guards out and putting them back.
IDLE_CALLS = 2000
_NEVER_ON = SimpleNamespace(on=False)


class _Guards:
    def __init__(self) -> None:
        self._traffic = Traffic()
        self._switch = Switch(self._idle_call, self._traffic.note_call, self._retire_narrow)
        #: The ops that have a guard, and the functions that take those out.
        self._guarded: set[str] = set()
        self._undo: list[Callable[[], None]] = []
        self._undo_narrow: list[Callable[[], None]] = []
        #: The tables of `ops` that they came from.
        self._tables: set[frozenset[str]] = set()
        self._off_since = self._next_attempt = -REPEAT_SECONDS
        self._idle_calls = 0.0
        self._repeated = False
        # For a thread that wakes from other work just as the guards go.
        self._kept_alive: deque[list[object]] = deque(maxlen=8)

    def scan(self, table: frozenset[str], sensor: object) -> None:
        """Have the results of these ops on the CPU scanned."""
        self._want(table)
        self._guard_narrow()
        self._switch.scanner = sensor

    def switch_off(self) -> None:
        if not self._switch.on:
            return
        on_narrow(None)
        self._traffic.forget()
        self._idle_calls, self._next_attempt = 0, time.monotonic() + REPEAT_SECONDS
        self._switch.on, self._switch.scanner = False, None
        if not self._repeated and private.is_between_ops():
            self._remove()
        self._off_since = time.monotonic()

    def _want(self, table: frozenset[str]) -> None:
        if not self._switch.on:
            self._repeated = time.monotonic() - self._off_since < REPEAT_SECONDS
            if self._undo and table not in self._tables and private.is_between_ops():
                self._remove()
            self._switch.on = True
        if not self._undo:
            self._guarded, self._tables = set(), set()
        if table not in self._tables:
            self._undo += self._install(table - self._guarded)
            self._guarded |= table
            self._tables.add(table)

    def _guard_narrow(self) -> None:
        on_narrow(None)
        self._switch.needless_calls = 0
        if not self._undo_narrow:
            self._undo_narrow += self._install(ops.untrapped_when_narrow() - self._guarded, True)

    def _retire_narrow(self) -> None:
        """Not beside a busy thread, which is given no time to get out of the way."""
        if private.is_between_ops():
            self._switch.needless_calls = 0
            self._traffic.forget()
            if self._traffic.run_if_clear([self._undo_narrow], _NEVER_ON):
                on_narrow(self._guard_narrow)

    def _install(self, names: frozenset[str], if_narrow: bool = False) -> list[Callable[[], None]]:
        private.prepare_wrapped_numbers()
        guards = {
            (name, key): Guard(ops.op(name), name, self._switch, if_narrow)
            for name in names
            if not private.is_overridden(name, key := ops.guard_key(name))
        }
        undo = private.override(guards)
        self._kept_alive.append([private.hold_kernel(*entry) for entry in guards])
        return undo

    def _remove(self) -> bool:
        return self._traffic.run_if_clear([self._undo, self._undo_narrow], self._switch)

    def _idle_call(self, op: ops.Op) -> None:
        self._idle_calls += 1
        now = time.monotonic()
        is_due = self._idle_calls >= IDLE_CALLS or now >= self._next_attempt
        if (is_due or self._traffic.is_meeting) and op.comes_last and private.is_between_ops():
            # After a failure only the clock counts, which bounds the share of time spent waiting.
            self._idle_calls, self._next_attempt = -math.inf, now + REPEAT_SECONDS
            self._traffic.meet([self._undo, self._undo_narrow], self._switch)


guards = _Guards()
