"""Decoding a listing's images once, into a dataset folder."""

import json
import math
from collections.abc import Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rsfast.data.catalogue import USUAL_TRAIN_RATIO, Entry
from rsfast.data.dataset import FORMAT_VERSION, SAMPLES, Dataset, fingerprint, write_manifest
from rsfast.data.footprints import footprints_of
from rsfast.data.labels import class_names
from rsfast.data.neighbours import relate_tiles
from rsfast.data.parallel import try_each
from rsfast.data.publishing import publishing
from rsfast.data.sources.listing import PARTS, Listing, Sample, name_problems
from rsfast.data.stores.beton import BetonWriter
from rsfast.data.stores.shards import ShardWriter
from rsfast.data.survey import choose_layout
from rsfast.imagery.fitting import Layout, fit
from rsfast.imagery.ground import Grid, pixel_metres, typical_metres
from rsfast.imagery.image import pixel_hash
from rsfast.imagery.units import Units
from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError

Writer = BetonWriter | ShardWriter

DEFAULT_FORMAT = "ffcv"
WRITERS: dict[str, type[Writer]] = {"ffcv": BetonWriter, "dali": ShardWriter}
MEASURED_IMAGES = 50  # for the pixel size, which takes longer to find than a small image does to decode


class Converted(NamedTuple):
    payload: bytes | memoryview
    source_hash: int
    stored_hash: int
    checksum: int  # of the payload
    has_gaps: bool
    grid: Grid | None
    source_side: int


class Stored(NamedTuple):
    """What came of the usable samples, in the listing's order."""

    samples: list[Sample]
    source_hashes: np.ndarray
    stored_hashes: np.ndarray
    checksums: np.ndarray
    grids: list[Grid | None]
    nodata: float | None
    pixel_metres: float | None
    source_side: int  # the usual longer side before resizing
    skipped: list[str]


def convert_listing(
    listing: Listing,
    target: Path,
    *,
    size: int | None = None,
    bands: Sequence[str] = (),
    format: str = DEFAULT_FORMAT,
    skip_bad: bool = False,
    source: str = "",
    entry: Entry | None = None,
) -> Dataset:
    """Write the dataset folder `target`, whole or not at all."""
    class_names([sample.label for sample in listing.samples])  # a mistake in these is found before the work
    layout = choose_layout(listing.samples, size, bands, entry)
    replaces = target.exists()
    with publishing(target) as folder:
        with closing(WRITERS[format](folder, layout, len(listing.samples))) as writer:
            stored = _store(listing.samples, layout, writer, skip_bad)
            classes = listing.classes or class_names([sample.label for sample in stored.samples])
            classes = classes if listing.labelled else ()
            table = _table(stored, classes)
            if listing.labelled and not entry:  # a published dataset keeps its published kind of split
                table |= relate_tiles(stored.grids, table["groups"])
            writer.finish(table["labels"])
        np.savez(
            folder / SAMPLES,
            allow_pickle=False,
            **table,
            stored_hashes=stored.stored_hashes,
            checksums=stored.checksums,
            footprints=footprints_of(stored.grids),
        )

        meaning = {
            "classes": classes,
            "bands": layout.bands,
            "source_bands": layout.source_bands,
            "shape": layout.shape,
            "dtype": layout.dtype,
            "nodata": stored.nodata,
        }
        declared = {"units": layout.units} if layout.units != Units() else {}
        content = [json.dumps(meaning | declared).encode(), stored.stored_hashes, *table.values()]
        manifest = {
            "format_version": FORMAT_VERSION,
            "format": format,
            "source": source,
            "default_train_ratio": entry.train_ratio if entry else USUAL_TRAIN_RATIO,
            **meaning,
            "units": layout.units,
            "pixel_metres": stored.pixel_metres,
            "source_side": stored.source_side,
            "content_hash": xxhash.xxh3_128_hexdigest(b"".join(map(bytes, content))),
            "files": {path.name: fingerprint(path) for path in sorted(folder.iterdir())},
            "skipped": [*listing.skipped, *stored.skipped],
            "paths": [sample.path for sample in stored.samples],
        }
        write_manifest(folder, manifest)
    if replaces:
        note(f"Replaced the earlier dataset named {target.name}.")
    if len(classes) == 1:
        note(
            f"'{classes[0]}' is the only class. That will do for `update` and `evaluate`; training takes two."
        )
    return Dataset(target)


def _store(samples: Sequence[Sample], layout: Layout, writer: Writer, skip_bad: bool) -> Stored:
    def convert(index: int) -> Converted:
        image = samples[index].decode()
        pixels, _, has_gaps = fit(image, layout, trusted=image.values.dtype == layout.dtype)
        source, stored_hash = image.identifying_values, pixel_hash(pixels)
        payload = writer.encode(pixels, image.jpeg if pixels is image.values else None)
        return Converted(
            payload,
            stored_hash if source is pixels else pixel_hash(source),
            stored_hash,
            writer.checksum(payload, stored_hash),
            has_gaps,
            image.grid,
            max(image.values.shape[:2]),
        )

    hashes = np.zeros((3, len(samples)), np.uint64)
    usable, sides = np.ones(len(samples), bool), np.zeros(len(samples), int)
    problems: dict[str, RsfastError] = {}
    grids: list[Grid | None] = [None] * len(samples)
    has_gaps = False
    sizes: list[float | None] = []
    measure_every = math.ceil(len(samples) / MEASURED_IMAGES)
    order = writer.order(len(samples)).tolist()
    with progress("Converting", len(samples)) as advance:
        for index, result in zip(order, try_each(convert, order, layout.image_bytes), strict=True):
            advance(1)
            if isinstance(result, RsfastError):
                usable[index], problems[samples[index].path] = False, result
                continue
            writer.add(index, result.payload)
            hashes[:, index] = result.source_hash, result.stored_hash, result.checksum
            grids[index], sides[index] = result.grid, result.source_side
            has_gaps = has_gaps or result.has_gaps
            if index % measure_every == 0:
                sizes.append(_stored_metres(result.grid, layout))

    if problems:
        report = name_problems(problems, len(samples))
        if not skip_bad or not usable.any():
            raise RsfastError(f"{report}\nMend or remove them, or go on without them with --skip-bad.")
        note(f"{report}\nThey were left out.")
    source_hashes, stored_hashes, checksums = hashes[:, usable]
    kept, grids = list(compress(samples, usable)), list(compress(grids, usable))
    nodata = layout.gap if has_gaps and not math.isnan(layout.gap or 0) else None
    metres, side = typical_metres(sizes), int(np.median(sides[usable]))
    return Stored(
        kept, source_hashes, stored_hashes, checksums, grids, nodata, metres, side, sorted(problems)
    )


def _stored_metres(grid: Grid | None, layout: Layout) -> float | None:
    if grid is None or (metres := pixel_metres(grid)) is None:
        return None
    return metres * math.sqrt(grid.width * grid.height / math.prod(layout.size))


def _table(stored: Stored, classes: Sequence[str]) -> dict[str, np.ndarray]:
    _, _, labels, parts, groups = zip(*stored.samples, strict=True)
    sites = [" ".join(group.casefold().split()) for group in groups]
    return {
        "labels": _numbered(labels, classes),
        "hashes": stored.source_hashes,
        "parts": _numbered(parts, PARTS),
        "groups": _numbered(sites, sorted(set(sites) - {""})),
    }


def _numbered(values: Sequence[str], names: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(value, -1) for value in values], np.int64)
