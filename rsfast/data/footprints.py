"""Where tiles lie, in a form that compares across coordinate systems and across 180 degrees."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rsfast.data.neighbours import corners_of, truly_placed
from rsfast.imagery.ground import GEOCENTRIC, Grid


def footprints_of(grids: Sequence[Grid | None]) -> np.ndarray:
    """A row for each tile: x, y and z of its centre, and the distance to its corners. NaN if it has no place.

    A tile whose grid has no place on the globe keeps its own coordinates.
    """
    footprints = np.full((len(grids), 4), np.nan)
    by_crs: dict[object, dict[int, Grid]] = defaultdict(dict)
    for index, grid in truly_placed(grids).items():
        by_crs[grid.crs][index] = grid
    for crs, own in by_crs.items():
        from rasterio._err import CPLE_BaseError
        from rasterio.warp import transform

        xs, ys = (each.ravel() for each in corners_of(list(own.values())))
        points = xs, ys, np.zeros(len(xs))
        if crs:
            with suppress(CPLE_BaseError):
                points = transform(crs, GEOCENTRIC, *points)
        corners = np.transpose(points).reshape(-1, 4, 3)
        centres = corners.mean(1)
        reach = np.linalg.norm(corners - centres[:, None], axis=2).max(1)
        footprints[list(own)] = np.column_stack([centres, reach])
    return footprints


def near_any(footprints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `footprints` may overlap or touch one of `others`."""
    from scipy.spatial import KDTree

    near, placed = np.zeros(len(footprints), bool), np.isfinite(footprints).all(1)
    others = others[np.isfinite(others).all(1)]
    sizes = np.log2(others[:, 3]).round()  # so that one large tile does not widen all the others
    for alike in (others[sizes == size] for size in np.unique(sizes)):
        distances, _ = KDTree(alike[:, :3]).query(footprints[placed, :3])
        near[placed] |= distances < footprints[placed, 3] + alike[:, 3].max()
    return near
