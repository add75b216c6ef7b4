"""The settings that every interface shares."""

from __future__ import annotations

from dataclasses import dataclass

from fptrap import kinds


@dataclass(frozen=True)
class Settings:
    """What to watch, and what to do about a fault."""

    trap: tuple[str, ...] = kinds.DEFAULT
    on_fault: str = "raise"
    strict: bool = False
    thorough: bool = False
    backend: str = "auto"
    include: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
