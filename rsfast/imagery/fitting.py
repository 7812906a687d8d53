"""Bringing an image to the size, bands and value type of a dataset or a model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import PIL.Image

from rsfast.imagery.bands import ALPHA, match_bands
from rsfast.imagery.image import Image, lowest_value, valid
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Layout:
    size: tuple[int, int]  # height, width
    bands: tuple[str, ...]
    dtype: str
    source_bands: tuple[str, ...]  # what a file that does not name its bands holds, in order
    gap: float | None = None  # what replaces a missing value; None keeps the file's own mark

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, len(self.bands))

    @property
    def image_bytes(self) -> int:
        return self.size[0] * self.size[1] * len(self.bands) * np.dtype(self.dtype).itemsize

    @property
    def is_picture(self) -> bool:
        """Whether it fits the 8-bit, three-band images that FFCV and DALI treat specially."""
        return (self.dtype, len(self.bands)) == ("uint8", 3)

    def band_positions(self, bands: tuple[str, ...], named: bool) -> list[int]:
        """Where a file that has `bands` keeps each of this layout's."""
        if bands == self.bands == self.source_bands:
            return list(range(len(bands)))
        return match_bands(bands, named, self.bands, self.source_bands, self.dtype == "uint8")

    def band_taken_from_alpha(self, bands: tuple[str, ...], named: bool) -> str | None:
        """The measurement, such as near infrared, whose place in the file holds transparency."""
        sources = zip(self.bands, self.band_positions(bands, named), strict=True)
        return next((band for band, at in sources if bands[at] == ALPHA and band != ALPHA), None)


class Fitted(NamedTuple):
    values: np.ndarray  # HWC; the image's own array if nothing had to change
    has_data: np.ndarray  # HW, at the image's own size


def fit(image: Image, layout: Layout) -> Fitted:
    """`image` in the bands, value type and size of `layout`, or an error that says why it cannot be.

    A pixel has data if any of the layout's bands has a measurement there, and it is not transparent.
    """
    held = image.held or range(len(image.bands))
    chosen = [held.index(position) for position in layout.band_positions(image.bands, image.named)]
    values, mask = image.values, image.mask
    if chosen != list(range(len(held))):
        values, mask = values[..., chosen], None if mask is None else mask[..., chosen]
    if mask is None or mask.all():
        values, mark, has_data = _cast(values, layout.dtype), None, np.ones(values.shape[:2], bool)
    else:
        has_data = mask.any(axis=2)
        # In 8-bit data, one band alone reaches 0 or 255 in any shadow or cloud.
        values, mark = _marked(
            values, has_data[..., None] if values.dtype == np.uint8 else mask, image, layout
        )
    if ALPHA in image.bands and (alpha := held.index(image.bands.index(ALPHA))) not in chosen:
        has_data &= image.values[..., alpha] != 0
    if values.shape[:2] != layout.size:
        values = resize(values, layout.size, mark)
    return Fitted(np.ascontiguousarray(values), has_data)


def _marked(values: np.ndarray, mask: np.ndarray, image: Image, layout: Layout) -> tuple[np.ndarray, float]:
    """The values in the layout's type, and the mark that now stands for each missing one."""
    if (mark := layout.gap) is not None:
        values = _cast(np.where(mask, values, 0), layout.dtype)
    else:
        mark = lowest_value(values.dtype) if image.nodata is None else image.nodata
    with np.errstate(over="ignore"):  # float64's usual nodata value is infinite in float32
        return _cast(np.where(mask, values, np.array(mark).astype(values.dtype)), layout.dtype), mark


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    if values.dtype == dtype:
        return values
    # Counts are the same counts in any wide type. Every other change of type is a change of units.
    if dtype in ("uint16", "int16") and values.dtype != np.uint8:
        with np.errstate(invalid="ignore"):
            cast = values.astype(dtype)
        if np.array_equal(cast, values):
            return cast
    raise RsfastError(
        f"expected {dtype} values, found {values.dtype} from {np.fmin.reduce(values, None):g} to "
        f"{np.fmax.reduce(values, None):g}. Save it as {dtype}, in the same units as the dataset."
    )


def resize(pixels: np.ndarray, size: tuple[int, int], nodata: float | None = None) -> np.ndarray:
    """Antialiased bilinear resizing that keeps missing values from bleeding into their neighbours."""

    def scaled(plane: np.ndarray) -> np.ndarray:
        return np.asarray(PIL.Image.fromarray(plane).resize(size[::-1], PIL.Image.Resampling.BILINEAR))

    def scaled_bands(values: np.ndarray) -> np.ndarray:
        return np.dstack([scaled(band) for band in values.astype(np.float32).transpose(2, 0, 1)])

    if (nodata is None and pixels.dtype.kind != "f") or (known := valid(pixels, nodata)).all():
        if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            return scaled(pixels)
        result = scaled_bands(pixels)
    else:
        weight = scaled_bands(known)
        mean = scaled_bands(np.where(known, pixels, 0)) / np.maximum(weight, 0.5)
        result = np.where(weight >= 0.5, mean, np.nan if nodata is None else nodata)
    return (result if pixels.dtype.kind == "f" else np.rint(result)).astype(pixels.dtype)
