"""How large a pixel is on the ground."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from rasterio import CRS, Affine, DatasetReader

GEOCENTRIC = "EPSG:4978"  # metres from the Earth's centre, so free of any projection's distortion
NEGLIGIBLE_DISTORTION = 0.01


class Grid(NamedTuple):
    """Where a raster's pixels lie. Unlike the open file, it can be kept and shared among threads."""

    crs: "CRS | None"
    transform: "Affine"
    width: int
    height: int

    @classmethod
    def of(cls, raster: "DatasetReader") -> "Grid":
        return cls(raster.crs, raster.transform, raster.width, raster.height)


def pixel_metres(scene: "DatasetReader | Grid") -> float | None:
    """The side of a square as large as the middle pixel, or None if the scene is not georeferenced."""
    if not scene.crs or scene.transform.is_identity or scene.transform.is_degenerate:
        return None
    measured = _measured_metres(scene)
    if not scene.crs.is_projected:
        return measured
    # Sentinel-2's pixels stay at 10 m, not 10.004; Web Mercator's shrink with latitude.
    nominal = math.sqrt(abs(scene.transform.determinant)) * scene.crs.linear_units_factor[1]
    return measured if measured and abs(measured / nominal - 1) > NEGLIGIBLE_DISTORTION else nominal


def typical_metres(sizes: Sequence[float | None]) -> float | None:
    """The middle one of several images' pixel sizes, or None if most are unknown."""
    known = [size for size in sizes if size is not None]
    return statistics.median_low(known) if 2 * len(known) >= len(sizes) > 0 else None


def _measured_metres(scene: "DatasetReader | Grid") -> float | None:
    from rasterio._err import CPLE_BaseError  # what PROJ's refusals arrive as
    from rasterio.warp import transform

    column, row = scene.width / 2 - 0.5, scene.height / 2 - 0.5
    xs, ys = scene.transform @ (column + np.array([0, 1, 0]), row + np.array([0, 0, 1]))
    try:
        corner, right, below = np.transpose(transform(scene.crs, GEOCENTRIC, xs, ys, np.zeros(3)))
    except CPLE_BaseError:  # a building site's own grid, another planet, or a place off the globe
        return None
    area = float(np.linalg.norm(np.cross(right - corner, below - corner)))
    return math.sqrt(area) if 0 < area < math.inf else None
