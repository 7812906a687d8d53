"""A picture of a map, with a legend."""

import math
import warnings
from pathlib import Path

import numpy as np
import rasterio
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rsfast.inference.mapping.legend import WHITE, class_colours, printable
from rsfast.inference.mapping.outputs import SIGNATURE
from rsfast.inference.mapping.summary import Area, Summary

SIDE_PIXELS, DPI = 900, 100
LEGEND_ROWS, MOST_IN_LEGEND, LONGEST_NAME = 30, 60, 40


def write_preview(path: Path, map_path: Path, summary: Summary) -> None:
    """In the scene's own rows and columns, with nodata white."""
    with rasterio.open(map_path) as map_:
        labels = map_.read(1, out_shape=tuple(min(side, SIDE_PIXELS) for side in map_.shape))
    colours = np.array([*class_colours(len(summary["classes"])), WHITE], np.uint8)
    height, width = summary["scene_shape"]
    bottom, right = np.multiply(summary["shape"], summary["stride"]).tolist()

    figure = Figure(figsize=(SIDE_PIXELS / DPI, SIDE_PIXELS / DPI), dpi=DPI, facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[])
    axes.imshow(
        colours.take(labels, axis=0, mode="clip"), interpolation="nearest", extent=(0, right, bottom, 0)
    )
    axes.set(xlim=(0, width), ylim=(height, 0))  # the last cells may reach past the scene

    found = [(value, *item) for value, item in enumerate(summary["areas"].items()) if item[1]["cells"]]
    listed = sorted(found, key=lambda each: -each[2]["share"])[:MOST_IN_LEGEND]
    entries = [
        Patch(color=colours[value] / 255, label=_entry(value, name, area)) for value, name, area in listed
    ]
    if left_out := len(found) - len(listed):
        entries[-1] = Patch(color="white", label=f"and {left_out + 1} smaller classes")
    legend = axes.legend(
        handles=entries or [Patch(color="white", label="no data")],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=max(1, math.ceil(len(entries) / LEGEND_ROWS)),
        frameon=False,
        fontsize=11,
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the entry's number still identifies the class
        figure.savefig(
            path,
            dpi=DPI,
            bbox_inches="tight",
            metadata={"Software": SIGNATURE},
            pil_kwargs={"compress_level": 3},
        )


def _entry(value: int, name: str, area: Area) -> str:
    name = printable(name)
    name = name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"
    return f"{value}  {name}  ({area['share']:.1%})"
