"""A scene of any size, read window by window in a model's bands."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.windows import Window

from rsfast.data.chipping.rasters import (
    CACHE_BYTES,
    band_taken_from_alpha,
    check_value_type,
    has_alpha_band,
)
from rsfast.data.decoding import ALPHA, has_mask_band, read_raster, storable
from rsfast.data.ground import Grid
from rsfast.data.layout import Layout, valid
from rsfast.data.parallel import cores
from rsfast.runtime.errors import RsfastError

MOST_TILE_BYTES = 512 << 20


class Pixels(NamedTuple):
    values: np.ndarray  # HWC, as the model takes them
    has_data: np.ndarray  # HW


class Scene:
    """An open raster. Only one thread at a time may read it."""

    def __init__(self, raster: rasterio.DatasetReader, layout: Layout) -> None:
        self._raster, self._layout = raster, layout
        self.name = raster.name
        self.grid = Grid.of(raster)
        self.tile_height = raster.block_shapes[0][0]
        self._refuse_unfit_file()
        with self._naming_errors():
            corner = read_raster(raster, Window(0, 0, 1, 1), has_alpha_band(raster))
            self._bands = [position + 1 for position in layout.band_positions(corner)]
        self.band_taken_from_alpha = band_taken_from_alpha(layout, corner)
        alpha = corner.bands.index(ALPHA) + 1 if ALPHA in corner.bands else None
        self._alpha = None if alpha in self._bands else alpha  # what the model reads is a measurement
        self._has_mask = has_mask_band(raster)
        self.pixel_bytes = len(self._bands) * np.dtype(raster.dtypes[0]).itemsize

    def read(self, window: Window) -> Pixels:
        """A pixel has data if any of the model's bands has, and no mask or alpha band hides it."""
        raster, size = self._raster, (window.height, window.width)
        with self._naming_errors():
            values = np.empty((*size, len(self._bands)), raster.dtypes[0])
            planes = raster.read(self._bands, window=window, out=values.transpose(2, 0, 1))
            known = [
                valid(plane, raster.nodatavals[band - 1])
                for band, plane in zip(self._bands, planes, strict=True)
            ]
            if self._has_mask:
                shown = raster.read_masks(self._bands[0], window=window) != 0
                known = [each & shown for each in known]
            has_data = np.logical_or.reduce(known)
            if self._alpha:
                has_data &= raster.read(self._alpha, window=window) != 0
            if self._layout.gap is None or all(each.all() for each in known):
                return Pixels(self._layout.cast(storable(values)), has_data)
            return Pixels(self._layout.filled(storable(values), np.dstack(known)), has_data)

    def _refuse_unfit_file(self) -> None:
        raster = self._raster
        check_value_type(raster)
        tile_bytes = math.prod(raster.block_shapes[0]) * raster.count * np.dtype(raster.dtypes[0]).itemsize
        if raster.transform.is_identity and (raster.gcps[0] or raster.rpcs):
            cause = "is placed by control points or RPCs, not on a grid. Rectify it with gdalwarp."
        elif raster.transform.is_degenerate:
            cause = "has a transform that gives its pixels no area. Correct it with gdal_edit."
        elif raster.colorinterp[0] == ColorInterp.palette:
            cause = "holds the numbers of a colour table. Expand them with gdal_translate -expand rgb."
        elif tile_bytes > MOST_TILE_BYTES:
            cause = "is stored in pieces too large to read singly. Copy it with gdal_translate -of COG."
        else:
            return
        raise RsfastError(f"{self.name} {cause}")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except RsfastError as error:
            raise RsfastError(f"{self.name}: {error}") from error
        except RasterioIOError as error:
            raise RsfastError(
                f"{self.name} is damaged ({error.__cause__ or error}). Fetch or make it again."
            ) from error


@contextmanager
def open_scene(path: Path, layout: Layout) -> Iterator[Scene]:
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_NUM_THREADS=cores()), _open(path) as raster:
        yield Scene(raster, layout)


def files_of(path: Path) -> list[Path]:
    """The scene's file and all that it draws on: masks, world files and, at any depth, a VRT's sources."""
    with _open(path) as raster:
        others = [Path(name) for name in raster.files[1:]]
    files = [path]
    for other in others:
        if not other.is_file():
            raise RsfastError(f"{path} draws on {other}, which is no local file. Put it there.")
        files += files_of(other) if other.suffix.lower() == ".vrt" else [other]
    return files


def _open(path: Path) -> rasterio.DatasetReader:
    if not path.is_file():
        raise RsfastError(f"There is no file at {path}. Give a scene, such as a GeoTIFF.")
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # a note of ours says so
    try:
        raster = rasterio.open(path)
    except RasterioIOError as error:
        raise RsfastError(f"{path} cannot be opened ({error}). Give a scene, such as a GeoTIFF.") from error
    if raster.subdatasets or not raster.count:
        raster.close()
        raise RsfastError(f"{path} holds several images or none. Save one with gdal_translate.")
    return raster
