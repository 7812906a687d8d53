"""Geometries in any CRS, brought into a scene's pixels."""

import math
from functools import cached_property

import numpy as np
import shapely
from rasterio import CRS, Affine
from rasterio._err import CPLE_BaseError  # what PROJ's refusals arrive as
from rasterio.warp import transform, transform_bounds

from rsfast.imagery.ground import Grid
from rsfast.runtime.errors import RsfastError

LON_LAT = CRS.from_epsg(4326)
MARGIN_DEGREES = 0.01  # more than datums differ by
STEPS_ACROSS = 200  # a straight edge is curved in another CRS, so it is followed in steps

Bounds = tuple[float, float, float, float]  # west, south, east, north


class Shapes:
    """Valid polygons and points in one CRS."""

    def __init__(self, geometries: np.ndarray, crs: CRS) -> None:
        self.geometries, self.crs = geometries, crs
        self._tree = shapely.STRtree(geometries)

    def on(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """The indices of those that lie on the grid, and their parts there, in columns and rows."""
        turns = (0, -360, 360) if grid.crs and grid.crs.is_geographic else (0,)  # longitudes go round
        found = [
            self._on(grid._replace(transform=Affine.translation(turn, 0) @ grid.transform)) for turn in turns
        ]
        indices, parts = map(np.concatenate, zip(*found, strict=True))
        return indices, parts

    def _on(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        try:
            indices, near = self._near(grid)
        except CPLE_BaseError as error:
            raise RsfastError(
                f"Cannot bring coordinates from {crs_name(self.crs)} into {crs_name(grid.crs)}. Check that "
                "the labels and the scenes each have their true CRS."
            ) from error
        parts = _clipped(repaired(moved(near, ~grid.transform)), shapely.box(0, 0, grid.width, grid.height))
        found = ~shapely.is_empty(parts)
        return indices[found], parts[found]

    def _near(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Those on or about the grid, in its CRS."""
        if self.crs == grid.crs:
            indices = np.sort(self._tree.query(shapely.box(*bounds_of(grid))))
            return indices, self.geometries[indices]

        # A projection gives nonsense far from its home, so each is asked only about their common ground.
        common = shapely.get_parts(self._globe_area & _on_globe(bounds_of(grid), grid.crs))
        boxes = [
            box
            for part in common[~shapely.is_empty(common)]
            for box in _boxes(transform_bounds(LON_LAT, self.crs, *part.bounds))
        ]
        area = shapely.union_all(boxes)
        indices = np.sort(self._tree.query(area, "intersects"))
        if not len(indices):
            return indices, self.geometries[indices]
        step = math.sqrt(area.area) / STEPS_ACROSS
        return indices, shapely.transform(
            shapely.segmentize(_clipped(self.geometries[indices], area), step),
            lambda points: np.transpose(transform(self.crs, grid.crs, *points.T)),
        )

    @cached_property
    def _globe_area(self) -> shapely.Geometry:
        return _on_globe(tuple(shapely.total_bounds(self.geometries)), self.crs)


def repaired(geometries: np.ndarray) -> np.ndarray:
    """With the area that a crossed or repeated ring was meant to enclose; empty if it has none."""
    invalid = ~shapely.is_valid(geometries)
    geometries = geometries.copy()
    geometries[invalid] = shapely.make_valid(geometries[invalid], method="structure", keep_collapsed=False)
    return geometries


def moved(geometries: np.ndarray, matrix: Affine) -> np.ndarray:
    return shapely.transform(geometries, lambda points: np.transpose(matrix @ tuple(points.T)))


def bounds_of(grid: Grid) -> Bounds:
    return tuple(shapely.bounds(moved(shapely.box(0, 0, grid.width, grid.height), grid.transform)))


def crs_name(crs: CRS) -> str:
    authority = crs.to_authority()
    return ":".join(authority) if authority else crs.to_wkt().split('"')[1]


def _clipped(geometries: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    shapely.prepare(area)
    crossing = np.flatnonzero(~shapely.covers(area, geometries))
    parts = shapely.intersection(geometries[crossing], area)
    # Where a polygon only touches the border, the intersection has lines and points, which label nothing.
    polygons = shapely.get_dimensions(geometries[crossing]) == 2
    parts[polygons] = shapely.buffer(parts[polygons], 0)
    geometries = geometries.copy()
    geometries[crossing] = parts
    return geometries


def _on_globe(bounds: Bounds, crs: CRS) -> shapely.Geometry:
    boxes = shapely.buffer(
        _boxes(transform_bounds(crs, LON_LAT, *bounds)), MARGIN_DEGREES, join_style="mitre"
    )
    return shapely.union_all(boxes) & shapely.box(-180, -90, 180, 90)


def _boxes(bounds: Bounds) -> list[shapely.Geometry]:
    """One box, or two if it crosses the antimeridian."""
    west, south, east, north = np.nan_to_num(bounds, posinf=1e9, neginf=-1e9)
    spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
    return [shapely.multipoints([(left, south), (right, north)]).envelope for left, right in spans]
