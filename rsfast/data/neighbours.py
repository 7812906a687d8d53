"""Georeferenced tiles that lie close together, and so must not be on both sides of a split."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rsfast.imagery.ground import Grid

GAP = 0.49  # of a tile's side: any nearer, and two tiles are neighbours
TOUCHING = 0.001  # tiles that share only this much do not overlap
LARGEST_SHARE, LEAST_SPAN = 1 / 20, 4  # of a block: of the dataset, and in tiles along its side
PLACEHOLDER_SHARE = 1 / 4  # a place that more of the tiles claim is some tool's default
TILES_PER_QUERY = 4096


def relate_tiles(grids: Sequence[Grid | None], groups: np.ndarray) -> dict[str, np.ndarray]:
    """Empty if no tiles of different groups are near each other.

    `neighbours` has three rows: a tile, another, and whether they overlap. `blocks` gives each tile of
    no group its patch of touching ground, or -1. A patch too large for one side is cut into squares.
    """
    placed = truly_placed(grids)
    if len(placed) < 2:
        return {}
    indices, (low, high) = np.array(list(placed)), _bounds(list(placed.values()))
    pairs = _near_pairs(low, high, groups[indices])
    if not pairs.size:
        return {}
    blocks = np.full(len(grids), -1)
    blocks[indices] = np.where(groups[indices] < 0, _blocks(low, high, pairs, len(grids)), -1)
    return {"blocks": blocks, "neighbours": np.vstack([indices[pairs[:2]], pairs[2]])}


def truly_placed(grids: Sequence[Grid | None]) -> dict[int, Grid]:
    claims = Counter(grid.transform for grid in grids if grid)
    most = max(2, PLACEHOLDER_SHARE * len(grids))
    return {index: grid for index, grid in enumerate(grids) if grid and claims[grid.transform] <= most}


def corners_of(grids: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
    """x and y, each with a row of four for every tile."""
    table = np.array([(*each.transform[:6], *each[2:]) for each in grids])
    a, b, c, d, e, f, width, height = table.T[..., None]
    columns, rows = width * (0, 1, 1, 0), height * (0, 0, 1, 1)
    return a * columns + b * rows + c, d * columns + e * rows + f


def _bounds(grids: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
    """In the tiles' own coordinates or, if they have several CRSs, in longitude and latitude."""
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    xs, ys = corners_of(grids)
    by_crs = defaultdict(list)
    for index, grid in enumerate(grids):
        by_crs[grid.crs].append(index)
    for crs, own in by_crs.items():
        if crs and len(by_crs.keys() - {None}) > 1:
            with suppress(CPLE_BaseError):  # a local grid has no place on the globe
                xs[own], ys[own] = np.reshape(
                    transform(crs, "EPSG:4326", xs[own].ravel(), ys[own].ravel()), (2, -1, 4)
                )
                xs[own] = np.unwrap(xs[own], period=360)
    corners = np.stack([xs, ys], axis=2)
    return corners.min(axis=1), corners.max(axis=1)


def _near_pairs(low: np.ndarray, high: np.ndarray, groups: np.ndarray) -> np.ndarray:
    import shapely

    sides, found = high - low, []
    tree = shapely.STRtree(shapely.box(*low.T, *high.T))
    grown = shapely.box(*(low - GAP * sides).T, *(high + GAP * sides).T)
    for start in range(0, len(low), TILES_PER_QUERY):
        one, other = tree.query(grown[start : start + TILES_PER_QUERY]) + np.array([[start], [0]])
        wanted = (one < other) & ((groups[one] != groups[other]) | (groups[one] < 0))
        one, other = one[wanted], other[wanted]
        shared = np.minimum(high[one], high[other]) - np.maximum(low[one], low[other])
        found.append([one, other, (shared > TOUCHING * sides[one]).all(axis=1)])
    return np.hstack(found)


def linked_sets(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` things, the number of the set that a chain of `pairs` ties it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (count, count)))[1]


def _blocks(low: np.ndarray, high: np.ndarray, pairs: np.ndarray, images: int) -> np.ndarray:
    patches = linked_sets(pairs[:2], len(low))
    squares = np.zeros(low.shape)
    for patch in np.flatnonzero(np.bincount(patches) > max(LEAST_SPAN, LARGEST_SHARE * images)):
        own = patches == patch
        start, extent = low[own].min(axis=0), high[own].max(axis=0) - low[own].min(axis=0)
        even = extent.prod() * min(1, LARGEST_SHARE * images / own.sum())
        side = np.maximum(LEAST_SPAN * np.median((high - low)[own], axis=0), math.sqrt(even))
        squares[own] = ((low + high)[own] / 2 - start) // side
    return np.unique(np.column_stack([patches, squares]), axis=0, return_inverse=True)[1].ravel()
