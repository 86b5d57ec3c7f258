"""Shows the figures that arrive on standard input, a line of JSON for each."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from . import chart


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe(figure: dict[str, Any]) -> str:
    head = f"{figure['name']}{' (emulated)' * figure['emulated']}: {number(figure['value'])} {figure['unit']}"
    for bound in "most", "least":
        if (target := figure[f"at_{bound}"]) is not None:
            head += f" (target at {bound} {target:g}: {'met' if figure['met'] else 'MISSED'})"
    lines = [head]
    if amounts := [f"{side} {number(amount)}" for side, amount in figure["amounts"].items()]:
        lines.append(f"{figure['amount_unit']}: {'; '.join(amounts)}")
    for side, times in figure["times"].items():
        p50, p99 = number(times["p50"]), number(times["p99"])
        lines.append(f"{side}: p50 {p50}, p99 {p99} {figure['time_unit']}, n={times['n']}")
    return "\n    ".join(filter(None, [*lines, figure["note"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--chart", type=Path)
    options, figures = parser.parse_args(), []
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
