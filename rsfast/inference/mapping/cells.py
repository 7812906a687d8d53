"""How a scene is cut up.

A cell is one pixel of the map, `stride` scene pixels wide. The model labels it from a window of its own
input size, centred on the cell and moved inwards where it would leave the scene. A block is the cells that
are read, labelled and saved together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window


class Spans(NamedTuple):
    """Runs of scene pixels along one axis, one for each cell."""

    starts: np.ndarray
    stops: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def middles(self) -> np.ndarray:
        return (self.starts + self.stops) / 2


@dataclass(frozen=True)
class Axis:
    """Some cells along the scene's height or width."""

    length: int  # of the scene
    window: int
    stride: int
    indices: range

    @classmethod
    def whole(cls, length: int, window: int, stride: int) -> "Axis":
        return cls(length, window, stride, range(math.ceil(length / stride)))

    def __len__(self) -> int:
        return len(self.indices)

    def split(self, most: int) -> list["Axis"]:
        size = math.ceil(len(self) / math.ceil(len(self) / most))  # even parts, so that none is a sliver
        starts = range(0, len(self), size)
        return [Axis(self.length, self.window, self.stride, self.indices[at : at + size]) for at in starts]

    def cells_within(self, pixels: int) -> int:
        """How many cells have their windows in a run of that many pixels; at least one."""
        return max(1, (pixels - self.window) // self.stride + 1)

    @property
    def cells(self) -> Spans:
        starts = np.array(self.indices) * self.stride
        return Spans(starts, np.minimum(starts + self.stride, self.length))

    @property
    def windows(self) -> Spans:
        side = min(self.window, self.length)
        starts = (self.cells.starts + (self.cells.lengths - side) // 2).clip(0, self.length - side)
        return Spans(starts, starts + side)

    @property
    def cores(self) -> Spans:
        """What each window holds of its own cell: all of it, unless the stride is longer than the window."""
        cells, windows = self.cells, self.windows
        return Spans(np.maximum(cells.starts, windows.starts), np.minimum(cells.stops, windows.stops))

    @property
    def reach(self) -> tuple[int, int]:
        """From the first window's start to the last one's end."""
        return int(self.windows.starts[0]), int(self.windows.stops[-1])

    def slices(self, spans: Spans) -> list[slice]:
        """`spans` as indices into the pixels of `reach`."""
        return [slice(start, stop) for start, stop in (np.transpose(spans) - self.reach[0]).tolist()]


class Block(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_scene(self) -> Window:
        return Window.from_slices(self.rows.reach, self.columns.reach)

    @property
    def in_map(self) -> Window:
        return Window(self.columns.indices.start, self.rows.indices.start, len(self.columns), len(self.rows))

    def windows(self) -> Iterator[tuple[slice, slice]]:
        """Row by row, as indices into the pixels of `in_scene`."""
        return product(self.rows.slices(self.rows.windows), self.columns.slices(self.columns.windows))

    def cores(self) -> Iterator[tuple[slice, slice]]:
        return product(self.rows.slices(self.rows.cores), self.columns.slices(self.columns.cores))

    def split(self, most_cells: int, most_pixels: int, tile_height: int) -> list["Block"]:
        """Wide blocks about as high as the file's tiles or strips, so that few of those are decoded twice."""
        rows, columns = self
        least_rows = min(math.ceil(tile_height / rows.stride), math.isqrt(most_cells), len(rows))
        least_height = (least_rows - 1) * rows.stride + rows.window
        widths = columns.split(
            min(most_cells // least_rows, columns.cells_within(most_pixels // least_height))
        )
        width = (len(widths[0]) - 1) * columns.stride + columns.window
        heights = rows.split(min(most_cells // len(widths[0]), rows.cells_within(most_pixels // width)))
        return [Block(*axes) for axes in product(heights, widths)]
