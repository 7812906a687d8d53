"""Georeferenced rasters of any size, read a chip at a time."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio import Affine, DatasetReader
from rasterio.windows import Window

from rsfast.data.chipping.rasters import CACHE_BYTES, check_value_type, has_alpha_band
from rsfast.data.decoding import ALPHA, Decoded, has_mask_band, read_raster
from rsfast.data.ground import Grid, is_georeferenced, pixel_metres
from rsfast.data.limits import check_image_size
from rsfast.data.sources.files import composed
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

SAME_PIXEL_SIZE = 0.02  # closer than this, resampling would blur more than it corrects
MOST_OPEN_FILES = 64


class Scene(NamedTuple):
    path: Path
    name: str
    grid: Grid
    side: int  # of a chip, in this scene's pixels
    has_alpha: bool
    has_mask: bool


class SceneReader:
    """Threads take turns at one handle for each file, so that no block is decompressed by several."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handles = lru_cache(MOST_OPEN_FILES)(rasterio.open)  # which close as they are dropped

    @contextmanager
    def open(self, path: Path) -> Iterator[DatasetReader]:
        try:
            with self._lock:
                yield self._handles(path)
        except (rasterio.errors.RasterioError, UnicodeError) as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise RsfastError(f"Cannot read {path} ({cause}). Give a whole GeoTIFF.") from error

    def chip(self, scene: Scene, column: int, row: int) -> Decoded:
        with self.open(scene.path) as raster:
            image = read_raster(raster, Window(column, row, scene.side, scene.side), scene.has_alpha)
        corner = scene.grid.transform @ Affine.translation(column, row)
        return image._replace(grid=Grid(scene.grid.crs, corner, scene.side, scene.side))

    def shown(self, scene: Scene, column: int, row: int, image: Decoded) -> np.ndarray | bool:
        """Which of that chip's pixels neither a mask nor an alpha band hides."""
        if scene.has_mask:
            with self.open(scene.path) as raster:
                return raster.read_masks(1, window=Window(column, row, scene.side, scene.side)) > 0
        return image.pixels[..., image.bands.index(ALPHA)] > 0 if ALPHA in image.bands else True

    def close(self) -> None:
        self._handles.cache_clear()


@contextmanager
def reading_scenes() -> Iterator[SceneReader]:
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)  # it is refused
    reader = SceneReader()
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
        try:
            yield reader
        finally:
            reader.close()


def survey_scenes(reader: SceneReader, paths: Sequence[Path], size: int) -> list[Scene]:
    """In every scene, a chip covers as much ground as `size` pixels do in the first."""
    folder = commonpath([path.parent for path in paths])
    scenes: list[Scene] = []
    for path in paths:
        with reader.open(path) as raster:
            if not is_georeferenced(raster):
                raise RsfastError(
                    f"{path} is not georeferenced. Give it a CRS and a transform, as with `gdal_edit -a_srs` "
                    "or `gdalwarp`."
                )
            check_value_type(raster)
            side = _side(raster, scenes[0].grid, size) if scenes else size
            check_image_size(side, side, raster.count)
            name = composed(path.relative_to(folder).as_posix())
            scenes.append(
                Scene(path, name, Grid.of(raster), side, has_alpha_band(raster), has_mask_band(raster))
            )
    if others := [scene for scene in scenes if scene.side != size]:
        note(
            f"{len(others)} scene(s) are resampled to the {pixel_metres(scenes[0].grid):.3g} m pixels of the "
            f"first, such as {others[0].name} from {pixel_metres(others[0].grid):.3g} m."
        )
    return scenes


def _side(raster: DatasetReader, first: Grid, size: int) -> int:
    own, wanted = pixel_metres(raster), pixel_metres(first)
    if own is None or wanted is None or abs(wanted / own - 1) < SAME_PIXEL_SIZE:
        return size
    return max(1, round(size * wanted / own))
