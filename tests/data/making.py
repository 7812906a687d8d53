"""Small files in the layouts that users have."""

import struct
import warnings
import zlib
from importlib.util import find_spec
from itertools import count

import numpy as np
import pytest
from PIL import Image

from rsfast.data.loaders.ffcv import import_ffcv

_seeds = count()


def needs(extra):
    """The optional library; the test is skipped only if it is not installed at all."""
    if extra == "dali":
        return pytest.importorskip("nvidia.dali")
    return import_ffcv() if find_spec("ffcv") else pytest.skip("needs the ffcv extra")


def noise(shape=(8, 8, 3), dtype="uint8", high=256):
    """Pixels that differ from all earlier ones."""
    return (np.random.default_rng(next(_seeds)).random(shape) * high).astype(dtype)


def save_picture(path, pixels=None, **options):
    pixels = noise() if pixels is None else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return pixels


def save_raster(path, pixels, names=None, **options):
    rasterio = pytest.importorskip("rasterio")

    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, bands = pixels.shape
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(
            path, "w", width=width, height=height, count=bands, dtype=pixels.dtype, **options
        ) as file,
    ):
        file.write(pixels.transpose(2, 0, 1))
        if names:
            file.descriptions = names
    return pixels


def class_folders(root, classes=("a", "b"), per_class=3, shape=(8, 8, 3), suffix=".png"):
    """Returns the pixels by relative path."""
    names = [f"{label}/{label}{number}{suffix}" for label in classes for number in range(per_class)]
    return {name: save_picture(root / name, noise(shape)) for name in names}


def raster_folders(root, bands, dtype="uint16", high=4096, per_class=3, suffix=".tif", **options):
    names = [f"{label}/{number}{suffix}" for label in "ab" for number in range(per_class)]
    return {name: save_raster(root / name, noise((8, 6, bands), dtype, high), **options) for name in names}


def assert_holds(data, pixels_by_path):
    assert sorted(data.paths) == sorted(pixels_by_path)
    for path, (image, label) in zip(data.paths, data, strict=True):
        np.testing.assert_array_equal(image, pixels_by_path[path], strict=True)
        assert data.classes[label] == path.split("/")[-2]


def write_rar(path, members):
    """A RAR 4 archive with nothing compressed. No free tool writes the format."""

    def block(kind, flags, body=b""):
        header = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    parts = [b"Rar!\x1a\x07\0", block(0x73, 0, bytes(6))]
    for name, content in members.items():
        size, checksum = len(content), zlib.crc32(content)
        fields = struct.pack("<IIBIIBBHI", size, size, 3, checksum, 0, 20, 0x30, len(name), 0o100644)
        parts += [block(0x74, 0x8000, fields + name.encode()), content]
    path.write_bytes(b"".join([*parts, block(0x7B, 0)]))
