"""An image file's bytes into an `Image`, at its full depth."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from uuid import uuid4

import numpy as np
import PIL.Image
from PIL import ExifTags, UnidentifiedImageError

from rsfast.imagery.bands import ALPHA, RGB
from rsfast.imagery.image import Image
from rsfast.imagery.limits import check_image_size
from rsfast.runtime.errors import RsfastError

try:  # Pillow's codec and Pillow's pixels, in two thirds of the time and mostly outside the GIL
    import simplejpeg
except ImportError:
    simplejpeg = None

SIDECAR_SUFFIXES = ".aux.xml", ".msk"
WORLD_FILE_SUFFIXES = ".wld", ".jgw", ".pgw", ".tfw", ".j2w", ".jpgw", ".jpegw", ".pngw", ".tifw", ".tiffw"

PICTURE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
BIG_TIFF_SIGNATURES = (b"II+\0", b"MM\0+")
JPEG_2000_SIGNATURE = b"\0\0\0\x0cjP  "
JPEG_SIGNATURE = b"\xff\xd8\xff"
METADATA_MARKER = b"\xff\xe1"  # starts a JPEG's EXIF or XMP, either of which may give an orientation
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH = slice(24, 25)
DAMAGED_JPEG = re.compile("premature end|bad Huffman|instead of RST")  # in libjpeg's words
# By EXIF orientation: whether to mirror, then how many quarter turns anticlockwise.
CORRECTIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}

# The files beside an image where GIS tools may keep its band names, nodata value, place and mask, by suffix.
Sidecars = Sequence[tuple[str, Callable[[], bytes]]]


def decode(content: bytes, sidecars: Sidecars = ()) -> Image:
    if content.startswith(TIFF_SIGNATURES):
        image, tags = _decode_raster(content, "GTiff", sidecars), PIL.Image.Exif()
        tags.load(content)  # GDAL ignores a TIFF's orientation
        return _upright(image, tags.get(ExifTags.Base.Orientation))
    if content.startswith(BIG_TIFF_SIGNATURES):
        return _decode_raster(content, "GTiff", sidecars)
    if content.startswith(JPEG_2000_SIGNATURE):
        return _decode_raster(content, "JP2OpenJPEG", sidecars)
    if content.startswith(PNG_SIGNATURE) and content[PNG_BIT_DEPTH] == b"\x10":
        return _decode_raster(content, "PNG", sidecars)  # Pillow would cut colour to 8 bits
    picture = _decode_picture(content)
    if sidecars and (driver := {JPEG_SIGNATURE: "JPEG", PNG_SIGNATURE[:3]: "PNG"}.get(content[:3])):
        placed = _decode_raster(content, driver, sidecars)  # for what only those files say
        if placed.values.shape[:2] == picture.values.shape[:2]:
            shown = None if placed.mask is None else placed.mask.any(axis=2, keepdims=True)
            mask = None if shown is None else np.broadcast_to(shown, picture.values.shape)
            return picture._replace(grid=placed.grid, mask=mask)
    return picture


def _upright(image: Image, orientation: int | None) -> Image:
    if orientation not in CORRECTIONS:
        return image
    mirror, turns = CORRECTIONS[orientation]

    def corrected(array: np.ndarray) -> np.ndarray:
        return np.rot90(np.fliplr(array) if mirror else array, turns)

    return image._replace(
        values=corrected(image.values), mask=None if image.mask is None else corrected(image.mask)
    )


def _decode_picture(content: bytes) -> Image:
    if simplejpeg and content.startswith(JPEG_SIGNATURE) and METADATA_MARKER not in content:
        with suppress(ValueError, KeyError):  # an irregular file goes the long way, which says what is wrong
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            check_image_size(height, width, 4)
            if colours == "YCbCr":  # spares Pillow's parsing, which holds the GIL
                return Image(simplejpeg.decode_jpeg(content), RGB, jpeg=content)
    try:
        picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(content), formats=PICTURE_FORMATS)
        check_image_size(picture.height, picture.width, 4)
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        if picture.format == "JPEG" and picture.mode == "RGB" and orientation not in CORRECTIONS:
            return _decode_jpeg(picture, content)
        mode, bands = ("RGBA", (*RGB, ALPHA)) if picture.has_transparency_data else ("RGB", RGB)
        pixels = np.asarray(picture if picture.mode == mode else picture.convert(mode))
        return _upright(Image(pixels, bands, named=ALPHA in bands), orientation)
    except UnidentifiedImageError as error:
        raise RsfastError("not an image in a format that rsfast reads.") from error
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise RsfastError(f"cannot be decoded ({error}).") from error


def _decode_jpeg(picture: PIL.Image.Image, content: bytes) -> Image:
    if simplejpeg is None:
        return Image(np.asarray(picture), RGB, jpeg=content)
    try:
        return Image(simplejpeg.decode_jpeg(content), RGB, jpeg=content)
    except ValueError as error:  # it refuses any irregular file; Pillow would fill a damaged one with grey
        if DAMAGED_JPEG.search(str(error)):
            raise
        return Image(np.asarray(picture), RGB)


def _decode_raster(content: bytes, driver: str, sidecars: Sidecars) -> Image:
    from rasterio import MemoryFile

    from rsfast.imagery.raster import Raster, gdal_errors_explained

    in_memory = partial(MemoryFile, dirname=uuid4().hex)
    with gdal_errors_explained(), ExitStack() as files:
        for suffix, read in sidecars:
            sidecar = read()
            # GDAL opens a mask with any driver, and some of those would fetch other files.
            if suffix != ".msk" or sidecar.startswith(TIFF_SIGNATURES + BIG_TIFF_SIGNATURES):
                files.enter_context(in_memory(sidecar, filename=f"image{suffix}"))
        file = files.enter_context(in_memory(content, filename="image"))
        dataset = files.enter_context(file.open(driver=driver))
        check_image_size(dataset.height, dataset.width, dataset.count * np.dtype(dataset.dtypes[0]).itemsize)
        return Raster(dataset).read()
