"""Areas on the ground, whatever the projection does to them."""

import numpy as np
from rasterio._err import CPLE_BaseError  # what PROJ's refusals arrive as
from rasterio.warp import transform

from rsfast.data.ground import GEOCENTRIC, Grid, pixel_metres

# From a pixel's middle to those of its left, right, upper and lower sides.
TO_SIDES = np.array([[-0.5, 0.5, 0, 0], [0, 0, -0.5, 0.5]])[..., None]


def pixel_areas(grid: Grid, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Square metres of the WGS 84 ellipsoid under a pixel at each position; NaN where that is unknown."""
    unknown = np.full(len(rows), np.nan)
    if not len(rows) or pixel_metres(grid) is None:
        return unknown
    xs, ys = grid.transform @ ((columns + TO_SIDES[0]).ravel(), (rows + TO_SIDES[1]).ravel())
    try:
        points = transform(grid.crs, GEOCENTRIC, xs, ys, np.zeros(len(xs)))
    except CPLE_BaseError:  # another planet, or a place off the globe
        return unknown
    left, right, upper, lower = np.transpose(points).reshape(4, -1, 3)
    return np.linalg.norm(np.cross(right - left, lower - upper), axis=1)
