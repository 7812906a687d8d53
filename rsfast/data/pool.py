"""Unlabelled tiles, fitted to a dataset or a model and held on disk for as long as a job needs them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from rsfast.data.dataset import Dataset
from rsfast.data.footprints import footprints_of, near_any
from rsfast.data.images import MOST_TILE_SHRINKING
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import name_problems
from rsfast.data.sources.tiles import Source, Tile, TileSize, list_tiles
from rsfast.data.survey import MOST_NAMED
from rsfast.imagery.bands import GREY
from rsfast.imagery.fitting import Layout, fit
from rsfast.imagery.ground import Grid, pixel_metres
from rsfast.imagery.image import Image, pixel_hash
from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import home

MOST_TILES = 30_000
LEAST_DATA = 0.5  # of a tile's pixels


@dataclass(frozen=True, eq=False)
class Pool:
    tiles: list[Tile]
    pixels: np.ndarray  # NHWC, mapped from a file that has no name, and so is never left behind
    hashes: np.ndarray  # as a dataset has them, like the next two
    stored_hashes: np.ndarray
    footprints: np.ndarray

    def is_among(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(self.hashes, hashes) | np.isin(self.stored_hashes, hashes)


def read_pool(sources: Sequence[Source], layout: Layout, size: TileSize, most: int = MOST_TILES) -> Pool:
    """Each different tile once. Tiles that are mostly nodata are left out, as are a few unusable ones."""
    tiles, total = list_tiles(sources, size, most)
    if total > len(tiles):
        note(f"Taking a random {len(tiles):,} of the {total:,} unlabelled tiles.")
    home().mkdir(parents=True, exist_ok=True)
    found: dict[int, tuple[Tile, int, Grid | None]] = {}
    problems = {}
    with tempfile.TemporaryFile(dir=home()) as file, progress("Reading tiles", len(tiles)) as advance:
        results = try_each(lambda tile: _fitted(tile, layout, size), tiles, layout.image_bytes)
        for tile, result in zip(tiles, results, strict=True):
            advance(1)
            if isinstance(result, RsfastError):
                problems[tile.path] = result
            elif result and (stored_hash := pixel_hash(result[0])) not in found:
                file.write(result[0].data)
                found[stored_hash] = tile, *result[1:]
        _check(problems, len(tiles), len(found))
        file.flush()
        pixels = np.memmap(file, layout.dtype, "r", shape=(len(found), *layout.shape))
    kept, hashes, grids = zip(*found.values(), strict=True)
    footprints = footprints_of(grids)
    for place, tile in enumerate(kept):
        if tile.origin and (known := tile.origin[0].footprints) is not None:
            footprints[place] = known[tile.origin[1]]
    return Pool(list(kept), pixels, np.array(hashes, np.uint64), np.array(list(found), np.uint64), footprints)


def _fitted(tile: Tile, layout: Layout, size: TileSize) -> tuple[np.ndarray, int, Grid | None] | None:
    """The pixels, the hash of the image as it was decoded, and its grid."""
    image = tile.decode()
    if image.bands == GREY and len(layout.bands) > 1:
        raise RsfastError(f"has one band, and the labelled images have {len(layout.bands)}.")
    if tile.origin:
        data, index = tile.origin
        if (data.bands, data.source_bands) == (layout.bands, layout.source_bands):
            layout = replace(layout, source_bands=layout.bands)  # the choice of bands has been made
    elif _is_scene(image, size):
        raise RsfastError("is far larger than a tile. To have it cut up, give it as a file of its own.")
    values, has_data, _ = fit(image, layout)
    if has_data.mean() < LEAST_DATA:
        return None
    source_hash = int(data.hashes[index]) if tile.origin else pixel_hash(image.identifying_values)
    return values, source_hash, image.grid


def _is_scene(image: Image, size: TileSize) -> bool:
    side = max(image.values.shape[:2]) / MOST_TILE_SHRINKING
    return side > size.source_side and side > size.side_in(image.grid and pixel_metres(image.grid))


def _check(problems: dict[str, RsfastError], total: int, usable: int) -> None:
    if problems:
        report = name_problems(dict(islice(problems.items(), MOST_NAMED)), total, len(problems))
        if len(problems) >= usable:
            raise RsfastError(f"{report}\nGive unlabelled images of the same kind as the labelled ones.")
        note(f"{report}\nThey were left out.")
    if not usable:
        raise RsfastError("Every unlabelled tile is mostly nodata. Check the source and its nodata value.")


def new_to(data: Dataset, pool: Pool, held_out: np.ndarray) -> np.ndarray:
    """The pool's tiles that `data` lacks, and that keep clear of the ground of its `held_out` images."""
    sources = {tile.origin[0].path: tile.origin[0] for tile in pool.tiles if tile.origin}.values()
    if data.pixel_metres and (
        np.isfinite(pool.footprints).any() or any(each.pixel_metres for each in sources)
    ):
        for each in data, *sources:
            if each.pixel_metres and each.footprints is None:
                raise RsfastError(
                    f"'{each.name}' does not record where its tiles lie, so unlabelled tiles on the test "
                    "ground cannot be left out. Convert it again."
                )
    barred = pool.is_among(np.append(data.hashes, data.stored_hashes))
    if data.footprints is not None:
        barred |= near_any(pool.footprints, data.footprints[held_out])
    return np.flatnonzero(~barred)
