"""Raising from a hook as if the instruction before had raised.

A hook runs at the next instruction, which may lie outside the `try` or `with` that covered the
faulting one: in `with lock: return a / b` an exception raised there would leak the lock. So for
the moment of the raise the code gets an exception table in which both have the same handler.
"""

from __future__ import annotations

from types import CodeType

from fptrap.cpython.bytecode import exception_table

Entry = tuple[int, int, int, int, int]


def _handler(entries: list[Entry], offset: int) -> tuple[int, ...] | None:
    return next((entry[2:] for entry in entries if entry[0] <= offset // 2 < entry[1]), None)


def same_handler(code: CodeType, one: int, other: int) -> bool:
    entries = exception_table(code)
    return _handler(entries, one) == _handler(entries, other)


def table_for_raising(code: CodeType, faulting: int, following: int) -> bytes | None:
    """The table to raise under at `following`, or None if the code's own will do."""
    entries = exception_table(code)
    wanted, found = _handler(entries, faulting), _handler(entries, following)
    # A deeper handler is that of a `with` whose __enter__ has just run, so __exit__ is owed.
    if wanted is None or wanted == found or (found and found[1] > wanted[1]):
        return None
    unit = following // 2
    pieces = [(unit, unit + 1, *wanted)]
    for start, end, *handler in entries:
        pieces += [(start, min(end, unit), *handler), (max(start, unit + 1), end, *handler)]
    return b"".join(_encode(*piece) for piece in sorted(pieces) if piece[0] < piece[1])


def _encode(start: int, end: int, handler: int, depth: int, pushes_offset: int) -> bytes:
    encoded = bytearray()
    for number in (start, end - start, handler, depth << 1 | pushes_offset):
        shifts = range(max(number.bit_length() - 1, 0) // 6 * 6, -1, -6)
        encoded += bytes(number >> shift & 63 | (64 if shift else 0) for shift in shifts)
    encoded[0] |= 128
    return bytes(encoded)
