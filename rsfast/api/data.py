"""Converting, opening and describing datasets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rsfast.data.catalogue import CATALOGUE
from rsfast.data.conversion import DEFAULT_FORMAT, WRITERS, convert_listing
from rsfast.data.dataset import MANIFEST, SAMPLES, Dataset, datasets_folder, open_dataset, source_of
from rsfast.data.publishing import recover
from rsfast.data.scaling import sample_values
from rsfast.data.sources.betons import list_beton
from rsfast.data.sources.downloads import download
from rsfast.data.sources.files import ARCHIVE_SUFFIXES, is_archive
from rsfast.data.sources.folders import list_folders
from rsfast.data.sources.listing import PARTS, Listing, Sample
from rsfast.data.sources.so2sat import list_so2sat
from rsfast.data.sources.tables import TABLE_SUFFIXES, list_table
from rsfast.data.sources.tiles import TileSize, list_tiles
from rsfast.data.splits import has_own_split
from rsfast.imagery.limits import MAX_SIDE
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

__all__ = ["convert", "describe_dataset", "open_dataset", "summarise_dataset"]

SOURCES = "a folder, a zip, tar or rar archive, a CSV or a .beton file"


def convert(
    source_or_name: str | Path,
    *,
    source: str | Path | None = None,
    name: str | None = None,
    size: int | None = None,
    bands: str | Sequence[str | int] | None = None,
    format: str = DEFAULT_FORMAT,
    skip_bad: bool = False,
    unlabelled: bool = False,
) -> Dataset:
    """Decode labelled images once, into a dataset under `$RSFAST_HOME/datasets`.

    `source_or_name` is your own folder, archive, CSV or .beton file, or a name from the catalogue, whose
    files are downloaded unless `source` says where they are. An `unlabelled` dataset has no classes.
    """
    check_storage(size, format)
    wanted = band_list(bands)
    known = source_or_name if isinstance(source_or_name, str) and source_or_name in CATALOGUE else None
    entry = CATALOGUE[known] if known else None
    if source is not None and not entry:
        raise RsfastError(f"--source goes with one of {', '.join(CATALOGUE)}. Name other data with --name.")
    if entry:
        note(f"Licence of {known}: {entry.terms}.")

    path = download(known) if known and source is None else _existing(source or source_or_name)
    target = target_folder(name or known or _name_of(path), str(path), named=bool(name or known))
    if unlabelled:
        listing = _list_unlabelled(path, size)
    else:
        listing = list_so2sat(path, wanted) if known == "so2sat" else _list(path)
    data = convert_listing(
        listing,
        target,
        size=size,
        bands=wanted,
        format=format,
        skip_bad=skip_bad,
        source=str(path),
        entry=entry,
    )
    if entry and not unlabelled and (len(data) < entry.images or len(data.classes) != entry.classes):
        note(
            f"This is a partial {known}: {len(data):,} of {entry.images:,} images, in {len(data.classes)} of "
            f"{entry.classes} classes. Scores on it do not compare with published ones."
        )
    return data


def summarise_dataset(data: Dataset) -> dict[str, Any]:
    return {
        "name": data.name,
        "path": data.path,
        "samples": len(data),
        "classes": data.classes,
        "shape": data.shape,
        "dtype": data.dtype,
        "bands": data.bands,
        "pixel_metres": data.pixel_metres,
        "format": data.format,
        "skipped": len(data.skipped),
    }


def describe_dataset(name_or_path: str | Path | Dataset | None = None) -> dict[str, Any]:
    """Counts, value ranges, duplicates and the split that came with the data."""
    data = open_dataset(name_or_path)

    def counts(labels: np.ndarray) -> dict[str, int]:
        return {name: int((labels == label).sum()) for label, name in enumerate(data.classes)}

    values = sample_values(data, np.arange(len(data)))
    distinct = len(np.unique(data.hashes))
    parts = {part: data.labels[data.parts == number] for number, part in enumerate(PARTS)}
    return summarise_dataset(data) | {
        "source": data.source,
        "content_hash": data.content_hash,
        "nodata": data.nodata,
        "counts": counts(data.labels),
        "ranges": {
            band: (each.min().item(), each.max().item())
            for band, each in zip(data.bands, values, strict=True)
        },
        "duplicates": len(data) - distinct,
        "conflicting_labels": len(set(zip(data.hashes.tolist(), data.labels.tolist(), strict=True)))
        - distinct,
        "groups": int(data.groups.max()) + 1,
        "split": {
            part: counts(labels) for part, labels in parts.items() if len(labels) and has_own_split(data)
        },
        "default_train_ratio": data.default_train_ratio,
    }


def check_storage(size: int | None, format: str) -> None:
    if format not in WRITERS:
        raise RsfastError(f"There is no format '{format}'. Choose {' or '.join(WRITERS)}.")
    if size is not None and not 1 <= size <= MAX_SIDE:
        raise RsfastError(f"--size must be from 1 to {MAX_SIDE} pixels, not {size}.")


def band_list(bands: str | Sequence[str | int] | None) -> list[str]:
    return [str(band).strip() for band in (bands.split(",") if isinstance(bands, str) else bands or ())]


def target_folder(name: str, source: str, named: bool) -> Path:
    """Where the dataset goes. Another is replaced only if the user named it, or it has the same source."""
    if not name or name.startswith(".") or set(name) & set("/\\"):
        raise RsfastError(
            f"'{name}' cannot name a dataset. Give --name one with no slash and no leading dot."
        )
    target = datasets_folder() / name
    recover(target.parent)
    if target.exists() and not any((target / file).exists() for file in (MANIFEST, SAMPLES)):
        raise RsfastError(f"{target} is in the way, and is not a dataset. Move it, or give another --name.")
    if target.exists() and not named and (earlier := source_of(target)) != source:
        raise RsfastError(
            f"The dataset {name} was made from {earlier}. Give another --name, or that one to replace it."
        )
    return target


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise RsfastError(f"'{source}' does not exist. Give {SOURCES}, or one of {', '.join(CATALOGUE)}.")
    # A link to a file keeps its own name, whose suffix says what it is.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _list(path: Path) -> Listing:
    if path.is_dir() or is_archive(path):
        return list_folders(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return list_table(path)
    if path.suffix.lower() == ".beton":
        return list_beton(path)
    raise RsfastError(
        f"Cannot convert {path}. Give {SOURCES}; So2Sat's files go with `convert so2sat --source`."
    )


def _list_unlabelled(path: Path, size: int | None) -> Listing:
    """A file that is no archive is a scene, and `size` is the side of its tiles."""
    is_scene = path.is_file() and not is_archive(path)
    if is_scene and not size:
        raise RsfastError(f"Say with --size how large the tiles of {path} are to be.")
    tiles, _ = list_tiles([path], TileSize(size, None, size) if size and is_scene else None)
    start = f"{path.parent if is_scene else path}{os.sep}"
    samples = [Sample(tile.path.removeprefix(start), tile.decode, "") for tile in tiles]
    return Listing(samples, labelled=False)


def _name_of(source: Path) -> str:
    suffixes = (*ARCHIVE_SUFFIXES, source.suffix.lower()) if source.is_file() else ()
    suffix = next((each for each in suffixes if source.name.lower().endswith(each)), "")
    return source.name[: len(source.name) - len(suffix)]
