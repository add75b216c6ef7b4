"""Colour and word wrap by rich, imported so that the watched program cannot tell."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from fptrap.report.layout import Line, Role

_STYLES: dict[Role, str] = {
    "bad": "bold red",
    "good": "green",
    "place": "cyan",
    "value": "bold",
    "faint": "dim",
    "hint": "yellow",
    "mark": "bold",
}


def coloured(lines: Iterable[tuple[str, Line]], width: int) -> str:
    """The lines with escape codes, each wrapped beside its margin."""
    if "rich.console" not in sys.modules:
        _import_rich()
    from rich.console import Console
    from rich.text import Text

    output = io.StringIO()
    console = Console(
        file=output, width=width, color_system="standard", force_terminal=True, force_jupyter=False
    )
    for margin, line in lines:
        text = Text.assemble(*((span.text, _STYLES.get(span.role, "")) for span in line))
        # Code is already cut to fit, and must stay above its carets.
        is_code = any(span.role in ("code", "mark") for span in line)
        for part in [text] if is_code else text.wrap(console, max(width - len(margin), 20)):
            part.rstrip()
            console.print(Text.assemble((margin, "dim"), part), soft_wrap=True)
            margin = " " * len(margin)
    return output.getvalue().removesuffix("\n")


def _import_rich() -> None:
    if shadowed := _shadowed_modules():
        # Importing rich would run the user's random.py or html.py in place of Python's.
        raise ImportError(f"shadowed: {', '.join(shadowed)}")
    import random

    state = random.getstate()
    try:
        import rich.style  # noqa: F401  (draws from the global generator)
    finally:
        random.setstate(state)


def _shadowed_modules() -> set[str]:
    names: set[str] = set()
    for folder in sys.path:
        if folder == os.path.dirname(os.__file__):
            break
        with suppress(OSError):
            names.update(name.removesuffix(".py") for name in os.listdir(folder or "."))
    return names & {"rich", *sys.stdlib_module_names}
