"""Colour and word wrap by rich."""

from __future__ import annotations

import io
import random
from collections.abc import Iterable

from fptrap.report.layout import Line, Role

# Importing rich draws from the global generator, which the program may have seeded.
_random_state = random.getstate()
try:
    # This alone, so that other threads have little time to draw what is then drawn again.
    import rich.style
finally:
    random.setstate(_random_state)

import rich.console  # noqa: E402
import rich.text  # noqa: E402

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
    output = io.StringIO()
    console = rich.console.Console(
        file=output, width=width, color_system="standard", force_terminal=True, force_jupyter=False
    )
    for margin, line in lines:
        text = rich.text.Text.assemble(*((span.text, _STYLES.get(span.role, "")) for span in line))
        # Code is already cut to fit, and must stay above its carets.
        is_code = any(span.role in ("code", "mark") for span in line)
        for part in [text] if is_code else text.wrap(console, max(width - len(margin), 20)):
            part.rstrip()
            console.print(rich.text.Text.assemble((margin, "dim"), part), soft_wrap=True)
            margin = " " * len(margin)
    return output.getvalue().removesuffix("\n")
