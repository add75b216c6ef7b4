"""Whose code is it: the user's, a library's or the standard library's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

from fptrap._fenv import Event
from fptrap.cpython.bytecode import code_map
from fptrap.cpython.expressions import stored_attributes
from fptrap.runtime import adapter
from fptrap.runtime.findings import Findings
from fptrap.sensors import owners
from fptrap.sensors.owners import Owner
from fptrap.symbols import sources
from fptrap.system.originals import os

_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD = os.path.join(os.path.realpath(os.path.dirname(os.__file__)), "")
#: What cloudpickle puts in place of the file of a function that it sends. The lines stay right.
_PICKLED = "<dynamic-code>"
_EXECUTORS = tuple(
    os.path.join(*module.split(".")) + ".py"
    for module in (
        "concurrent.futures.thread",
        "concurrent.futures.process",
        "multiprocessing.pool",
    )
)

_lies_with_user = functools.lru_cache(maxsize=1024)(sources.is_users)

_packages: frozenset[str] = frozenset()
_paths: frozenset[str] = frozenset()


def configure(watches: Iterable[Findings]) -> None:
    """Take the further user code that the open watches name."""
    global _packages, _paths
    packages = frozenset(name for watch in watches for name in watch.settings.include)
    paths = frozenset(_real(path) for watch in watches for path in watch.user_files)
    if (packages, paths) != (_packages, _paths):
        _packages, _paths = packages, paths
        _start_anew()


def _start_anew() -> None:
    by_prefix: dict[str, int] = {"<frozen ": Owner.STANDARD}
    if not (_packages or any(map(_is_installed, _paths))):
        folders = [os.path.join(each, "") for each in sys.path if type(each) is str]
        standard = os.path.dirname(os.__file__)
        by_prefix |= {each: Owner.LIBRARY for each in folders if each.endswith(_INSTALLED)}
        by_prefix |= {standard + each: 0 for each in _INSTALLED if standard + each not in by_prefix}
        by_prefix |= {os.path.join(standard, each): Owner.EXECUTOR for each in _EXECUTORS}
        by_prefix[standard + os.sep] = Owner.STANDARD
    owners.classify_with(classify, by_prefix)


def add_paths(paths: Iterable[str]) -> None:
    global _paths
    new = {_real(path) for path in paths}
    added, _paths = new - _paths, _paths | new
    if any(map(_is_installed, added)):
        _start_anew()


@functools.lru_cache(maxsize=8192)
def _real(path: str) -> str:
    return os.path.realpath(path)


def _is_installed(path: str) -> bool:
    return any(part in path for part in _INSTALLED) or path.startswith(_STANDARD)


def _is_named(path: str, module: str) -> bool:
    for package in _packages:
        inside = os.sep + package.replace(".", os.sep)
        if f"{module}.".startswith(f"{package}.") or any(
            f"-packages{inside}{end}" in path for end in (os.sep, ".")
        ):
            return True
    while path not in _paths:
        path, name = os.path.split(path)
        if not name:
            return False
    return True


def _is_part_of_library(module: str) -> bool:
    """A library may write one of its modules to a temporary folder, as PyTorch Geometric does."""
    package = sys.modules.get(module.partition(".")[0]) if "." in module else None
    file = stored_attributes(package).get("__file__")
    return type(file) is str and any(part in file for part in _INSTALLED)


def classify(code: CodeType, frame: FrameType | None) -> int:
    """The Owner of some code."""
    module = code_map(code).memo.get("module")
    file = code.co_filename
    if any(each.is_generated(code) for each in adapter.active):
        return Owner.GENERATED
    if file.startswith("<"):
        # Compiled from a string: it is the module's that it runs in, or else its caller's.
        if frame is None:
            return 0
        home = dict.get(frame.f_globals, "__file__")
        if file == _PICKLED and type(home) is str:
            code_map(code).memo["file"] = home
        if module == "__main__":
            return Owner.USER
        if type(home) is not str:
            caller = frame.f_back and owners.program_frame(frame.f_back)
            return owners.owner(caller) if caller else Owner.USER
        file = home
    path = _real(file)
    # A link in site-packages may point into a package store, which is no more the user's.
    if _is_named(path, module or ""):
        return Owner.USER
    if not (_is_installed(path) or _is_installed(file)):
        return Owner.LIBRARY if _is_part_of_library(module or "") else Owner.USER
    if any(part in file for part in _INSTALLED):
        return Owner.LIBRARY
    return Owner.EXECUTOR if file.endswith(_EXECUTORS) else Owner.STANDARD


def in_users_library(event: Event) -> bool:
    """Whether a native library of the user's own was running."""
    return bool(users_libraries(event))


def users_libraries(event: Event) -> list[str]:
    paths = dict.fromkeys(path for path, _ in event.addresses)
    return [path for path in paths if path and _is_users_library(path)]


def _is_users_library(library: str) -> bool:
    return _is_named(_real(library), "") or _lies_with_user(library)


_start_anew()
