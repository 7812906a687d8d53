"""An image file's bytes into its pixels, at their full depth."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from rsfast.data.ground import Grid
from rsfast.data.limits import check_image_size
from rsfast.runtime.errors import RsfastError

try:  # Pillow's codec and Pillow's pixels, in two thirds of the time and mostly outside the GIL
    import simplejpeg
except ImportError:
    simplejpeg = None

if TYPE_CHECKING:
    from rasterio import DatasetReader
    from rasterio.windows import Window

RGB = ("red", "green", "blue")
GREY = ("grey",)
ALPHA = "alpha"
SIDECAR_SUFFIXES = ".aux.xml", ".msk"

PICTURE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
BIG_TIFF_SIGNATURES = (b"II+\0", b"MM\0+")
JPEG_2000_SIGNATURE = b"\0\0\0\x0cjP  "
JPEG_SIGNATURE = b"\xff\xd8\xff"
METADATA_MARKER = b"\xff\xe1"  # starts a JPEG's EXIF or XMP, either of which may give an orientation
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH = slice(24, 25)
PLACEHOLDER_NAME = re.compile(r"((band|layer)[ _]?)?\d*", re.IGNORECASE)  # what GIS tools call unnamed bands
DAMAGED_JPEG = re.compile("premature end|bad Huffman|instead of RST")  # in libjpeg's words
# By EXIF orientation: whether to mirror, then how many quarter turns anticlockwise.
CORRECTIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}

# The files beside an image where GIS tools may keep its band names, nodata value, place and mask, by suffix.
Sidecars = Sequence[tuple[str, Callable[[], bytes]]]


class Decoded(NamedTuple):
    pixels: np.ndarray  # HWC; uint8, uint16, int16 or float32
    bands: tuple[str, ...]  # a band that has no name goes by its number, from 1
    named: bool = False  # the names are the file's own, not inferred from its colour model
    nodata: float | None = None
    jpeg: bytes | None = None  # the file, if any JPEG decoder gives these very pixels from it
    original: np.ndarray | None = None  # what identifies the image, if `pixels` is one form of several
    grid: Grid | None = None  # where the pixels lie, if the file says
    declares_nodata: bool = True  # and did not leave it to us to choose a value for its mask


def decode(content: bytes, sidecars: Sidecars = ()) -> Decoded:
    if content.startswith(TIFF_SIGNATURES):
        image, tags = _decode_raster(content, "GTiff", sidecars), Image.Exif()
        tags.load(content)  # GDAL ignores a TIFF's orientation
        return _upright(image, tags.get(ExifTags.Base.Orientation))
    if content.startswith(BIG_TIFF_SIGNATURES):
        return _decode_raster(content, "GTiff", sidecars)
    if content.startswith(JPEG_2000_SIGNATURE):
        return _decode_raster(content, "JP2OpenJPEG", sidecars)
    if content.startswith(PNG_SIGNATURE) and content[PNG_BIT_DEPTH] == b"\x10":
        return _decode_raster(content, "PNG", sidecars)  # Pillow would cut colour to 8 bits
    return _decode_picture(content)


def storable(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "uif":
        raise RsfastError(f"found {pixels.dtype} values, expected real numbers. Save the amplitude instead.")
    if pixels.dtype in (np.uint8, np.uint16, np.int16, np.float32):
        return pixels
    with np.errstate(over="ignore"):  # float64's usual nodata value becomes -inf, which is missing too
        return pixels.astype(np.int16 if pixels.dtype == np.int8 else np.float32)


def unnamed_bands(count: int) -> tuple[str, ...]:
    return {1: GREY, 3: RGB}.get(count) or tuple(str(number) for number in range(1, count + 1))


def _upright(image: Decoded, orientation: int | None) -> Decoded:
    if orientation not in CORRECTIONS:
        return image
    mirror, turns = CORRECTIONS[orientation]
    return image._replace(pixels=np.rot90(np.fliplr(image.pixels) if mirror else image.pixels, turns))


def _decode_picture(content: bytes) -> Decoded:
    if simplejpeg and content.startswith(JPEG_SIGNATURE) and METADATA_MARKER not in content:
        with suppress(ValueError, KeyError):  # an irregular file goes the long way, which says what is wrong
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            check_image_size(height, width, 4)
            if colours == "YCbCr":  # spares Pillow's parsing, which holds the GIL
                return Decoded(simplejpeg.decode_jpeg(content), RGB, jpeg=content)
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=PICTURE_FORMATS)
        check_image_size(picture.height, picture.width, 4)
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        if picture.format == "JPEG" and picture.mode == "RGB" and orientation not in CORRECTIONS:
            return _decode_jpeg(picture, content)
        mode, bands = ("RGBA", (*RGB, ALPHA)) if picture.has_transparency_data else ("RGB", RGB)
        pixels = np.asarray(picture if picture.mode == mode else picture.convert(mode))
        return _upright(Decoded(pixels, bands, named=ALPHA in bands), orientation)
    except UnidentifiedImageError as error:
        raise RsfastError("not an image in a format that rsfast reads.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RsfastError(f"cannot be decoded ({error}).") from error


def _decode_jpeg(picture: Image.Image, content: bytes) -> Decoded:
    if simplejpeg is None:
        return Decoded(np.asarray(picture), RGB, jpeg=content)
    try:
        return Decoded(simplejpeg.decode_jpeg(content), RGB, jpeg=content)
    except ValueError as error:  # it refuses any irregular file; Pillow would fill a damaged one with grey
        if DAMAGED_JPEG.search(str(error)):
            raise
        return Decoded(np.asarray(picture), RGB)


def _decode_raster(content: bytes, driver: str, sidecars: Sidecars) -> Decoded:
    import rasterio

    # Not `catch_warnings`, which is unsafe among threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    in_memory = partial(rasterio.MemoryFile, dirname=uuid4().hex)
    try:
        with ExitStack() as files:
            for suffix, read in sidecars:
                sidecar = read()
                # GDAL opens a mask with any driver, and some of those would fetch other files.
                if suffix != ".msk" or sidecar.startswith(TIFF_SIGNATURES + BIG_TIFF_SIGNATURES):
                    files.enter_context(in_memory(sidecar, filename=f"image{suffix}"))
            file = files.enter_context(in_memory(content, filename="image"))
            raster = files.enter_context(file.open(driver=driver))
            check_image_size(raster.height, raster.width, raster.count * np.dtype(raster.dtypes[0]).itemsize)
            return read_raster(raster)._replace(grid=Grid.of(raster) if raster.crs else None)
    except (rasterio.errors.RasterioError, TypeError) as error:
        raise RsfastError(f"cannot be decoded ({error.__cause__ or error}).") from error


def read_raster(
    raster: "DatasetReader", window: "Window | None" = None, has_alpha: bool | None = None
) -> Decoded:
    """The raster, or a window of it. Unless `has_alpha` says, the pixels read show what its last band is."""
    if raster.subdatasets:
        raise RsfastError(
            f"found {len(raster.subdatasets)} pages, expected one. Save them as the bands of one image."
        )
    pixels = storable(raster.read(window=window).transpose(1, 2, 0))
    if raster.colorinterp[0].name == "palette":
        palette = np.array([colour[:3] for colour in raster.colormap(1).values()], np.uint8)
        return Decoded(palette[pixels[..., 0]], RGB)

    image = Decoded(pixels, *_band_names(raster, pixels, has_alpha), nodata=raster.nodata)
    if has_mask_band(raster) and not (shown := raster.read_masks(1, window=window) > 0).all():
        nodata = lowest_value(pixels.dtype) if raster.nodata is None else raster.nodata
        masked, declared = hidden(pixels, shown[..., None], nodata), raster.nodata is not None
        return image._replace(pixels=masked, nodata=nodata, declares_nodata=declared, original=pixels)
    return image


def has_mask_band(raster: "DatasetReader") -> bool:
    """Whether GDAL knows of missing pixels that the values do not show."""
    flags = {flag.name for flag in raster.mask_flag_enums[0]}
    if raster.colorinterp[0].name == "palette":  # its nodata value is lost among the colours
        return "all_valid" not in flags
    return "per_dataset" in flags and "alpha" not in flags


def lowest_value(dtype: np.dtype | str) -> float:
    """The mark for a missing value that every scaling makes black."""
    return np.nan if np.dtype(dtype).kind == "f" else np.iinfo(dtype).min


def hidden(pixels: np.ndarray, shown: np.ndarray, mark: float | None) -> np.ndarray:
    with np.errstate(over="ignore"):  # float64's usual nodata value is infinite in float32
        return np.where(shown, pixels, np.array(mark).astype(pixels.dtype))


def _band_names(
    raster: "DatasetReader", pixels: np.ndarray, has_alpha: bool | None
) -> tuple[tuple[str, ...], bool]:
    """The names, and whether they are the file's own."""
    colours = [colour.name for colour in raster.colorinterp]
    names = tuple(
        name.lower() if name.lower() in (*RGB, ALPHA) else name for name in raster.descriptions if name
    )
    is_named = len(set(names)) == len(names) and not all(map(PLACEHOLDER_NAME.fullmatch, names))
    if is_named and len(names) == raster.count:
        return names, True
    if has_alpha is None:
        # GDAL marks the fourth of four 8-bit bands as alpha unasked, so near infrared often bears that mark.
        has_alpha = colours[-1] == ALPHA and (raster.driver == "PNG" or _is_mask(pixels[..., -1]))
    if is_named and has_alpha and all(raster.descriptions[:-1]):  # as gdalwarp -dstalpha leaves it
        return (*names, ALPHA), True
    bands = unnamed_bands(raster.count - has_alpha)
    if set(RGB) <= set(colours):
        bands = tuple(colour if colour in RGB else band for colour, band in zip(colours, bands, strict=False))
    return bands + (ALPHA,) * has_alpha, False


def _is_mask(band: np.ndarray) -> bool:
    return band.dtype.kind == "u" and bool(((band == 0) | (band == np.iinfo(band.dtype).max)).all())
