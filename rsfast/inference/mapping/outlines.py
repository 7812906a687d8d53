"""A map as GeoJSON polygons (RFC 7946)."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.features import shapes
from rasterio.warp import transform, transform_geom
from rasterio.windows import Window, subdivide
from shapely.affinity import translate
from shapely.geometry import MultiPolygon, Polygon, mapping, shape
from shapely.geometry.polygon import orient

from rsfast.inference.mapping.outputs import SIGNATURE
from rsfast.inference.mapping.summary import Summary
from rsfast.runtime.errors import RsfastError

WGS_84 = "EPSG:4326"
TILE_CELLS = 1024  # GDAL holds all the polygons of one call in memory
GLOBE = shapely.box(-180, -90, 180, 90)


def write_outlines(path: Path, map_path: Path, summary: Summary) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "generator": "{SIGNATURE}", "features": [')
        for index, feature in enumerate(_features(map_path, summary)):
            file.write(("," if index else "") + "\n" + json.dumps(feature))
        file.write("\n]}\n")


def _features(map_path: Path, summary: Summary) -> Iterator[dict[str, Any]]:
    """One for each patch of touching cells of a class."""
    scene_end = np.divide(summary["scene_shape"], summary["stride"])[::-1]
    with rasterio.open(map_path) as map_:
        for tile in subdivide(Window(0, 0, map_.width, map_.height), TILE_CELLS, TILE_CELLS):
            labels = map_.read(1, window=tile)
            in_cells = rasterio.Affine.translation(tile.col_off, tile.row_off)
            for outline, value in shapes(labels, labels != map_.nodata, transform=in_cells):
                # With a vertex at every cell's corner, neighbours still meet once their sides are bent.
                patch = shapely.transform(
                    shape(outline).segmentize(1),
                    lambda xy: np.transpose(map_.transform @ tuple(np.minimum(xy.round(), scene_end).T)),
                )
                yield {
                    "type": "Feature",
                    "properties": {"value": int(value), "label": summary["classes"][int(value)]},
                    "geometry": mapping(_on_globe(patch, map_.crs)),
                }


def _on_globe(patch: Polygon, crs: rasterio.CRS) -> Polygon | MultiPolygon:
    """In longitude and latitude, cut at the antimeridian, with outer rings anticlockwise."""
    try:
        placed = shapely.transform(patch, partial(_unwrapped, crs))
        if np.ptp(shapely.get_coordinates(placed)[:, 0]) > 180 and crs.is_projected:  # it may hold a pole
            placed = shape(transform_geom(crs, WGS_84, patch))
    except CPLE_BaseError as error:
        raise RsfastError(
            f"The map is written, but part of it is off the globe ({error}). Leave out --geojson."
        ) from error
    pieces = [placed]
    if not GLOBE.covers(placed.envelope):
        pieces = [translate(placed, turn) & GLOBE for turn in (-360, 0, 360)]
    polygons = [orient(part) for part in shapely.get_parts(pieces) if part.area]
    return polygons[0] if len(polygons) == 1 else MultiPolygon(polygons)


def _unwrapped(crs: rasterio.CRS, points: np.ndarray) -> np.ndarray:
    """Longitudes that run on past 180 degrees, since GDAL cuts shapes there only in some projections."""
    longitudes, latitudes = transform(crs, WGS_84, *points.T)
    near = points[:, 0] if crs.is_geographic else np.array(longitudes[0])
    return np.column_stack([longitudes + 360 * np.rint((near - longitudes) / 360), latitudes])
