"""What a map adds up to."""

import math
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from rsfast.inference.mapping.labelling import Labelled


class Area(TypedDict):
    cells: int
    pixels: int  # of the scene, that have data
    km2: float | None  # of those pixels; None if the scene has no place on the Earth
    share: float  # of all that was mapped


class Summary(TypedDict):
    classes: list[str]  # band 1 holds positions in this list
    areas: dict[str, Area]
    shape: list[int]  # rows and columns of cells
    stride: list[int]  # a cell's height and width, in the scene's pixels
    scene_shape: list[int]
    warnings: list[str]


def add_up(blocks: Iterable[Labelled], classes: Sequence[str]) -> tuple[dict[str, Area], int]:
    """Each class's area, and the number of cells that were labelled though most of their pixels are empty."""
    totals, mostly_empty = np.zeros((3, len(classes))), 0
    for block in blocks:
        totals += [
            np.bincount(block.labels, each, len(classes))
            for each in (None, block.pixels, block.square_metres)
        ]
        mostly_empty += int(block.mostly_empty.sum())
    cells, pixels, square_metres = totals
    on_earth = 0 < square_metres.sum() < math.inf
    sizes = square_metres if on_earth else pixels
    areas = {
        name: Area(
            cells=round(cells[label]),
            pixels=round(pixels[label]),
            km2=float(square_metres[label] / 1e6) if on_earth else None,
            share=float(sizes[label] / (sizes.sum() or 1)),
        )
        for label, name in enumerate(classes)
    }
    return areas, mostly_empty
