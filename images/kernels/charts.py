"""This module reads the data back out of a drawn matplotlib figure, in the form of E2B's `chart`."""

# `zip` takes no `strict` in Python 3.8.
# ruff: noqa: B905
from __future__ import annotations

import re
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.category import UnitData
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Rectangle, Shadow, Wedge

# More points would take longer to convert than to draw, and would not fit in a result.
MAX_POINTS = 500_000
# This finds the unit in a label such as "Time (s)" or "Time [s]".
UNIT = re.compile(r"(?<=\s\()[^)]*(?=\))|(?<=\[)[^\]]*(?=\])")


def describe(figure: Any) -> dict[str, Any] | None:
    """Returns the chart of a figure, or None if the figure has no data."""
    if not any(axes.has_data() for axes in figure.axes):
        return None
    if len(figure.axes) == 1:
        return read_chart(figure.axes[0])
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart", "title": title, "elements": [read_chart(axes) for axes in figure.axes]}


def read_chart(axes: Any) -> dict[str, Any]:
    """Returns the chart of one pair of axes, from the first reader that recognises it."""
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    if not axes.images:
        for reader in (read_pie, read_bars, read_boxes, read_scatter, read_lines):
            if found := reader(axes):
                return {"title": title, **found}
    return {"type": "unknown", "title": title, "elements": []}


def all_are(artists: Any, kind: Any) -> bool:
    """Returns whether there are artists, and all of them are of this kind."""
    return len(artists) > 0 and all(isinstance(artist, kind) for artist in artists)


def data_lines(axes: Any) -> list[Any]:
    """Returns the plotted lines, without rules such as `axhline`, which are not in data coordinates."""
    return [line for line in axes.lines if line.get_transform() == axes.transData]


def label_of(artist: Any, default: str) -> str:
    """Returns the label that the user gave to an artist, or else `default`."""
    label = artist.get_label()
    return default if not label or label.startswith("_") else str(label)


def round_off(number: float) -> float:
    """Rounds away the noise that arithmetic on coordinates leaves."""
    return float(f"{number:.12g}")


def axis_labels(x: Any, y: Any) -> dict[str, Any]:
    """Returns the label and the unit of each axis."""
    found = {}
    for name, axis in (("x", x), ("y", y)):
        label = axis.get_label_text()
        unit = UNIT.search(label)
        found[f"{name}_label"] = label or None
        found[f"{name}_unit"] = unit[0] if unit else None
    return found


def scale_of(axis: Any) -> str:
    """Returns `datetime`, `categorical`, or matplotlib's name for the axis's scale."""
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    if re.search("Date|Period", type(converter).__name__):
        return "datetime"
    return "categorical" if isinstance(axis.units, UnitData) else str(axis.get_scale())


def values_on(axis: Any, positions: Any) -> list[Any]:
    """Turns coordinates back into the dates, names or numbers that were plotted."""
    numbers: list[float] = numpy.ma.filled(numpy.ma.asarray(positions, dtype=float), numpy.nan).tolist()
    scale = scale_of(axis)
    if scale == "categorical":
        names = {place: name for name, place in axis.units._mapping.items()}
        return [names.get(number, number) for number in numbers]
    if scale != "datetime":
        return numbers

    def iso_time(number: float) -> Any:
        # On a regular time series pandas counts periods, not days.
        if frequency := getattr(axis, "freq", None) or getattr(axis.axes, "freq", None):
            import pandas

            return pandas.Period(ordinal=int(number), freq=frequency).to_timestamp()
        return dates.num2date(number).replace(tzinfo=None)

    return [iso_time(number).isoformat() if numpy.isfinite(number) else None for number in numbers]


def name_at(axis: Any, position: float) -> str:
    """Returns the label of the tick that a bar or a box stands at, or else its place on the axis."""
    ticks = axis.get_majorticklocs()
    labels = axis.get_majorticklabels()
    named = scale_of(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    if named and len(ticks):
        return str(labels[numpy.abs(ticks - position).argmin()].get_text())
    value = values_on(axis, [position])[0]
    return value if isinstance(value, str) else f"{value:.12g}"


def point_chart(kind: str, axes: Any, series: list[tuple[str, Any]]) -> dict[str, Any] | None:
    """Returns a line or scatter chart of labelled series, unless it has no points or too many."""
    if not 0 < sum(len(points) for _, points in series) <= MAX_POINTS:
        return None
    found = {"type": kind, **axis_labels(axes.xaxis, axes.yaxis)}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale = scale_of(axis)
        ticks = axis.get_majorticklocs()
        found[f"{name}_scale"] = scale
        found[f"{name}_ticks"] = values_on(axis, ticks) if scale == "datetime" else list(map(float, ticks))
        found[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_majorticklabels()]
    found["elements"] = [
        {
            "label": label,
            "points": list(zip(values_on(axes.xaxis, xy[:, 0]), values_on(axes.yaxis, xy[:, 1]))),
        }
        for label, xy in series
    ]
    return found


def read_lines(axes: Any) -> dict[str, Any] | None:
    """Reads a line chart, or returns None if the axes hold something else."""
    if axes.patches or axes.collections:
        return None
    series = [(label_of(line, f"Line {n}"), line.get_xydata()) for n, line in enumerate(data_lines(axes))]
    return point_chart("line", axes, series)


def read_scatter(axes: Any) -> dict[str, Any] | None:
    """Reads a scatter chart, or returns None if the axes hold something else."""
    drawn = any(len(line.get_xydata()) for line in data_lines(axes))
    if drawn or axes.patches or not all_are(axes.collections, PathCollection):
        return None
    series = [(label_of(dots, f"Group {n}"), dots.get_offsets()) for n, dots in enumerate(axes.collections)]
    return point_chart("scatter", axes, series)


def read_pie(axes: Any) -> dict[str, Any] | None:
    """Reads a pie chart, or returns None if the axes hold something else."""
    wedges = [patch for patch in axes.patches if not isinstance(patch, Shadow)]
    if not all_are(wedges, Wedge):
        return None
    elements = [
        # The angles were worked out in single precision.
        {"label": w.get_label(), "angle": round(abs(float(w.theta2 - w.theta1)), 4), "radius": float(w.r)}
        for w in wedges
    ]
    return {"type": "pie", "elements": elements}


def read_bars(axes: Any) -> dict[str, Any] | None:
    """Reads a bar chart, or returns None if the axes hold something else."""
    groups = [group for group in axes.containers if isinstance(group, BarContainer)]
    if not groups or not all_are(axes.patches, Rectangle):
        return None
    upright = getattr(groups[0], "orientation", None) != "horizontal"
    base_axis, value_axis = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    elements = [
        {
            "label": name_at(base_axis, bar.get_bbox().get_points()[:, 0 if upright else 1].mean()),
            "group": label_of(group, f"Group {number}"),
            "value": float(bar.get_height() if upright else bar.get_width()),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", **axis_labels(base_axis, value_axis), "elements": elements}


def read_boxes(axes: Any) -> dict[str, Any] | None:
    """Reads a box plot, or returns None if the axes hold something else.

    Nothing marks a box plot, so it is known by its shapes: closed outlines with two whiskers each.
    """
    if axes.collections or not all(isinstance(patch, PathPatch) for patch in axes.patches):
        return None
    drawn = [(line.get_xydata(), line.get_linestyle() != "None") for line in data_lines(axes)]
    outlines = [patch.get_path().vertices[:-1] for patch in axes.patches] or [
        xy for xy, joined in drawn if joined and len(xy) in (5, 11) and (xy[0] == xy[-1]).all()
    ]
    for order, base_axis, value_axis in (([0, 1], axes.xaxis, axes.yaxis), ([1, 0], axes.yaxis, axes.xaxis)):
        strokes = [xy[:, order] for xy, joined in drawn if joined and len(xy) == 2]
        dots = [xy[:, order] for xy, joined in drawn if not joined]
        elements = [read_box(base_axis, outline[:, order], strokes, dots) for outline in outlines]
        if elements and all(elements):
            return {"type": "box_and_whisker", **axis_labels(base_axis, value_axis), "elements": elements}
    return None


def read_box(base_axis: Any, outline: Any, strokes: list[Any], dots: list[Any]) -> dict[str, Any] | None:
    """Reads one box, or returns None without its whiskers. Every point is (place along the base, value)."""
    left, low = outline.min(axis=0)
    right, high = outline.max(axis=0)
    middle = (left + right) / 2
    centred = [stroke for stroke in strokes if numpy.isclose(stroke[:, 0].mean(), middle)]
    whiskers = [stroke[1, 1] for stroke in centred if stroke[0, 0] == stroke[1, 0]]
    # The caps are drawn before the median, and the mean after it.
    across = [stroke[0, 1] for stroke in centred if stroke[0, 0] != stroke[1, 0]]
    if len(whiskers) != 2 or not across:
        return None
    minimum = min(whiskers)
    maximum = max(whiskers)
    marks = [value for xy in dots for place, value in xy if numpy.isclose(place, middle)]
    return {
        "label": name_at(base_axis, middle),
        "min": round_off(minimum),
        "first_quartile": round_off(low),
        "median": round_off(across[2 if len(across) > 2 else 0]),
        "third_quartile": round_off(high),
        "max": round_off(maximum),
        "outliers": [round_off(value) for value in marks if not minimum <= value <= maximum],
    }
