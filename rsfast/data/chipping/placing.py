"""Where in a scene the labels call for chips. Coordinates are the scene's columns and rows."""

import math

import numpy as np
import shapely

from rsfast.runtime.errors import RsfastError

CHIP = np.dtype([(name, np.int64) for name in ("scene", "row", "column", "label", "shape")])

INSET = 0.49  # a pixel is in a polygon if its centre is
MOST_SHIFT = 0.25  # of a chip's side, to bring it within the scene
MOST_CONTESTED = 0.05  # of a chip's labelled area: neighbours that were drawn by hand overlap a little
MOST_OVERLAPS = 100_000_000  # between the chips of one scene; each takes memory while blocks are drawn


def place_chips(geometries: np.ndarray, side: int, stride: int, width: int, height: int) -> np.ndarray:
    """Tile each polygon; centre one chip on a point, and on a polygon that has room for none.

    Fills in `row`, `column` and `shape`, an index into `geometries`. A chip may reach beyond the scene.
    """
    areas = shapely.area(geometries)
    if areas.sum() / stride**2 * max(1, 2 * side / stride - 1) ** 2 > MOST_OVERLAPS:
        raise RsfastError("At this stride there are too many chips that overlap. Give a larger --stride.")
    tiles = {
        int(shape): _tile(geometries[shape], side, stride)
        for shape in np.flatnonzero(areas >= (side - 2 * INSET) ** 2)
    }
    counts = np.array([len(tiles.get(shape, ())) for shape in range(len(geometries))], np.int64)
    centred = np.flatnonzero(counts == 0)

    chips = np.zeros(counts.sum() + len(centred), CHIP)
    chips["shape"] = np.concatenate([np.repeat(np.arange(len(counts)), counts), centred])
    corners = [*tiles.values(), _centre(geometries[centred], side, np.array([width, height]))]
    chips["column"], chips["row"] = np.concatenate(corners).T
    return chips


def contradicted(chips: np.ndarray, geometries: np.ndarray, labels: np.ndarray, side: int) -> np.ndarray:
    """Which chips another class claims too: their labelled part, most of their area, or their very window."""
    boxes = squares(chips["column"], chips["row"], side, INSET)
    rival, chip = shapely.STRtree(boxes).query(geometries, "intersects")
    differ = labels[rival] != chips["label"][chip]
    rival, chip = rival[differ], chip[differ]

    theirs = shapely.intersection(boxes[chip], geometries[rival])
    ours = shapely.intersection(boxes[chip], geometries[chips["shape"][chip]])
    both = shapely.intersection(theirs, ours)
    has_point = (shapely.get_dimensions(geometries) == 0)[[rival, chips["shape"][chip]]].any(axis=0)
    contested = np.where(
        has_point, ~shapely.is_empty(both), shapely.area(both) > MOST_CONTESTED * shapely.area(ours)
    )
    claims, claim = np.unique([chip, labels[rival]], axis=1, return_inverse=True)
    outweighed = np.bincount(claim.ravel(), shapely.area(theirs)) > side**2 / 2

    _, window, counts = np.unique(chips[["row", "column"]], return_inverse=True, return_counts=True)
    result = counts[window] > 1  # no class has a window twice
    result[chip[contested]] = result[claims[0, outweighed]] = True
    return result


def squares(columns: np.ndarray, rows: np.ndarray, side: int, inset: float) -> np.ndarray:
    return shapely.box(columns + inset, rows + inset, columns + side - inset, rows + side - inset)


def _tile(polygon: shapely.Geometry, side: int, stride: int) -> np.ndarray:
    """The corners of the chips that lie wholly inside, on a grid that is centred on the polygon."""

    def starts(low: float, high: float) -> np.ndarray:
        first, last = math.ceil(low - INSET), math.floor(high + INSET) - side
        return np.arange(first + (last - first) % stride // 2, last + 1, stride)

    left, top, right, bottom = polygon.bounds
    corners = np.dstack(np.meshgrid(starts(left, right), starts(top, bottom))).reshape(-1, 2)
    shapely.prepare(polygon)
    return corners[shapely.covers(polygon, squares(corners[:, 0], corners[:, 1], side, INSET))]


def _centre(geometries: np.ndarray, side: int, scene_size: np.ndarray) -> np.ndarray:
    centres = shapely.centroid(geometries)
    outside = ~shapely.intersects(geometries, centres)  # as in a ring or a bend
    centres[outside] = shapely.point_on_surface(geometries[outside])
    corners = np.floor(shapely.get_coordinates(centres) - (side - 1) / 2).astype(np.int64)
    shifted = corners.clip(0, np.maximum(scene_size - side, 0))
    return np.where(np.abs(shifted - corners) <= MOST_SHIFT * side, shifted, corners)
