"""`# fptrap: ignore` and `# fptrap: ignore[kind, ...]`, which cover a whole statement."""

from __future__ import annotations

import contextlib

from fptrap.model import kinds
from fptrap.model.fault import Location
from fptrap.sensors.stacks import source_lines

_Ignored = dict[int, set[str]]
_by_file: dict[str, tuple[list[str], _Ignored]] = {}


def ignored_kinds(location: Location) -> set[str]:
    """The words in the comments on a location's statement; all kinds for a bare comment."""
    lines = source_lines(location.file)
    known = _by_file.get(location.file)
    if known is None or known[0] is not lines:
        known = _by_file[location.file] = lines, _parse(lines)
    return known[1].get(location.line, set())


def _parse(lines: list[str]) -> _Ignored:
    ignored: _Ignored = {}
    if not any("fptrap" in line for line in lines):
        return ignored
    import re
    import tokenize

    comment = re.compile(r"#\s*fptrap\s*:\s*ignore\b\s*(?:\[([^\]]*))?", re.IGNORECASE)
    layout = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
    words: set[str] = set()
    start = None
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens((f"{each.rstrip()}\n" for each in lines).__next__):
            if token.type == tokenize.COMMENT:
                if start and (found := comment.search(token.string)):
                    words.update(re.findall(r"\w+", (found[1] or "").lower()) or kinds.ALL)
            elif token.type == tokenize.NEWLINE:
                if start and words:
                    ignored |= dict.fromkeys(range(start, token.start[0] + 1), words)
                words, start = set(), None
            elif token.type not in layout:
                start = start or token.start[0]
    return ignored
