"""WebDataset shards, each with the index that DALI's reader takes.

8-bit three-band images stay compressed: a JPEG that needs no change is kept as it is, and the others become
PNG, so that no pixel differs from the raw store's. DALI's image decoder would alter other data: it is `.npy`.
"""

import io
import tarfile
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

from rsfast.imagery.decoding import decode
from rsfast.imagery.fitting import Layout

INDEX_VERSION = "v1.2"
SHARD_BYTES = 256 << 20
SUFFIXES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"\x93N": "npy"}  # by the payload's first bytes
LABEL = np.dtype("<i4")  # DALI reads a label as raw bytes


class ShardStore:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self._compressed = layout.is_picture
        self._shards: list[np.ndarray] = []
        places = []
        for shard, index in enumerate(sorted(folder.glob("*.idx"))):
            self._shards.append(np.asarray(np.memmap(index.with_suffix(".tar"), mode="r")))
            for line in index.read_text().splitlines()[1:]:
                _, offset, size, name = line.split()[:4]
                places.append((int(name.partition(".")[0]), shard, int(offset), int(size)))
        self._places = np.array(sorted(places))[:, 1:]

    def payload(self, index: int) -> np.ndarray:
        shard, offset, size = self._places[index]
        return self._shards[shard][offset : offset + size]

    def read(self, index: int) -> np.ndarray:
        content = self.payload(index).tobytes()
        return decode(content).values if self._compressed else np.load(io.BytesIO(content))

    def checksum(self, index: int) -> int:
        return xxhash.xxh3_64_intdigest(self.payload(index).data)


class ShardWriter:
    def __init__(self, folder: Path, layout: Layout, capacity: int) -> None:
        self._folder, self._compressed = folder, layout.is_picture
        self._file = self._shard(0).open("wb")
        self._lines: list[list[str]] = [[]]  # each shard's index
        self._label_places: list[tuple[int, int, int]] = []  # sample, shard, offset

    @staticmethod
    def order(count: int) -> np.ndarray:
        return np.random.default_rng(0).permutation(count)  # DALI's own reader shuffles only within a buffer

    def encode(self, pixels: np.ndarray, jpeg: bytes | None) -> bytes:
        if jpeg:
            return jpeg
        content = io.BytesIO()
        if self._compressed:
            Image.fromarray(pixels).save(content, "PNG", compress_level=1)
        else:
            np.save(content, pixels)
        return content.getvalue()

    @staticmethod
    def checksum(payload: bytes | memoryview, of_pixels: int) -> int:
        return xxhash.xxh3_64_intdigest(payload)

    def add(self, index: int, payload: bytes | memoryview) -> None:
        if self._file.tell() >= SHARD_BYTES:
            self._end_shard()
            self._file = self._shard(len(self._lines)).open("wb")
            self._lines.append([])
        image, _ = self._add_member(index, SUFFIXES[bytes(payload[:2])], payload)
        label, offset = self._add_member(index, "cls", bytes(LABEL.itemsize))
        self._lines[-1].append(f"{image} {label}")
        self._label_places.append((index, len(self._lines) - 1, offset))

    def finish(self, labels: np.ndarray) -> None:
        """Labels come last, since a class whose images all prove unusable gets no number."""
        self._end_shard()
        _, shards, offsets = np.array(sorted(self._label_places)).T
        for shard, lines in enumerate(self._lines):
            with self._shard(shard).open("rb+") as file:
                for offset, label in zip(offsets[shards == shard], labels[shards == shard], strict=True):
                    file.seek(offset)
                    file.write(label.astype(LABEL).tobytes())
            index = "\n".join([f"{INDEX_VERSION} {len(lines)}", *lines, ""])
            self._shard(shard).with_suffix(".idx").write_bytes(index.encode())

    def close(self) -> None:
        self._file.close()

    def _shard(self, number: int) -> Path:
        return self._folder / f"shard-{number:05d}.tar"

    def _add_member(self, index: int, suffix: str, content: bytes | memoryview) -> tuple[str, int]:
        """Returns the member's entry in the index, and where its content starts."""
        member = tarfile.TarInfo(f"{index:09d}.{suffix}")
        member.size = len(content)
        self._file.write(member.tobuf(tarfile.USTAR_FORMAT))
        offset = self._file.tell()
        self._file.writelines([content, bytes(-member.size % tarfile.BLOCKSIZE)])
        return f"{suffix} {offset} {member.size} {member.name}", offset

    def _end_shard(self) -> None:
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        self._file.close()
