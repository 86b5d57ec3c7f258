"""The README's chart, as SVG."""

from html import escape
from typing import Any

PANELS = {
    "container, pooled print(1)": "One pooled run of print(1): median milliseconds, lower is better",
    "container, sustained": "Sustained, a fresh sandbox each: runs a second, higher is better",
    "container, eval of HumanEval": "Grading HumanEval: samples a second, higher is better",
}
WIDTH, LEFT, LONGEST, ROW = 640, 110, 460, 22


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(figures: list[dict[str, Any]]) -> str | None:
    """Nothing, unless every panel was measured."""
    by_name = {figure["name"]: figure for figure in figures}
    if not PANELS.keys() <= by_name.keys():
        return None
    shapes, y = [text(16, 28, "Flashpan's container tier", 'font-size="16" font-weight="bold"')], 34
    for name, title in PANELS.items():
        figure = by_name[name]
        bars = figure["amounts"] or {side: times["p50"] for side, times in figure["times"].items()}
        y += ROW
        shapes.append(text(16, y, title, 'font-weight="bold"'))
        for side, amount in bars.items():
            y += ROW
            length, colour = (
                LONGEST * amount / max(bars.values()),
                "#d9480f" if side == "Flashpan" else "#adb5bd",
            )
            shapes += [
                text(LEFT - 8, y, side, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.1f}" height="16" fill="{colour}"/>',
                text(LEFT + length + 6, y, f"{amount:.0f}" if amount >= 20 else f"{amount:.1f}"),
            ]
        y += 10
    size = f'width="{WIDTH}" height="{y + 8}"'
    font = 'font-family="sans-serif" font-size="13" fill="#212529"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
