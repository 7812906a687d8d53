"""Bringing a decoded image to the size, bands and value type of a dataset or a model."""

import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rsfast.data.decoding import ALPHA, GREY, RGB, Decoded, hidden
from rsfast.runtime.errors import RsfastError

TAGGED_UNASKED = (*RGB, "4")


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

    def conform(self, image: Decoded) -> np.ndarray:
        """The HWC array to store. It is `image.pixels` itself when nothing needs to change."""
        pixels = image.pixels
        if not image.bands == self.bands == self.source_bands:
            pixels = pixels[..., self.band_positions(image)]
        nodata, may_have_gaps = image.nodata, image.nodata is not None or pixels.dtype.kind == "f"
        if self.gap is not None and may_have_gaps and not (known := valid(pixels, nodata)).all():
            if not known.any():
                raise RsfastError("holds no data: every value is nodata or NaN.")
            pixels, nodata = self.filled(pixels, known), self.gap
        pixels = self.cast(pixels)
        if pixels.shape[:2] != self.size:
            pixels = resize(pixels, self.size, nodata)
        return np.ascontiguousarray(pixels)

    def filled(self, pixels: np.ndarray, known: np.ndarray) -> np.ndarray:
        """A copy in this value type, with `gap` wherever a value is not `known`."""
        if pixels.dtype == np.uint8:  # where one band alone reaches 0 or 255 in any shadow or cloud
            known = known.max(axis=2, keepdims=True)
        return hidden(self.cast(np.where(known, pixels, 0)), known, self.gap)

    def band_positions(self, image: Decoded) -> list[int]:
        found, wanted = ([band_key(band) for band in each] for each in (image.bands, self.bands))
        opaque = [band for band in found if band != ALPHA]
        if all(band in found and not band.isdigit() for band in wanted):
            return [found.index(band) for band in wanted]
        if opaque == list(GREY) and self.source_bands == RGB:
            return [0] * len(wanted)
        source = [band_key(band) for band in self.source_bands]
        counts = (len(opaque),) if image.named else (len(opaque), len(found))  # a TIFF's alpha is a guess
        doubtful = self.dtype == "uint8" and TAGGED_UNASKED in (image.bands, self.source_bands)
        # Names that disagree are never overruled by position, unless GDAL may have made them up.
        disagrees = image.named and any(not band.isdigit() and band not in found for band in source)
        mismatch = f"expected {_listed(self.source_bands)}, found {_listed(image.bands)}."
        if len(source) not in counts or (disagrees and not doubtful):
            raise RsfastError(f"{mismatch} Save it with those bands.")
        positions = _by_name_then_order(source, found)
        if doubtful and positions != sorted(positions):
            raise RsfastError(
                f"{mismatch} GDAL tags four 8-bit bands as red, green and blue unasked, so either order may "
                "be the true one. Give all files one order and the same band descriptions."
            )
        return [positions[self.source_bands.index(band)] for band in self.bands]

    def cast(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == self.dtype:
            return pixels
        # Counts are the same counts in any wide type. Every other change of type is a change of units.
        if self.dtype in ("uint16", "int16") and pixels.dtype != np.uint8:
            with np.errstate(invalid="ignore"):
                cast = pixels.astype(self.dtype)
            if np.array_equal(cast, pixels):
                return cast
        raise RsfastError(
            f"expected {self.dtype} values, found {pixels.dtype} from {np.fmin.reduce(pixels, None):g} to "
            f"{np.fmax.reduce(pixels, None):g}. Save it as {self.dtype}, in the same units as the dataset."
        )


def valid(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Which values are measurements: neither nodata, NaN nor infinite."""
    finite = np.isfinite(pixels)
    return finite if nodata is None else finite & ~is_nodata(pixels, nodata)


def is_nodata(pixels: np.ndarray, nodata: float) -> np.ndarray:
    with np.errstate(over="ignore"):  # float64's usual nodata value is infinite in float32
        return pixels == nodata


def resize(pixels: np.ndarray, size: tuple[int, int], nodata: float | None = None) -> np.ndarray:
    """Antialiased bilinear resizing that keeps missing values from bleeding into their neighbours."""

    def scaled(plane: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR))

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


def band_key(band: str) -> str:
    """One spelling for B4, b4 and B04."""
    return re.sub("^b0", "b", band.casefold())


def _by_name_then_order(source: list[str], found: list[str]) -> list[int]:
    by_name = {band: found.index(band) for band in source if band in found and not band.isdigit()}
    others = (position for position in range(len(found)) if position not in by_name.values())
    return [by_name[band] if band in by_name else next(others) for band in source]


def _listed(bands: tuple[str, ...]) -> str:
    return f"{len(bands)} band{'s' * (len(bands) != 1)} ({', '.join(bands)})"
