"""The image that every source gives: its values, which of them are missing, and what they mean."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
import xxhash

from rsfast.imagery.ground import Grid
from rsfast.imagery.units import Units
from rsfast.runtime.errors import RsfastError

_NEGATIVE_FILLS = -999, -9999, -99999, -999999, -32767, -32768
OPAQUE = (255, 32767, 65535)  # by depth; gdalwarp gives floats 255
_TYPE_TOPS, _LEAST_HUGE = (32767, 65535), 1e20


class Image(NamedTuple):
    values: np.ndarray  # HWC as stored; uint8, uint16, int16 or float32
    bands: tuple[str, ...]  # all of the file's; a band that has no name goes by its number, from 1
    named: bool = False  # the names are the file's own, not inferred from its colour model
    mask: np.ndarray | None = None  # HWC, true where a value is a measurement; None if all are
    nodata: float | None = None  # the file's own mark for a missing value
    units: Units | None = None  # of all the file's bands, if it declares any
    grid: Grid | None = None  # where the pixels lie, if the file says
    held: tuple[int, ...] = ()  # the positions in `bands` of the values' bands, if only some were read
    jpeg: bytes | None = None  # the file, if any JPEG decoder gives these very values from it
    original: np.ndarray | None = None  # what identifies the image, if `values` is one form of several

    @property
    def identifying_values(self) -> np.ndarray:
        return self.values if self.original is None else self.original


def storable(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "uif":
        raise RsfastError(f"found {pixels.dtype} values, expected real numbers. Save the amplitude instead.")
    if pixels.dtype in (np.uint8, np.uint16, np.int16, np.float32):
        return pixels
    with np.errstate(over="ignore"):  # float64's usual nodata value becomes -inf, which is missing too
        return pixels.astype(np.int16 if pixels.dtype == np.int8 else np.float32)


def valid(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Which values are measurements: neither nodata, NaN nor infinite."""
    finite = np.isfinite(pixels)
    return finite if nodata is None else finite & ~is_nodata(pixels, nodata)


def is_nodata(pixels: np.ndarray, nodata: float) -> np.ndarray:
    with np.errstate(over="ignore"):  # float64's usual nodata value is infinite in float32
        return pixels == nodata


def lowest_value(dtype: np.dtype | str) -> float:
    """The mark for a missing value that every scaling makes black."""
    return np.nan if np.dtype(dtype).kind == "f" else np.iinfo(dtype).min


def fills(values: np.ndarray, has_nodata: bool) -> np.ndarray | None:
    """Which values are plainly a fill, though the file does not say so. None for none.

    8-bit data has no such value, since black and white occur in any image.
    """
    if values.dtype == np.uint8:
        return None
    lowest, highest = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    found = [
        values == end for end in (lowest, highest) if end in _NEGATIVE_FILLS or abs(float(end)) > _LEAST_HUGE
    ]
    # These count only where every band has them, and a type's top only if no other value is near it.
    in_every_band = [lowest] * bool(lowest == 0 and values.shape[2] >= 3 and not has_nodata)
    if highest in _TYPE_TOPS and not ((values < highest) & (values > highest / 2)).any():
        in_every_band.append(highest)
    for value in in_every_band:
        found.append(reduce(np.logical_and, (band == value for band in values.transpose(2, 0, 1)))[..., None])
    return reduce(np.logical_or, found) if found else None


def thinned(array: np.ndarray) -> np.ndarray:
    """About a thousand of an image's pixels, from all over it."""
    step = max(1, math.isqrt(array.shape[0] * array.shape[1] // 1000))
    return array[::step, ::step]


def pixel_hash(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed=pixels.shape[1])
