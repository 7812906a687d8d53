"""Bringing an image to the size, bands and value type of a dataset or a model."""

from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import PIL.Image

from rsfast.imagery.bands import ALPHA, RGB, match_bands
from rsfast.imagery.image import OPAQUE, Image, fills, lowest_value, thinned, valid
from rsfast.imagery.units import OUTLIERS, Scaling, Units, check_offset, check_units, conversion
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Layout:
    size: tuple[int, int]  # height, width
    bands: tuple[str, ...]
    dtype: str
    source_bands: tuple[str, ...]  # what a file that does not name its bands holds, in order
    gap: float | None = None  # what replaces a missing value; None keeps the file's own mark
    scaling: Scaling | None = None  # the range that its values are known to have
    # None for what was stored before units were recorded. Images then keep their fills, and what lies
    # under transparency, and no declared scale or offset is applied.
    units: Units | None = None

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


class Fitted(NamedTuple):
    values: np.ndarray  # HWC; the image's own array if nothing had to change
    has_data: np.ndarray  # HW, at the image's own size
    has_gaps: bool  # whether any value was missing, and so was marked


def fit(image: Image, layout: Layout, trusted: bool = False) -> Fitted:
    """`image` in the bands, units, value type and size of `layout`, or an error that says why it cannot be.

    A pixel has data if any of the layout's bands has a measurement there, and it is not transparent.
    The values of a `trusted` image are not checked, as for a window of a scene that was checked as a whole.
    """
    if _needs_nothing(image, layout):
        return Fitted(np.ascontiguousarray(image.values), _all_true(layout.size), False)
    positions, held = layout.band_positions(image.bands, image.named), image.held or range(len(image.bands))
    chosen = [held.index(position) for position in positions]
    values, mask = image.values, image.mask
    if chosen != list(range(len(held))):
        values, mask = values[..., chosen], None if mask is None else mask[..., chosen]
    opaque = _opaque(image, layout, positions)
    if layout.units is not None:
        filled = fills(values, image.nodata is not None)
        for known in None if filled is None else ~filled, None if opaque is None else opaque[..., None]:
            if known is not None:
                mask = np.broadcast_to(known, values.shape) if mask is None else mask & known
    if mask is not None and mask.all():
        mask = None
    has_data = (
        np.ones(values.shape[:2], bool) if mask is None else reduce(np.logical_or, mask.transpose(2, 0, 1))
    )
    if (
        mask is not None and values.dtype == np.uint8
    ):  # one band alone reaches 0 or 255 in any shadow or cloud
        mask = np.broadcast_to(has_data[..., None], values.shape)

    values, mark = (
        _in_units(values, mask, (image.units or Units()).of_bands(positions), layout, trusted),
        None,
    )
    if mask is not None:
        mark = next(
            each for each in (layout.gap, image.nodata, lowest_value(layout.dtype)) if each is not None
        )
        values = np.where(mask, values, _cast(np.array(mark), layout.dtype))
    if values.shape[:2] != layout.size:
        values = resize(values, layout.size, mark)
    return Fitted(
        np.ascontiguousarray(values), has_data if opaque is None else has_data & opaque, mask is not None
    )


def _needs_nothing(image: Image, layout: Layout) -> bool:
    """The usual picture. Going through every step would add much to the time that a small one takes."""
    return (
        image.bands == layout.bands == layout.source_bands == RGB
        and (image.values.shape, image.values.dtype) == (layout.shape, np.uint8)
        and layout.dtype == "uint8"
        and image.mask is None
        and image.held in ((), (0, 1, 2))
        and (image.units or Units()) == (layout.units or Units()) == Units()
    )


@lru_cache(4)
def _all_true(size: tuple[int, int]) -> np.ndarray:
    shared = np.ones(size, bool)
    shared.flags.writeable = False
    return shared


def _opaque(image: Image, layout: Layout, positions: list[int]) -> np.ndarray | None:
    """Where the image is not transparent, unless the layout reads its last band as a measurement."""
    if ALPHA not in image.bands:
        return None
    at = image.bands.index(ALPHA)
    alpha = image.values[..., image.held.index(at) if image.held else at]
    if at not in positions:
        return alpha != 0
    # GDAL marks near infrared as alpha unasked, but no measurement is only ever clear or opaque.
    band = layout.bands[positions.index(at)]
    if band != ALPHA and layout.units is not None and alpha.any() and np.isin(alpha, (0, *OPAQUE)).all():
        raise RsfastError(f"has transparency where band {band} is expected. Give a file that has that band.")
    return None


def _in_units(
    values: np.ndarray, mask: np.ndarray | None, found: Units, layout: Layout, trusted: bool
) -> np.ndarray:
    wanted, scaling = found if layout.units is None else layout.units, layout.scaling
    is_as_wanted = found == wanted and values.dtype == layout.dtype
    if scaling is None or (is_as_wanted and (trusted or values.dtype == np.uint8)):
        return _cast(values, layout.dtype)
    known = np.s_[:] if mask is None else thinned(mask)
    if change := conversion(thinned(values)[known], found, wanted, scaling):
        gain, shift = (np.asarray(each, np.float32) for each in change)
        with np.errstate(over="ignore"):  # a masked value may be as large as its type allows
            values = values * gain + shift
    if not trusted:
        sample = thinned(values)[known]
        check_units(sample, scaling)
        if not found.scale and not change:
            check_offset(sample, wanted)
        if (
            sample.size
            and np.mean(np.abs(_cast(sample, layout.dtype) - sample.astype(float)) > 1) > OUTLIERS
            and not change
        ):
            raise RsfastError(
                f"has values that {layout.dtype} cannot hold. Give it in the units of the others."
            )
    return _cast(values, layout.dtype)


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """To the nearest value that the type has."""
    if values.dtype == dtype or np.dtype(dtype).kind == "f":
        with np.errstate(over="ignore"):  # float64's usual nodata value is infinite in float32
            return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return (
        np.rint(np.nan_to_num(values.astype(np.float32), nan=limits.min))
        .clip(limits.min, limits.max)
        .astype(dtype)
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
