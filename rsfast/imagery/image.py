"""The image that every source gives: its values, which of them are missing, and what they mean."""

from typing import NamedTuple

import numpy as np

from rsfast.imagery.ground import Grid
from rsfast.runtime.errors import RsfastError


class Units(NamedTuple):
    """What a file declares of each band: a measurement is the stored value times `scale`, plus `offset`."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]


class Image(NamedTuple):
    values: np.ndarray  # HWC as stored; uint8, uint16, int16 or float32
    bands: tuple[str, ...]  # all of the file's; a band that has no name goes by its number, from 1
    named: bool = False  # the names are the file's own, not inferred from its colour model
    mask: np.ndarray | None = None  # HWC, true where a value is a measurement; None if all are
    nodata: float | None = None  # the file's own mark for a missing value
    units: Units | None = None
    grid: Grid | None = None  # where the pixels lie, if the file says
    held: tuple[int, ...] = ()  # the positions in `bands` of the values' bands, if only some were read
    jpeg: bytes | None = None  # the file, if any JPEG decoder gives these very values from it
    original: np.ndarray | None = None  # what identifies the image, if `values` is one form of several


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
