"""A raster file of any size, read a window at a time."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from rsfast.imagery.fitting import Fitted, Layout, fit
from rsfast.imagery.image import Image
from rsfast.imagery.raster import Raster, gdal_errors_explained
from rsfast.imagery.virtual import on_one_grid
from rsfast.runtime.errors import RsfastError

CACHE_BYTES = 256 << 20  # GDAL's own limit is a twentieth of the machine's memory
MOST_TILE_BYTES = 512 << 20


class Scene:
    """Threads take turns at one handle, so that no block is decompressed by several. Errors name the file."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise RsfastError(f"There is no file at {path}. Give a scene, such as a GeoTIFF.")
        self.path, self._lock = path, threading.Lock()
        with self._naming_errors():
            self._dataset = dataset = on_one_grid(rasterio.open(path))
            self._raster = Raster(dataset)
            self.value_bytes = np.dtype(dataset.dtypes[0]).itemsize
            self._refuse_unfit_file()
        self.grid, self.bands, self.named = self._raster.grid, self._raster.bands, self._raster.named
        self.tile_height = dataset.block_shapes[0][0]

    def read(self, window: Window) -> Image:
        with self._naming_errors(), self._lock:
            return self._raster.read(window)

    def fitted(self, window: Window, layout: Layout) -> Fitted:
        """The window at its own size, in the layout's bands and values."""
        with self._naming_errors():
            with self._lock:
                image = self._raster.read(window, layout.band_positions(self.bands, self.named))
            return fit(image, replace(layout, size=(window.height, window.width)), trusted=True)

    def checked_sample(self, windows: Iterable[Window], layout: Layout) -> np.ndarray:
        """The pixels there that have data, fitted as one image, and so judged as a tile of `predict` is."""
        with self._naming_errors():
            positions = layout.band_positions(self.bands, self.named)
            parts = [self._raster.read(window, positions) for window in windows]
            masks = [np.ones(each.values.shape, bool) if each.mask is None else each.mask for each in parts]
            joined = parts[0]._replace(
                values=np.vstack([each.values for each in parts]), mask=np.vstack(masks)
            )
            values, has_data, _ = fit(joined, replace(layout, size=joined.values.shape[:2]))
        return values[has_data]

    def close(self) -> None:
        self._dataset.close()

    def _refuse_unfit_file(self) -> None:
        dataset = self._dataset
        if dataset.transform.is_identity and dataset.rpcs:
            raise RsfastError("is placed by RPCs, which need heights. Rectify it with gdalwarp.")
        if dataset.transform.is_degenerate:
            raise RsfastError("has a transform that gives its pixels no area. Correct it with gdal_edit.")
        if math.prod(dataset.block_shapes[0]) * dataset.count * self.value_bytes > MOST_TILE_BYTES:
            raise RsfastError("is stored in pieces too large to read. Copy it with gdal_translate -of COG.")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            with gdal_errors_explained():
                yield
        except RsfastError as error:
            raise RsfastError(f"{self.path}: {error}") from error


def reading_scenes(threads: int = 1) -> rasterio.Env:
    """Scenes are opened and read within this, which bounds GDAL's cache."""
    return rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_NUM_THREADS=threads)


def files_of(path: Path) -> list[Path]:
    """The scene's file and all that it draws on: masks, world files and, at any depth, a VRT's sources."""
    with gdal_errors_explained(), rasterio.open(path) as dataset:
        others = [Path(name) for name in dataset.files[1:]]
    files = [path]
    for other in others:
        if not other.is_file():
            raise RsfastError(f"{path} draws on {other}, which is no local file. Put it there.")
        files += files_of(other) if other.suffix.lower() == ".vrt" else [other]
    return files
