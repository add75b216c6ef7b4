"""Function names from an ELF file's symbol tables.

The file is read with `pread` and never mapped: touching the map of a library that a build has
just truncated would kill the watched program with SIGBUS.
"""

from __future__ import annotations

import os
import struct
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

#: 64 bits, in this machine's byte order: nothing else can have been loaded.
_MAGIC = b"\x7fELF\x02" + (b"\x01" if sys.byteorder == "little" else b"\x02")
_HEADER = struct.Struct("=40xQ12xHH")
_SECTION = struct.Struct("=II16xQQI20x")
_SYMBOL = struct.Struct("=IBxHQQ")
_SHT_SYMTAB, _SHT_DYNSYM, _STT_FUNC = 2, 11, 2
_LONGEST_NAME = 1 << 14
_MOST_ALIASES = 16
_SYMBOLS_PER_READ = 1 << 14


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int


class _File:
    """An open file, of which only what exists can be read."""

    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, a FIFO at this path would hang the program.
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def version(self) -> tuple[int, int, int]:
        status = os.fstat(self.fd)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.fd, size, offset)
        if len(data) < size:
            raise ValueError("truncated ELF file")
        return data

    def string(self, offset: int) -> str:
        data = os.pread(self.fd, _LONGEST_NAME, offset)
        return data[: max(data.find(0), 0)].decode(errors="replace")


_UNREADABLE = (OSError, ValueError, IndexError, OverflowError)


def _was_replaced(path: str) -> bool:
    """Whether a rebuild or an upgrade has put another file where the loaded one was."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return b" %s (deleted)\n" % os.fsencode(os.path.realpath(path)) in maps.read()
    return False


class SymbolTable:
    """The functions of one library, by address. A damaged or missing library has none."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.has_dwarf = False
        self._version: tuple[int, int, int] | None = None
        # One entry per function, in the file's order; a name is held as its offset in the file.
        self._starts, self._sizes, self._names = array("Q"), array("Q"), array("Q")
        try:
            with _File(path) as file:
                self._version = file.version()
                if not _was_replaced(path):
                    self._load(file)
        except _UNREADABLE:
            del self._starts[:]
        self._order = array("I", sorted(range(len(self._starts)), key=self._starts.__getitem__))

    def _load(self, file: _File) -> None:
        header = file.read(0, _HEADER.size)
        if not header.startswith(_MAGIC):
            raise ValueError("not an ELF file of this machine")
        offset, count, names_index = _HEADER.unpack(header)
        table = file.read(offset, count * _SECTION.size)
        sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
        section_names = sections[names_index].offset
        self.has_dwarf = any(file.string(section_names + s.name) == ".debug_line" for s in sections)
        by_type = {section.type: section for section in sections}
        # Where there is a .symtab, it holds all that .dynsym does.
        if symbols := by_type.get(_SHT_SYMTAB) or by_type.get(_SHT_DYNSYM):
            self._load_functions(file, symbols, sections[symbols.link].offset)

    def _load_functions(self, file: _File, symbols: _Section, strings: int) -> None:
        end = symbols.offset + symbols.size - symbols.size % _SYMBOL.size
        step = _SYMBOLS_PER_READ * _SYMBOL.size
        for offset in range(symbols.offset, end, step):
            chunk = file.read(offset, min(step, end - offset))
            for name, info, defined, start, size in _SYMBOL.iter_unpack(chunk):
                if info & 15 == _STT_FUNC and defined and size:
                    self._starts.append(start)
                    self._sizes.append(size)
                    self._names.append(strings + name)

    def names(self, addresses: Iterable[int]) -> dict[int, str]:
        """The symbol of the function around each address, for those that lie in one."""
        try:
            with _File(self.path) as file:
                if file.version() != self._version:
                    return {}
                return {at: name for at in addresses if (name := self._name(file, at))}
        except _UNREADABLE:
            return {}

    def _name(self, file: _File, address: int) -> str | None:
        start_of = self._starts.__getitem__
        end = bisect_right(self._order, address, key=start_of)
        if end == 0:
            return None
        start = start_of(self._order[end - 1])
        first = bisect_left(self._order, start, key=start_of)
        aliases = [
            file.string(self._names[index])
            for index in self._order[first:end][:_MOST_ALIASES]
            if address < start + self._sizes[index]
        ]
        # The shortest is the public one: "log" beside "__ieee754_log".
        return min(aliases, key=len, default=None)
