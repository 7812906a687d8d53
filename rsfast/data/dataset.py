"""A converted dataset: a folder with a manifest, a table of samples and a store of pixels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash

from rsfast.data.parallel import try_each
from rsfast.data.publishing import recover
from rsfast.data.stores.beton import BetonStore
from rsfast.data.stores.shards import ShardStore
from rsfast.imagery.fitting import Layout
from rsfast.imagery.units import Units
from rsfast.runtime.console import progress
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import digest, home, read_json, write_json

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SAMPLES = "samples.npz"
STORES: dict[str, type[BetonStore | ShardStore]] = {"ffcv": BetonStore, "dali": ShardStore}

PROBES, PROBE_BYTES = 32, 4096


class Dataset:
    def __init__(self, path: Path, content_hash: str | None = None) -> None:
        manifest = read_json(path / MANIFEST)
        if manifest["format_version"] > FORMAT_VERSION:
            raise RsfastError(
                f"{path} has format version {manifest['format_version']}, and this rsfast reads up to "
                f"{FORMAT_VERSION}. Upgrade rsfast, or convert the source again."
            )
        if content_hash not in (None, manifest["content_hash"]):
            raise RsfastError(f"{path} has been converted anew since it was opened. Open it again.")
        if manifest["format_version"] > 1 and manifest.pop("checksum") != digest(manifest):
            raise ValueError(f"{MANIFEST} is altered")
        for name, expected in manifest["files"].items():
            if fingerprint(path / name) != expected:
                raise ValueError(f"{name} is cut off or altered")

        self.path = path
        self.name = path.name
        self.source: str = manifest["source"]
        self.format: str = manifest["format"]
        self.classes: tuple[str, ...] = tuple(manifest["classes"])
        self.bands: tuple[str, ...] = tuple(manifest["bands"])
        self.source_bands: tuple[str, ...] = tuple(manifest["source_bands"])  # before `--bands` chose
        self.shape: tuple[int, int, int] = tuple(manifest["shape"])
        self.dtype: str = manifest["dtype"]
        self.nodata: float | None = manifest["nodata"]
        self.units = Units(*map(tuple, manifest["units"])) if "units" in manifest else None
        self.pixel_metres: float | None = manifest.get("pixel_metres")  # of a stored pixel, on the ground
        self.source_side: int = manifest.get("source_side", max(self.shape[:2]))  # before resizing
        self.default_train_ratio: float = manifest["default_train_ratio"]
        self.content_hash: str = manifest["content_hash"]
        self.paths: tuple[str, ...] = tuple(manifest["paths"])
        self.skipped: tuple[str, ...] = tuple(manifest["skipped"])
        with np.load(path / SAMPLES) as samples:
            self.labels: np.ndarray = samples["labels"]  # -1 for none
            self.hashes: np.ndarray = samples["hashes"]  # of each image as decoded, before any change
            self.stored_hashes: np.ndarray = samples.get("stored_hashes", self.hashes)
            self.parts: np.ndarray = samples["parts"]  # an index into PARTS, or -1 if it came unsplit
            self.groups: np.ndarray = samples["groups"]  # -1 for none
            # Where georeferenced tiles lie close together: see `relate_tiles`.
            self.blocks: np.ndarray = samples.get("blocks", np.full(len(self.labels), -1))
            self.neighbours: np.ndarray = samples.get("neighbours", np.empty((3, 0), np.int64))
            self.footprints: np.ndarray | None = samples.get("footprints")  # which version 1 lacks
            raw = samples.get("stored_hashes") if self.format == "ffcv" else None
            self._checksums: np.ndarray | None = samples.get("checksums", raw)
        self.layout = Layout(self.shape[:2], self.bands, self.dtype, self.source_bands)
        self.store = STORES[self.format](path, self.layout)

    @property
    def reference(self) -> str:
        """What `open_dataset` finds it by: its name in the home folder, and its path elsewhere."""
        return self.name if self.path.parent == datasets_folder() else str(self.path)

    def require_labels(self) -> None:
        if not self.classes:
            raise RsfastError(f"'{self.name}' has no labels. Give it to `distill --unlabelled` or `suggest`.")

    def verify(self) -> None:
        """Read all that is stored, once, and refuse any image that is not as it was written."""
        if self._checksums is not None:
            with progress("Checking the dataset", len(self)) as advance:
                for result in try_each(self._check, range(len(self)), self.layout.image_bytes):
                    if result:
                        raise result
                    advance(1)
            self._checksums = None

    def _check(self, index: int) -> None:
        if self._checksums is not None and self.store.checksum(index) != self._checksums[index]:
            raise RsfastError(
                f"The dataset at {self.path} is damaged (in {self.paths[index]}). Convert its source again."
            )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        self._check(index)
        return self.store.read(index).copy(), int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Any, ...]]:
        """A worker process maps the store again, rather than receiving a copy."""
        return Dataset, (self.path, self.content_hash)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}: {len(self)} images of {self.shape}, {len(self.classes)} classes>"


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, manifest | {"checksum": digest(manifest)})


def datasets_folder() -> Path:
    return home() / "datasets"


def list_datasets() -> list[str]:
    recover(datasets_folder())
    names = (manifest.parent.name for manifest in datasets_folder().glob(f"*/{MANIFEST}"))
    return sorted(name for name in names if not name.startswith("."))


def is_dataset(name_or_path: str | Path) -> bool:
    return str(name_or_path) in list_datasets() or all(
        Path(name_or_path, file).expanduser().is_file() for file in (MANIFEST, SAMPLES)
    )


def open_dataset(name_or_path: str | Path | Dataset | None = None) -> Dataset:
    """Open a converted dataset by name or by path; None means the only one that has labels."""
    if isinstance(name_or_path, Dataset):
        return name_or_path
    path = _locate(name_or_path)
    try:
        return Dataset(path)
    except (OSError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise RsfastError(
            f"The dataset at {path} is damaged ({error.__cause__ or error}). Convert its source again."
        ) from error


def source_of(path: Path) -> str:
    """What a dataset was made from. It need not be whole, nor of a version that this rsfast reads."""
    try:
        return read_json(path / MANIFEST)["source"]
    except (OSError, ValueError, KeyError, TypeError):
        return "an unknown source"


def fingerprint(path: Path) -> str:
    """A hash of a file's size and of blocks spread over it: instant, and it shows a copy that broke off."""
    size = path.stat().st_size
    digest = xxhash.xxh3_64(str(size).encode())
    with path.open("rb") as file:
        for probe in range(PROBES + 1):
            file.seek(max(0, size - PROBE_BYTES) * probe // PROBES)
            digest.update(file.read(PROBE_BYTES))
    return digest.hexdigest()


def _with_labels(names: list[str]) -> list[str]:
    return [name for name in names if read_json(datasets_folder() / name / MANIFEST).get("classes")]


def _locate(name_or_path: str | Path | None) -> Path:
    names = list_datasets()
    if name_or_path is None and len(usable := names if len(names) == 1 else _with_labels(names)) == 1:
        name_or_path = usable[0]
    if str(name_or_path) in names:
        return datasets_folder() / str(name_or_path)
    if name_or_path is not None and (path := Path(name_or_path).expanduser()).joinpath(MANIFEST).is_file():
        return path.resolve()

    problem = (
        "No dataset was named." if name_or_path is None else f"'{name_or_path}' is not a converted dataset."
    )
    if names:
        raise RsfastError(f"{problem} Choose one with --data: {', '.join(names)}; or run `rsfast convert`.")
    raise RsfastError(f"{problem} There is none in {datasets_folder()} yet: run `rsfast convert` first.")
