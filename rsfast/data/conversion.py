"""Decoding a listing's images once, into a dataset folder."""

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rsfast.data.dataset import FORMAT_VERSION, MANIFEST, SAMPLES, fingerprint
from rsfast.data.layout import Layout
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import PARTS, Listing, Sample
from rsfast.data.stores.beton import BetonWriter
from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import write_json

WRITERS = {"ffcv": BetonWriter}


class Converted(NamedTuple):
    payload: bytes | memoryview
    source_hash: int
    stored_hash: int
    nodata: float | None  # only if the image has such pixels


def write_dataset(
    folder: Path, listing: Listing, layout: Layout, format: str, skip_bad: bool, about: dict[str, object]
) -> None:
    """Fill `folder` with the store, the table of samples and a manifest that includes `about`."""
    count = len(listing.samples)
    hashes = np.zeros((count, 2), np.uint64)  # as decoded, as stored
    problems: dict[int, RsfastError] = {}
    nodata_examples: dict[float, str] = {}

    with closing(WRITERS[format](folder, layout, count)) as writer, progress("Converting", count) as advance:

        def convert(index: int) -> Converted:
            image = listing.samples[index].decode()
            pixels = layout.conform(image)
            untouched = pixels is image.pixels
            source_hash = _hash(image.pixels)
            return Converted(
                writer.encode(pixels, image.jpeg if untouched else None),
                source_hash,
                source_hash if untouched else _hash(pixels),
                image.nodata if image.nodata is not None and (pixels == image.nodata).any() else None,
            )

        order = writer.order(count).tolist()
        for index, result in zip(order, try_each(convert, order, layout.image_bytes), strict=True):
            advance(1)
            if isinstance(result, RsfastError):
                problems[index] = result
                continue
            writer.add(index, result.payload)
            hashes[index] = result.source_hash, result.stored_hash
            if result.nodata is not None:
                nodata_examples.setdefault(result.nodata, listing.samples[index].path)

        _report(problems, listing.samples, skip_bad)
        kept = [index for index in range(count) if index not in problems]
        samples = [listing.samples[index] for index in kept]
        classes = listing.classes or _classes(samples)
        table = {
            "labels": _numbered([sample.label for sample in samples], classes),
            "hashes": hashes[kept, 0],
            "parts": _numbered([sample.part for sample in samples], PARTS),
            "groups": _numbered(
                [sample.group for sample in samples], sorted({s.group for s in samples} - {""})
            ),
        }
        writer.finish(table["labels"])

    np.savez(folder / SAMPLES, allow_pickle=False, **table)
    meaning = {
        "classes": classes,
        "bands": layout.bands,
        "source_bands": layout.source_bands,
        "shape": layout.shape,
        "dtype": layout.dtype,
        "nodata": _only_nodata(nodata_examples),
    }
    content = [json.dumps(meaning).encode(), hashes[kept, 1], *table.values()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "format": format,
        **about,
        **meaning,
        "content_hash": xxhash.xxh3_128_hexdigest(b"".join(map(bytes, content))),
        "files": {path.name: fingerprint(path) for path in sorted(folder.iterdir())},
        "skipped": [listing.samples[index].path for index in sorted(problems)],
        "paths": [sample.path for sample in samples],
    }
    write_json(folder / MANIFEST, manifest)


def _hash(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed=pixels.shape[1])


def _report(problems: dict[int, RsfastError], samples: Sequence[Sample], skip_bad: bool) -> None:
    if not problems:
        return
    lines = "".join(f"\n  {samples[index].path}: {problems[index]}" for index in sorted(problems))
    summary = f"{len(problems)} of {len(samples)} images cannot be used:{lines}"
    if not skip_bad:
        raise RsfastError(f"{summary}\nMend or remove them, or go on without them with --skip-bad.")
    note(f"{summary}\nThey were left out.")


def _classes(samples: Sequence[Sample]) -> tuple[str, ...]:
    classes = tuple(sorted({sample.label for sample in samples}))
    if len(classes) < 2:
        raise RsfastError(f"A dataset needs usable images of two or more classes; found {len(classes)}.")
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(name.strip().casefold(), name)) != name:
            raise RsfastError(
                f"The classes '{other}' and '{name}' look like one. Spell them alike, or apart."
            )
    return classes


def _numbered(values: Sequence[str], names: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(value, -1) for value in values], np.int64)


def _only_nodata(examples: dict[float, str]) -> float | None:
    if len(examples) > 1:
        found = ", ".join(f"{value:g} in {path}" for value, path in examples.items())
        raise RsfastError(f"The images use different nodata values ({found}). Save them all with one.")
    return next(iter(examples), None)
