"""The map's file: a Cloud Optimized GeoTIFF of classes and confidence that also holds its own summary."""

import json
import mmap
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from rsfast.imagery.ground import Grid
from rsfast.inference.mapping.cells import Block
from rsfast.inference.mapping.labelling import Labelled
from rsfast.inference.mapping.legend import class_colours, printable
from rsfast.inference.mapping.outputs import JOB_TAG
from rsfast.inference.mapping.summary import Summary

EXTRA_SAMPLES_TAG, UNSPECIFIED_SAMPLE, TAG_BYTES = 338, 0, 12


def write_map(
    path: Path,
    scene: Grid,
    blocks: Sequence[Block],
    load: Callable[[int], Labelled],
    job: str,
    summary: Summary,
) -> None:
    """`load` gives each of `blocks` by its position. A working copy is left beside `path`."""
    classes, plain = summary["classes"], path.with_suffix(".plain.tif")
    dtype = np.min_scalar_type(len(classes))  # its largest value is nodata, which leaves 0 to the first class
    profile = {
        "height": summary["shape"][0],
        "width": summary["shape"][1],
        "crs": scene.crs,
        "transform": scene.transform @ rasterio.Affine.scale(*summary["stride"][::-1]),
        "dtype": dtype,
        "nodata": np.iinfo(dtype).max,
    }
    try:
        with rasterio.open(
            plain, "w", "GTiff", count=2, tiled=True, photometric="palette", **profile
        ) as map_:
            map_.write_colormap(1, dict(enumerate(class_colours(len(classes)))))
            map_.descriptions, map_.units = ("class", "confidence"), ("", "%")
            map_.update_tags(1, **{f"CLASS_{value}": printable(name) for value, name in enumerate(classes)})
            for index, block in enumerate(blocks):
                map_.write(_bands(load(index), dtype), window=block.in_map)
            map_.update_tags(**{JOB_TAG: job}, RSFAST_SUMMARY=json.dumps(summary))
        # Nearest, since the mean of two classes is a third, and a confidence has to stay with its class.
        rasterio.shutil.copy(
            plain, path, driver="COG", compress="deflate", overview_resampling="nearest", bigtiff="no"
        )
        # GDAL reports some failed writes only to its log.
        with rasterio.open(path) as map_:
            is_whole = all(
                np.array_equal(map_.read(window=block.in_map), _bands(load(index), dtype))
                for index, block in enumerate(blocks)
            )
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(f"the disk may be full: {error.__cause__ or error}") from error
    if not is_whole or stored_summary(path, job) != summary:
        raise OSError("the disk may be full: the map does not read back as it was written")
    _unmark_alpha(path)


def stored_summary(path: Path, job: str) -> Summary | None:
    """The summary in `path`, if that is the finished map of `job`."""
    with suppress(RasterioError), rasterio.open(path, driver="GTiff") as map_:
        if map_.tags().get(JOB_TAG) == job:
            return json.loads(map_.tags()["RSFAST_SUMMARY"])
    return None


def _bands(block: Labelled, dtype: np.dtype) -> np.ndarray:
    bands = np.full((2, *block.mapped.shape), np.iinfo(dtype).max, dtype)
    bands[:, block.mapped] = block.labels, np.rint(100 * block.confidences)
    return bands


def _unmark_alpha(path: Path) -> None:
    """GDAL's copy marks a band that follows a colour table as alpha, so viewers would draw it as opacity.

    No option prevents that, and GDAL cannot edit the file without undoing its cloud-optimised order.
    """
    with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as tiff:
        (directory,) = struct.unpack_from("=I", tiff, 4)
        while directory:  # the map's, then each overview's
            (tags,) = struct.unpack_from("=H", tiff, directory)
            end = directory + 2 + tags * TAG_BYTES
            for entry in range(directory + 2, end, TAG_BYTES):
                if struct.unpack_from("=H", tiff, entry) == (EXTRA_SAMPLES_TAG,):
                    struct.pack_into("=H", tiff, entry + 8, UNSPECIFIED_SAMPLE)
            (directory,) = struct.unpack_from("=I", tiff, end)
