"""This module draws the README's chart, as SVG."""

from html import escape
from typing import Any

# Each panel shows the figure of this name, under this title.
PANELS = {
    "container, short cases in Python": "Grading Python, short cases: cases a second, higher is better",
    "container, eval of HumanEval": "Grading HumanEval: samples a second, higher is better",
    "container, short cases in C++": "Grading compiled C++, short cases: cases a second, higher is better",
    "container, pooled print(1)": "One pooled run of print(1): median milliseconds, lower is better",
    "container, sustained": "Sustained, a fresh sandbox each: runs a second, higher is better",
}
WIDTH = 640
BAR_LEFT = 120
MAX_BAR_LENGTH = 400
ROW_HEIGHT = 22


def text(x: float, y: float, words: str, style: str = "") -> str:
    """Returns an SVG `<text>` element."""
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(figures: list[dict[str, Any]]) -> str | None:
    """Returns the chart, or None unless every panel was measured."""
    by_name = {figure["name"]: figure for figure in figures}
    if not PANELS.keys() <= by_name.keys():
        return None
    shapes = [text(16, 28, "Flashpan's container tier", 'font-size="16" font-weight="bold"')]
    y = 34
    for name, title in PANELS.items():
        figure = by_name[name]
        bars = figure["amounts"] or {side: times["p50"] for side, times in figure["times"].items()}
        y += ROW_HEIGHT
        shapes.append(text(16, y, title, 'font-weight="bold"'))
        for side, amount in bars.items():
            y += ROW_HEIGHT
            length = MAX_BAR_LENGTH * amount / max(bars.values())
            label = f"{amount:,.0f}" if amount >= 20 else f"{amount:.1f}"
            if side == "Flashpan":
                label += f" ({figure['value']:.{1 if figure['value'] >= 1 else 2}f} times)"
            colour = "#d9480f" if side == "Flashpan" else "#adb5bd"
            shapes += [
                text(BAR_LEFT - 8, y, side, 'text-anchor="end"'),
                f'<rect x="{BAR_LEFT}" y="{y - 13}" width="{length:.1f}" height="16" fill="{colour}"/>',
                text(BAR_LEFT + length + 6, y, label),
            ]
        y += 10
    size = f'width="{WIDTH}" height="{y + 8}"'
    font = 'font-family="sans-serif" font-size="13" fill="#212529"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
