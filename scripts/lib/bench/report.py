"""This program shows the figures that arrive on standard input, a line of JSON for each."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from . import chart


def format_number(value: float) -> str:
    """Formats a number with at least three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe(figure: dict[str, Any]) -> str:
    """Returns a figure as lines of text."""
    emulated = " (emulated)" if figure["emulated"] else ""
    head = f"{figure['name']}{emulated}: {format_number(figure['value'])} {figure['unit']}"
    for bound in "most", "least":
        if (target := figure[f"at_{bound}"]) is not None:
            head += f" (target at {bound} {target:g}: {'met' if figure['met'] else 'MISSED'})"
    lines = [head]
    if amounts := [f"{side} {format_number(amount)}" for side, amount in figure["amounts"].items()]:
        lines.append(f"{figure['amount_unit']}: {'; '.join(amounts)}")
    for side, times in figure["times"].items():
        p50, p99 = format_number(times["p50"]), format_number(times["p99"])
        lines.append(f"{side}: p50 {p50}, p99 {p99} {figure['time_unit']}, n={times['n']}")
    return "\n    ".join(filter(None, [*lines, figure["note"]]))


def main() -> None:
    """Prints the figures as text or as JSON, and draws the chart if asked to."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    figures = []
    for line in sys.stdin:
        figures.append(json.loads(line))
        if not options.json:
            print(describe(figures[-1]), flush=True)
    if options.json:
        print(json.dumps(figures, indent=1))
    if options.chart and (picture := chart.draw(figures)):
        options.chart.write_text(picture)
        print(f"bench: the chart is in {options.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
