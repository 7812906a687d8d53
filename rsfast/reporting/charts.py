"""Charts of one journal column's width: models against each other, training curves and the sweep."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from rsfast.reporting.drawing import BLUE, COLOURS, MARKERS, MUTED, ORANGE
from rsfast.reporting.intervals import wilson
from rsfast.reporting.naming import label
from rsfast.reporting.records import Curve, Result, Sweep

WIDTH, HEIGHT, LEGEND_ROW = 3.4, 2.5, 0.16  # inches
LEGEND_CHARACTERS = 54  # in a row
OA_AXIS = "overall accuracy, %"
LOGARITHMIC_SPAN = 8  # values that differ by a larger factor get a logarithmic axis
MOST_MARKED_EPOCHS = 30


@dataclass(frozen=True)
class Point:
    result: Result
    test_set: str = ""  # its letter, where the report has several
    tag: str = ""  # written beside it


class Styles:
    """A model has one colour in all charts. Markers tell test sets apart, or else the models."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._names = list(dict.fromkeys(point.result.name for point in points))
        self._test_sets = list(dict.fromkeys(point.test_set for point in points))

    def colour(self, name: str) -> str:
        return COLOURS[self._names.index(name) % len(COLOURS)]

    def marker(self, name: str, test_set: str) -> str:
        place = self._test_sets.index(test_set) if test_set else self._names.index(name)
        return MARKERS[place % len(MARKERS)]


def accuracy_against(
    values: Mapping[int, float],
    axis: str,
    points: Sequence[Point],
    styles: Styles,
    linear: bool = False,
    joined: bool = False,
) -> Figure:
    """`values` has the x of those `points` that have one, by their place. `joined` links a run's stages."""
    figure, axes = _chart(axis, OA_AXIS)
    series: dict[tuple[str, str], list[tuple[float, Point]]] = {}
    for place, x in sorted(values.items()):
        series.setdefault((points[place].result.name, points[place].test_set), []).append((x, points[place]))
    for rank, ((name, test_set), members) in enumerate(series.items()):
        colour, xs = styles.colour(name), np.array([x for x, _ in members])
        tests = [point.result.test for _, point in members]
        oa = 100 * np.array([test["oa"] for test in tests])
        lows, highs = 100 * np.array([wilson(test["oa"], test["samples"]) for test in tests]).T
        axes.vlines(xs, lows, highs, colour, linewidth=1, alpha=0.45)
        legend = label(name) + (f", set {test_set}" if test_set else "")
        marks: dict[str, Any] = {"color": colour, "markersize": 6.5, "mec": "white", "mew": 0.6}
        # The runs' own models come first, and stay on top.
        axes.plot(xs, oa, styles.marker(name, test_set), label=legend, zorder=3 - rank / len(series), **marks)
        if joined and len(set(xs)) == len(xs):
            axes.plot(np.sort(xs), oa[np.argsort(xs)], color=colour, linewidth=1, zorder=1)
        for (x, point), y in zip(members, oa, strict=True):
            axes.annotate(point.tag, (x, y), (4, 4), textcoords="offset points", color=colour, fontsize=6.5)
    if not linear and max(values.values()) > LOGARITHMIC_SPAN * min(values.values()) > 0:
        _make_logarithmic(axes, max(values.values()) / min(values.values()))
    axes.margins(0.1)
    return _with_legend(figure, axes)


def with_diagonal(figure: Figure) -> Figure:
    axes = figure.axes[0]
    low = min(axes.get_xlim()[0], axes.get_ylim()[0])
    high = max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot([low, high], [low, high], "--", color=MUTED, linewidth=0.7, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high))
    return figure


def training_chart(
    curves: Mapping[str, Curve], columns: Mapping[str, str], axis: str, styles: Styles
) -> Figure:
    """`columns` gives each column's name in the legend. The first is drawn solid, and the others dashed."""
    figure, axes = _chart("epoch", axis)
    for name, curve in curves.items():
        for (column, meaning), line in zip(columns.items(), cycle(("-", "--")), strict=False):
            scale = 100 if column.endswith("oa") else 1
            known = {epoch: scale * row[column] for epoch, row in enumerate(curve, 1) if column in row}
            if known:
                axes.plot(
                    list(known),
                    list(known.values()),
                    linestyle=line,
                    marker="o" if len(known) <= MOST_MARKED_EPOCHS else "",
                    markersize=2.5,
                    color=styles.colour(name),
                    label=meaning if len(curves) == 1 else label(name) * (line == "-"),
                )
        for epoch in np.flatnonzero(np.diff([row["step"] for row in curve])):
            axes.axvline(epoch + 1.5, color=MUTED, linewidth=0.7, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _with_legend(figure, axes)


def sweep_chart(sweep: Sweep, column: str, axis: str) -> Figure:
    figure, axes = _chart(sweep.weight_name, axis)
    scale = 100 if column == "oa" else 1
    weights, values = ([row[key] for row in sweep.rows] for key in ("alpha", column))
    axes.plot(weights, scale * np.array(values), "o-", color=BLUE, label=f"{sweep.part} images")
    axes.axvline(sweep.chosen, color=ORANGE, linewidth=1, linestyle="--", label=f"chosen: {sweep.chosen:g}")
    axes.set_xlim(-0.02, 1.02)
    return _with_legend(figure, axes)


def _chart(x_axis: str, y_axis: str) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, HEIGHT))
    axes = figure.add_subplot(xlabel=x_axis, ylabel=y_axis)
    axes.grid()
    axes.tick_params(which="both", length=0)
    axes.locator_params(nbins=6)
    return figure, axes


def _make_logarithmic(axes: Axes, span: float) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 50 else (1,)))
    axes.xaxis.set_major_formatter("{x:,g}")  # the usual formatter writes mathtext, which is off
    axes.xaxis.set_minor_formatter(NullFormatter())


def _with_legend(figure: Figure, axes: Axes) -> Figure:
    names = axes.get_legend_handles_labels()[1]
    rows = math.ceil(len(names) / max(1, LEGEND_CHARACTERS // (max(map(len, names)) + 6)))
    figure.set_figheight(HEIGHT + LEGEND_ROW * rows)
    figure.legend(loc="outside lower center", ncols=math.ceil(len(names) / rows))
    return figure
