"""A `.beton` file that FFCV wrote: one image field, raw, JPEG or an array, and one integer label."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from rsfast.data.sources.listing import Listing, Sample
from rsfast.data.stores import beton
from rsfast.imagery.bands import unnamed_bands
from rsfast.imagery.decoding import decode
from rsfast.imagery.image import Image, storable
from rsfast.imagery.limits import check_file_size
from rsfast.runtime.errors import RsfastError


def list_beton(path: Path) -> Listing:
    try:
        file = beton.BetonFile(path)
        sizes = file.payload_sizes()
        image = _field(file, "image", (beton.RGB_IMAGE, beton.ARRAY, beton.TENSOR))
        records = file.records[image["name"].decode()]
        labels = file.records[_field(file, "label", (beton.INTEGER,))["name"].decode()]
        if not sizes.keys() >= set(records["offset"].tolist()):
            raise ValueError("it is cut off, or its writer did not finish")
        array = None if image["type"] == beton.RGB_IMAGE else _array_type(image)
    except (OSError, ValueError, KeyError) as error:
        raise RsfastError(f"Cannot use {path} as an FFCV file: {error}. Write it again.") from error

    def read(index: int) -> Image:
        record = records[index]
        size = sizes[int(record["offset"])]
        check_file_size(size)
        content = np.fromfile(path, np.uint8, size, offset=int(record["offset"]))
        if array is None and record["mode"] != beton.RAW_MODE:
            return decode(content.tobytes())
        dtype, shape = array or (np.dtype(np.uint8), (int(record["height"]), int(record["width"]), 3))
        if content.size != math.prod(shape) * dtype.itemsize:
            raise RsfastError(f"found {content.size} bytes, which is not a {dtype} image of shape {shape}.")
        pixels = np.atleast_3d(content.view(dtype).reshape(shape))
        if array and len(shape) == 3 and shape[0] < shape[2]:  # bands first, as PyTorch has them
            pixels = pixels.transpose(1, 2, 0)
        return Image(storable(pixels), unnamed_bands(pixels.shape[2]))

    samples = [
        Sample(f"{path.name}/{index}", partial(read, index), str(label)) for index, label in enumerate(labels)
    ]
    return Listing(samples, classes=tuple(map(str, np.unique(labels))))


def _field(file: beton.BetonFile, name: str, types: tuple[int, ...]) -> np.void:
    """The only field of those types, or else the one of that name."""
    fields = file.descriptors[np.isin(file.descriptors["type"], types)]
    if len(fields) > 1:
        fields = fields[fields["name"] == name.encode()]
    if len(fields) != 1:
        raise ValueError(f"expected one {name} field, found {b', '.join(file.descriptors['name']).decode()}")
    return fields[0]


def _array_type(field: np.void) -> tuple[np.dtype, tuple[int, ...]]:
    arguments = np.frombuffer(field["arguments"], beton.ARRAY_ARGUMENTS)[0]
    shape = tuple(np.trim_zeros(arguments["shape"]).tolist())
    if len(shape) not in (2, 3):
        raise ValueError(f"its arrays of shape {shape} are not images")
    ((_, dtype),) = json.loads(arguments["dtype"])
    return np.dtype(dtype), shape
