"""What GDAL has opened, as an `Image`. Tiles and scenes both come this way, so one set of rules holds."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import cast

import numpy as np
from rasterio import Affine, DatasetReader
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from rsfast.imagery.bands import ALPHA, RGB, is_known_band, unnamed_bands
from rsfast.imagery.ground import Grid
from rsfast.imagery.image import OPAQUE, Image, storable, valid
from rsfast.imagery.units import Units
from rsfast.runtime.errors import RsfastError

PLACEHOLDER_NAME = re.compile(r"((band|layer)[ _]?)?\d*", re.IGNORECASE)  # what GIS tools call unnamed bands
PROBES_PER_SIDE, ALPHA_PROBE_SIDE = 6, 16
MOST_PIXELS_UNPROBED = 1 << 20  # so few are read faster at once


class Raster:
    def __init__(self, dataset: DatasetReader) -> None:
        if dataset.subdatasets or not dataset.count:
            raise RsfastError(
                f"found {len(dataset.subdatasets)} pages, expected one. Save them as the bands of one image."
            )
        if len(set(dataset.dtypes)) > 1:
            raise RsfastError("has bands of different value types. Give them one with gdal_translate -ot.")
        if dataset.dtypes[0].startswith("complex"):
            raise RsfastError("holds complex numbers. Save their amplitude instead.")
        self.dataset, self.grid = dataset, Grid.of(dataset)
        colours = [colour.name for colour in dataset.colorinterp]
        flags = {flag.name for flag in dataset.mask_flag_enums[0]}
        self._palette = None
        if colours[0] == "palette":
            self._palette = np.array([colour[:3] for colour in dataset.colormap(1).values()], np.uint8)
            self.bands, self.named = cast(tuple[str, ...], RGB), False
            self._has_mask_band = "all_valid" not in flags  # its nodata value is lost among the colours
        else:
            self.bands, self.named = _band_names(dataset, colours)
            self._has_mask_band = "per_dataset" in flags and "alpha" not in flags

    def read(self, window: Window | None = None, positions: Sequence[int] = ()) -> Image:
        """All of it, or a window. With `positions`, it may hold only those bands and any alpha band."""
        dataset, grid = self.dataset, self.grid
        if window is not None:
            corner = grid.transform @ Affine.translation(window.col_off, window.row_off)
            grid = Grid(grid.crs, corner, window.width, window.height)
        if self._palette is not None:
            image = Image(self._palette[dataset.read(1, window=window)], RGB)
        else:
            alpha = [self.bands.index(ALPHA)] if positions and ALPHA in self.bands else []
            image = self._read_bands(window, grid, tuple(dict.fromkeys([*positions, *alpha])))
        if self._has_mask_band and not (shown := dataset.read_masks(1, window=window) != 0).all():
            shown = np.broadcast_to(shown[..., None], image.values.shape)
            image = image._replace(mask=shown if image.mask is None else shown & image.mask)
        return image._replace(grid=None if self.grid.transform.is_identity else grid)

    def _read_bands(self, window: Window | None, grid: Grid, held: tuple[int, ...]) -> Image:
        dataset, positions = self.dataset, held or range(self.dataset.count)
        values = np.empty((grid.height, grid.width, len(positions)), dataset.dtypes[0])
        planes = dataset.read([each + 1 for each in positions], window=window, out=values.transpose(2, 0, 1))
        marks, mask = [dataset.nodatavals[each] for each in positions], None
        if values.dtype.kind == "f" or any(mark is not None for mark in marks):
            mask = np.stack(list(map(valid, planes, marks))).transpose(1, 2, 0)
        units = Units(dataset.scales, dataset.offsets)
        return Image(storable(values), self.bands, self.named, mask, dataset.nodata, units, held=held)


@contextmanager
def gdal_errors_explained() -> Iterator[None]:
    # Not `catch_warnings`, which is unsafe among threads.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
    try:
        yield
    except (RasterioError, TypeError, UnicodeError) as error:
        cause = str(error.__cause__ or error).rstrip(".")
        raise RsfastError(f"cannot be decoded ({cause}). Give a whole image file.") from error


def probes(grid: Grid, side: int) -> list[Window]:
    """Small windows of one size, spread over the whole scene."""
    height, width = min(side, grid.height), min(side, grid.width)
    tops, lefts = (
        np.unique(np.linspace(0, room, PROBES_PER_SIDE, dtype=int)).tolist()
        for room in (grid.height - height, grid.width - width)
    )
    return [Window(left, top, width, height) for top, left in product(tops, lefts)]


def _band_names(dataset: DatasetReader, colours: list[str]) -> tuple[tuple[str, ...], bool]:
    """The names, and whether they are the file's own."""
    names = [
        name.lower() if name.lower() in (*RGB, ALPHA) else name
        for name in (each or "" for each in dataset.descriptions)
    ]
    given = [name for name in names if name]
    are_names = len(set(given)) == len(given) and not all(map(PLACEHOLDER_NAME.fullmatch, given))
    if are_names and all(names):
        return tuple(names), True
    has_alpha = colours[-1] == ALPHA and (dataset.driver == "PNG" or _looks_like_alpha(dataset))
    count = dataset.count - has_alpha
    # Where only some bands are described, a remark on the first one is no name.
    if are_names and (all(names[:count]) or all(map(is_known_band, given))):
        return (
            *(name or str(number) for number, name in enumerate(names[:count], 1)),
            *[ALPHA] * has_alpha,
        ), True
    bands = unnamed_bands(count)
    if set(RGB) <= set(colours):
        bands = tuple(colour if colour in RGB else band for colour, band in zip(colours, bands, strict=False))
    return bands + (ALPHA,) * has_alpha, False


def _looks_like_alpha(dataset: DatasetReader) -> bool:
    """GDAL marks a fourth 8-bit band as alpha unasked. A true one is mostly opaque where it is not clear."""
    is_small = math.prod(dataset.shape) <= MOST_PIXELS_UNPROBED
    everywhere = (window for _, window in dataset.block_windows(1))  # the data may lie between the probes
    opaque = not_clear = 0
    for windows in [[None]] if is_small else [probes(Grid.of(dataset), ALPHA_PROBE_SIDE), everywhere]:
        for window in () if not_clear else windows:
            values = dataset.read(dataset.count, window=window)
            opaque += int(np.isin(values, OPAQUE).sum())
            not_clear += int(np.count_nonzero(values))
    return 2 * opaque >= not_clear
