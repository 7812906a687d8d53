"""What `chips` and `map` must judge alike in an open scene, or a model meets other pixels than it knows."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from rasterio import DatasetReader
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from rsfast.data.decoding import ALPHA, Decoded
from rsfast.data.ground import Grid
from rsfast.data.layout import Layout
from rsfast.runtime.errors import RsfastError

CACHE_BYTES = 256 << 20  # GDAL's own limit is a twentieth of the machine's memory
PROBES_PER_SIDE, ALPHA_PROBE_SIDE = 6, 16
OPAQUE = (255, 32767, 65535)  # by depth; gdalwarp gives floats 255


def check_value_type(raster: DatasetReader) -> None:
    if len(set(raster.dtypes)) > 1:
        raise RsfastError(
            f"{raster.name} has bands of different value types. Give them one with gdal_translate -ot."
        )
    if raster.dtypes[0].startswith("complex"):
        raise RsfastError(f"{raster.name} holds complex numbers. Save their amplitude instead.")


def probes(grid: Grid, side: int) -> list[Window]:
    """Small windows of one size, spread over the whole scene."""
    height, width = min(side, grid.height), min(side, grid.width)
    tops, lefts = (
        np.unique(np.linspace(0, room, PROBES_PER_SIDE, dtype=int)).tolist()
        for room in (grid.height - height, grid.width - width)
    )
    return [Window(left, top, width, height) for top, left in product(tops, lefts)]


def has_alpha_band(raster: DatasetReader) -> bool:
    """GDAL marks a fourth 8-bit band as alpha unasked. A true one is mostly opaque where not clear."""
    if raster.colorinterp[-1] != ColorInterp.alpha:
        return False
    opaque, not_clear = _count_opacity(raster, probes(Grid.of(raster), ALPHA_PROBE_SIDE))
    if not not_clear:  # the data may lie between the probes
        opaque, not_clear = _count_opacity(raster, (window for _, window in raster.block_windows(1)))
    return 2 * opaque >= not_clear


def band_taken_from_alpha(layout: Layout, image: Decoded) -> str | None:
    """The measurement, such as near infrared, whose place in the file holds transparency."""
    sources = zip(layout.bands, layout.band_positions(image), strict=True)
    return next((band for band, at in sources if image.bands[at] == ALPHA and band != ALPHA), None)


def _count_opacity(raster: DatasetReader, windows: Iterable[Window]) -> tuple[int, int]:
    """How many of the last band's values there are opaque, and how many are not clear."""
    opaque = not_clear = 0
    for window in windows:
        values = raster.read(raster.count, window=window)
        opaque += int(np.isin(values, OPAQUE).sum())
        not_clear += int(np.count_nonzero(values))
    return opaque, not_clear
