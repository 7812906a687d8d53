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
SAME_PIXEL_SIZE = 0.02  # closer than this, resampling would blur more than it corrects
# From a pixel's middle to those of its left, right, upper and lower sides.
TO_SIDES = np.array([[-0.5, 0.5, 0, 0], [0, 0, -0.5, 0.5]])[..., None]


class Grid(NamedTuple):
    """Where a raster's pixels lie. Unlike the open file, it can be kept and shared among threads."""

    crs: "CRS | None"
    transform: "Affine"
    width: int
    height: int

    @classmethod
    def of(cls, raster: "DatasetReader") -> "Grid":
        return cls(raster.crs, raster.transform, raster.width, raster.height)


def is_georeferenced(scene: "DatasetReader | Grid") -> bool:
    return bool(scene.crs) and not scene.transform.is_identity and not scene.transform.is_degenerate


def pixel_metres(scene: "DatasetReader | Grid") -> float | None:
    """The side of a square as large as the middle pixel, or None if the scene is not georeferenced."""
    if not scene.crs or not is_georeferenced(scene):
        return None
    (area,) = pixel_areas(scene, np.array([scene.width / 2]), np.array([scene.height / 2]))
    measured = math.sqrt(area) if 0 < area < math.inf else None
    if not scene.crs.is_projected:
        return measured
    # Sentinel-2's pixels stay at 10 m, not 10.004; Web Mercator's shrink with latitude.
    nominal = math.sqrt(abs(scene.transform.determinant)) * scene.crs.linear_units_factor[1]
    return measured if measured and abs(measured / nominal - 1) > NEGLIGIBLE_DISTORTION else nominal


def side_on_the_same_ground(side: int, metres: float | None, other_metres: float | None) -> int:
    """How many pixels of `other_metres` span what `side` pixels of `metres` do."""
    if metres is None or other_metres is None or abs(metres / other_metres - 1) < SAME_PIXEL_SIZE:
        return side
    return max(1, round(side * metres / other_metres))


def typical_metres(sizes: Sequence[float | None]) -> float | None:
    """The middle one of several images' pixel sizes, or None if most are unknown."""
    known = [size for size in sizes if size is not None]
    return statistics.median_low(known) if 2 * len(known) >= len(sizes) > 0 else None


def pixel_areas(scene: "DatasetReader | Grid", columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Square metres of the WGS 84 ellipsoid under a pixel at each position; NaN where that is unknown."""
    from rasterio._err import CPLE_BaseError  # what PROJ's refusals arrive as
    from rasterio.warp import transform

    unknown = np.full(len(rows), np.nan)
    if not len(rows) or not is_georeferenced(scene):
        return unknown
    xs, ys = scene.transform @ ((columns + TO_SIDES[0]).ravel(), (rows + TO_SIDES[1]).ravel())
    try:
        points = transform(scene.crs, GEOCENTRIC, xs, ys, np.zeros(len(xs)))
    except CPLE_BaseError:  # a building site's own grid, another planet, or a place off the globe
        return unknown
    left, right, upper, lower = np.transpose(points).reshape(4, -1, 3)
    with np.errstate(invalid="ignore"):  # PROJ may give infinities in place of a refusal
        return np.linalg.norm(np.cross(right - left, lower - upper), axis=1)
