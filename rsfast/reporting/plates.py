"""The larger figures, which show classes and images: confusion matrix, t-SNE and galleries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from rsfast.reporting.drawing import BLUE, COLOURS, INK, MARKERS, ORANGE, RULE
from rsfast.reporting.naming import label
from rsfast.reporting.records import Embedding, Gallery

MOST_CLASSES = 60  # in a confusion matrix
MOST_WRITTEN_CELLS = 800
CHARACTER, LINE, TILE, GAP = 0.062, 0.125, 1.15, 0.06  # inches
TILES_IN_A_ROW = 8
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 0.47


def most_confused(confusion: np.ndarray) -> np.ndarray:
    """The classes that a matrix has room for, in their order: all, or those in the most mistakes."""
    mistakes = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    return np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES])


def confusion_matrix(confusion: np.ndarray, classes: Sequence[str]) -> Figure:
    shown = most_confused(confusion)
    shares = (confusion / confusion.sum(1, keepdims=True).clip(min=1))[np.ix_(shown, shown)]
    names = [label(classes[each]) for each in shown]
    cell = float(np.clip(3.8 / len(shown), 0.185, 0.6))
    side = cell * len(shown) + CHARACTER * max(map(len, names)) + 0.5
    figure = Figure((side, side))
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class", aspect="equal")

    rows, columns = shares.nonzero()
    values, right = shares[rows, columns], rows == columns
    # Mistakes have a scale of their own: on the diagonal's they would all be white.
    strength = 0.08 + 0.92 * np.where(right, values, values / values[~right].max(initial=0.1))
    hues = np.where(right[:, None], to_rgb(BLUE), to_rgb(ORANGE))
    corners = np.stack([columns, rows], axis=1)[:, None] + _SQUARE
    axes.add_collection(PolyCollection(list(corners), facecolors=1 - strength[:, None] * (1 - hues), lw=0))
    for each in np.argsort(-values, kind="stable")[:MOST_WRITTEN_CELLS]:
        axes.text(
            columns[each],
            rows[each],
            _whole_per_cent(values[each]),
            color="white" if strength[each] > 0.65 else INK,
            fontsize=min(8.5, 32 * cell),
            ha="center",
            va="center_baseline",
            in_layout=False,
        )

    places, edges = range(len(shown)), np.arange(len(shown) + 1) - 0.5
    axes.set_xticks(places, names, rotation=90, color=INK, fontsize=7.5)
    axes.set_yticks(places, names, color=INK, fontsize=7.5)
    for lines in axes.hlines, axes.vlines:
        lines(edges, edges[0], edges[-1], RULE, linewidth=0.4, clip_on=False)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(edges[-1], edges[0]), frame_on=False)
    axes.tick_params(length=0)
    return figure


def _whole_per_cent(share: float) -> str:
    """Rounding must not hide a mistake."""
    return "<1" if share <= 0.005 else "100" if share == 1 else str(min(99, round(100 * share)))


def tsne_plot(embedding: Embedding, classes: Sequence[str]) -> Figure:
    present = np.unique(embedding.labels)
    names = [f"{each + 1} {label(classes[each])}" for each in present]
    columns = math.ceil(len(names) / 24)
    side = 4.0 if columns == 1 else 5.6
    figure = Figure((side + columns * (CHARACTER * max(map(len, names)) + 0.45), side))
    axes = figure.add_subplot(xticks=[], yticks=[], frame_on=False)
    for place, (each, name) in enumerate(zip(present, names, strict=True)):
        points = embedding.points[embedding.labels == each]
        turn, colour = divmod(place, len(COLOURS))
        style: dict[str, Any] = {"color": COLOURS[colour], "marker": MARKERS[turn % len(MARKERS)]}
        axes.plot(*points.T, linestyle="", markersize=4, markeredgewidth=0, alpha=0.8, label=name, **style)
        # An image, not the mean: a class may lie in two clusters with another between them.
        x, y = points[np.linalg.norm(points[:, None] - points, axis=2).sum(1).argmin()]
        badge = {"boxstyle": "round,pad=0.18", "fc": "white", "ec": COLOURS[colour], "lw": 0.8, "alpha": 0.9}
        axes.text(x, y, str(each + 1), ha="center", va="center", fontsize=6.5, bbox=badge, in_layout=False)
    figure.legend(loc="outside right center", ncols=columns, markerscale=1.5, handlelength=1)
    return figure


def gallery_sheet(gallery: Gallery) -> Figure:
    """Placed by hand in inches: a layout engine takes seconds over this many pictures."""
    rows = len(gallery.headings) or math.ceil(len(gallery.tiles) / TILES_IN_A_ROW)
    columns = math.ceil(len(gallery.tiles) / rows)
    pitch = TILE + LINE * (max(len(tile.lines) for tile in gallery.tiles) + 0.7)
    left = TILE if gallery.headings else GAP
    width, height = left + columns * (TILE + GAP), GAP + rows * pitch
    figure = Figure((width, height), constrained_layout=False)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    for place, tile in enumerate(gallery.tiles):
        row, column = divmod(place, columns)
        x, y = left + column * (TILE + GAP), GAP + row * pitch
        axes.imshow(tile.picture, extent=(x, x + TILE, y + TILE, y), aspect="auto", interpolation="none")
        text = "\n".join(label(line, 22) for line in tile.lines)
        axes.text(x, y + TILE + 0.04, text, va="top", fontsize=6.5, color=ORANGE if tile.wrong else INK)
    for row, heading in enumerate(gallery.headings):
        text = "\n".join(label(line, 18) for line in heading.splitlines())
        axes.text(left - GAP, GAP + row * pitch + TILE / 2, text, ha="right", va="center", fontsize=7.5)
    return figure
