"""FFCV's `.beton` format, version 2, with NumPy alone.

A header, one descriptor per field, one record per sample, then pages of payloads and a table of those.
"""

import json
import math
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rsfast.imagery.fitting import Layout
from rsfast.imagery.image import pixel_hash

FILE_NAME = "data.beton"
VERSION = 2
HEADER = np.dtype(
    [("version", "<u2"), ("fields", "<u2"), ("page_size", "<u4"), ("samples", "<u8"), ("table", "<u8")]
)
DESCRIPTOR = np.dtype([("type", "u1"), ("name", "S16"), ("arguments", "V1024")])
ARRAY_ARGUMENTS = np.dtype([("shape", "<u8", 32), ("length", "<u8"), ("dtype", "S760")])
ALLOCATION = np.dtype([("sample", "<u8"), ("offset", "<u8"), ("size", "<u8")])

FLOAT, INTEGER, RGB_IMAGE, BYTES, ARRAY, JSON, TENSOR = range(7)  # FFCV's field types
RAW_MODE = 1  # an RGB image's other mode is JPEG
RECORDS = {
    FLOAT: np.dtype("<f8"),
    INTEGER: np.dtype("<i8"),
    RGB_IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")]),
    BYTES: np.dtype([("offset", "<u8"), ("size", "<u8")]),
    ARRAY: np.dtype([("offset", "<u8")]),
    JSON: np.dtype([("offset", "<u8"), ("size", "<u8")]),
    TENSOR: np.dtype([("offset", "<u8")]),
}

SMALLEST_PAGE, LARGEST_PAGE = 1 << 21, 1 << 31
IMAGES_PER_PAGE = 32  # at least, so that little is lost at each page's end
WRITE_BUFFER = 1 << 17  # gathers small images, so that the GIL changes hands less often


def record_type(descriptors: np.ndarray) -> np.dtype:
    return np.dtype([(name.decode(), RECORDS[kind]) for kind, name, _ in descriptors.tolist()], align=True)


class BetonFile:
    """Any beton file, mapped into memory."""

    def __init__(self, path: Path) -> None:
        self.content = np.asarray(np.memmap(path, mode="r"))
        self.header = np.frombuffer(self.content, HEADER, 1)[0]
        if self.header["version"] != VERSION:
            raise ValueError(f"its version is {self.header['version']}, not {VERSION}")
        self.descriptors = np.frombuffer(self.content, DESCRIPTOR, self.header["fields"], HEADER.itemsize)
        if not RECORDS.keys() >= set(self.descriptors["type"].tolist()):
            raise ValueError("it has a custom field")
        start = HEADER.itemsize + self.descriptors.nbytes
        self.records = np.frombuffer(
            self.content, record_type(self.descriptors), self.header["samples"], start
        )

    def payload_sizes(self) -> dict[int, int]:
        """By offset. The table is written last, so a file that is not whole lacks some or all."""
        start = int(self.header["table"]) or len(self.content)
        table = self.content[start:]
        allocations = np.frombuffer(table, ALLOCATION, len(table) // ALLOCATION.itemsize)
        return dict(zip(allocations["offset"].tolist(), allocations["size"].tolist(), strict=True))


class BetonStore:
    """A dataset's raw pixels: image i is the HWC block at `buffer[offsets[i]:]`."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.path = folder / FILE_NAME
        file = BetonFile(self.path)
        starts = file.records["image"]["offset"].astype(np.int64)
        self.buffer = file.content[starts[0] : file.header["table"]].view(layout.dtype)
        self.offsets = (starts - starts[0]) // self.buffer.itemsize
        self._shape = layout.shape

    def read(self, index: int) -> np.ndarray:
        start = self.offsets[index]
        return self.buffer[start : start + math.prod(self._shape)].reshape(self._shape)

    def checksum(self, index: int) -> int:
        return pixel_hash(self.read(index))


class BetonWriter:
    def __init__(self, folder: Path, layout: Layout, capacity: int) -> None:
        self._layout = layout
        self._descriptors = _describe(layout)
        self._records = np.zeros(capacity, record_type(self._descriptors))
        self._count = 0
        wanted = 1 << (IMAGES_PER_PAGE * layout.image_bytes - 1).bit_length()
        self._page_size = min(max(wanted, SMALLEST_PAGE), LARGEST_PAGE)
        preamble = HEADER.itemsize + self._descriptors.nbytes + self._records.nbytes
        # An image must not cross a page: FFCV would return wrong pixels without a word.
        self._images_per_page = self._page_size // layout.image_bytes
        page, slot = np.divmod(np.arange(capacity), self._images_per_page)
        first_page = math.ceil(preamble / self._page_size)
        self._offsets = (first_page + page) * self._page_size + slot * layout.image_bytes
        self._file: BinaryIO = (folder / FILE_NAME).open("wb", buffering=WRITE_BUFFER)

    @staticmethod
    def order(count: int) -> np.ndarray:
        return np.arange(count)

    @staticmethod
    def encode(pixels: np.ndarray, jpeg: bytes | None) -> memoryview:
        return pixels.data

    @staticmethod
    def checksum(payload: bytes | memoryview, of_pixels: int) -> int:
        return of_pixels

    def add(self, index: int, payload: bytes | memoryview) -> None:
        if self._count % self._images_per_page == 0:
            self._file.seek(self._offsets[self._count])
        self._file.write(payload)
        self._count += 1

    def finish(self, labels: np.ndarray) -> None:
        records, offsets = self._records[: self._count], self._offsets[: self._count]
        records["label"] = labels
        images = records["image"]
        images["offset"] = offsets
        if self._descriptors[0]["type"] == RGB_IMAGE:
            images["mode"] = RAW_MODE
            images["height"], images["width"] = self._layout.size

        table = np.zeros(self._count, ALLOCATION)
        table["sample"], table["offset"], table["size"] = (
            range(self._count),
            offsets,
            self._layout.image_bytes,
        )
        header = (VERSION, len(self._descriptors), self._page_size, self._count, self._file.tell())
        self._file.write(table.data)
        self._file.seek(0)
        self._file.writelines(
            part.tobytes() for part in (np.array(header, HEADER), self._descriptors, records)
        )

    def close(self) -> None:
        self._file.close()


def _describe(layout: Layout) -> np.ndarray:
    descriptors = np.array([(RGB_IMAGE, b"image", b""), (INTEGER, b"label", b"")], DESCRIPTOR)
    if not layout.is_picture:
        dtype = json.dumps(np.dtype(layout.dtype).descr)
        arguments = np.array((np.pad(layout.shape, (0, 29)), len(dtype), dtype), ARRAY_ARGUMENTS)
        descriptors[0] = (ARRAY, b"image", arguments.tobytes())
    return descriptors
