"""Python stacks: cheap to take now, and turned into locations when a report needs them."""

from __future__ import annotations

import functools
import itertools
import sys
from importlib.util import decode_source
from types import CodeType, FrameType

from fptrap.cpython import statements
from fptrap.cpython.bytecode import code_map
from fptrap.model.fault import Location
from fptrap.sensors.owners import Owner, capture, owner_of_code
from fptrap.system import interrupts
from fptrap.system.imports import preload
from fptrap.system.originals import open

__all__ = [
    "Place",
    "Stack",
    "capture",
    "locate",
    "locations",
    "place_of",
    "source_lines",
    "typed",
    "user_place",
]

#: A code object, and an offset in it.
Place = tuple[CodeType, int]
#: Innermost first, without fptrap's own frames.
Stack = list[Place]

#: The lines of code that came from -c or stdin. In linecache, warnings would print them too.
typed: dict[str, list[str]] = {}


def place_of(frame: FrameType | None) -> Place | None:
    return (frame.f_code, code_map(frame.f_code).head(frame.f_lasti)) if frame else None


def user_place(stack: Stack) -> Place:
    """The innermost place in user code, or else the innermost of all."""
    for place in stack:
        if owner_of_code(place[0]) == Owner.USER:
            return place
    return stack[0]


def locations(stack: Stack) -> list[Location]:
    """Outermost first, and without the machinery that runs and imports modules."""
    machinery = ("<frozen runpy>", "<frozen importlib.")
    return [
        locate(*each) for each in reversed(stack) if not each[0].co_filename.startswith(machinery)
    ]


def locate(code: CodeType, offset: int) -> Location:
    mapped = code_map(code)
    location: Location | None = mapped.memo.get(offset)
    if location is None:
        file = mapped.memo.get("file", code.co_filename)
        location = mapped.memo[offset] = _locate(code, offset, file, mapped.memo.get("module"))
    return location


def _locate(code: CodeType, offset: int, file: str, module: str | None) -> Location:
    line, last_line, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    line = line or code.co_firstlineno
    lines = source_lines(file)
    source = lines[line - 1].rstrip() if line <= len(lines) else None
    is_long = last_line is not None and line < last_line <= len(lines)
    if (
        is_long
        and code_map(code).symbol(offset)
        and (found := _operator_position(code, offset, lines))
    ):
        line, start, end = found
        last_line, source = line, lines[line - 1].rstrip()
    span = None
    if source and start is not None and end is not None:
        # Columns count UTF-8 bytes.
        encoded = source.encode(errors="replace")
        start, end = (len(encoded[:column].decode(errors="ignore")) for column in (start, end))
        span = start, end if last_line == line else len(source)
    return Location(file, line, code.co_name, module, source, span)


def _operator_position(
    code: CodeType, offset: int, lines: list[str]
) -> tuple[int, int, int] | None:
    """In an expression of several lines: from the operator to the end of its right operand."""
    parts = statements.operands(code, offset)
    positions = list(code.co_positions())
    (_, after_line, _, after), (_, right_line, _, right_end) = (
        positions[each.offset // 2] for each in (parts[0], parts[-1])
    )
    if len(parts) != 2 or after_line is None or after is None or right_line is None:
        return None
    for line in range(after_line, right_line + 1):
        text = lines[line - 1].encode(errors="replace").rstrip()
        rest = text[after if line == after_line else 0 :].lstrip(b" \t)\\")
        if rest and not rest.startswith(b"#"):
            return (
                line,
                len(text) - len(rest),
                right_end if right_end and line == right_line else len(text),
            )
    return None


def source_lines(file: str) -> list[str]:
    """They may or may not end in a newline."""
    # A notebook keeps its cells there. To have it read a file would call what the program may mock.
    cached = getattr(sys.modules.get("linecache"), "cache", {}).get(file, ())
    if file in typed or len(cached) > 2:
        return typed.get(file) or cached[2]
    return _read(file)


@functools.lru_cache(maxsize=256)
def _read(file: str) -> list[str]:
    preload("tokenize")
    with interrupts.suppress(OSError, ValueError, SyntaxError), open(file, "rb") as source:
        return decode_source(source.read()).split("\n")
    return []
