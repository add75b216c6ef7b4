"""A bar chart of ratios, as SVG."""

import math
from html import escape

COLOURS = {"trap": "#1a7f37", "np.errstate": "#8c959f", "detect_anomaly": "#bf8700"}
COLOURS |= {"dispatch checker": "#cf222e"}
LEFT, WIDTH, BAR = 330, 380, 13


def svg(results):
    """`results` has each case with its figures by tool. Bars start at 1.0x, on a log scale."""
    rows = {
        case: {tool: float(figures[tool][:-1]) for tool in COLOURS if tool in figures}
        for case, figures in results
        if figures.get("trap", "").endswith("x")
    }
    longest = math.log(max(2, *(ratio for ratios in rows.values() for ratio in ratios.values())))
    parts, y = [], 14
    for case, ratios in rows.items():
        parts.append(f'<text x="{LEFT - 8}" y="{y + 10}" text-anchor="end">{escape(case)}</text>')
        for tool, ratio in ratios.items():
            width = max(1, WIDTH * math.log(max(ratio, 1)) / longest)
            label = f"{ratio:.2f}x {'fptrap' if tool == 'trap' else tool}"
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{BAR - 2}" '
                f'fill="{COLOURS[tool]}"/>'
                f'<text x="{LEFT + width + 6:.0f}" y="{y + 10}">{label}</text>'
            )
            y += BAR
        y += 9
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 170}" height="{y + 6}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])
