"""Tiles without labels, from folders, archives, scenes and converted datasets."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rsfast.data.dataset import Dataset, is_dataset, open_dataset
from rsfast.data.images import MOST_TILE_SHRINKING, ImageFile, find_images
from rsfast.data.sources.files import is_archive
from rsfast.imagery.bands import unnamed_bands
from rsfast.imagery.ground import pixel_metres, side_on_the_same_ground
from rsfast.imagery.image import Image, valid
from rsfast.runtime.errors import RsfastError

if TYPE_CHECKING:
    from rsfast.imagery.scene import Scene

Source = Dataset | str | Path

MOST_OPEN_SCENES = 64
LEAST_SCENE_BYTES = 4  # for each pixel of a tile; smaller files in a folder are not looked into


class TileSize(NamedTuple):
    """What a tile covers: `side` pixels of `metres` where that is known, and otherwise `source_side`."""

    side: int
    metres: float | None
    source_side: int

    def side_in(self, metres: float | None) -> int:
        known = metres and self.metres
        return side_on_the_same_ground(self.side, self.metres, metres) if known else self.source_side


class Tile(NamedTuple):
    path: str
    decode: Callable[[], Image]
    origin: tuple[Dataset, int] | None = None  # if it has been converted


class Tiles(NamedTuple):
    """Made on demand, since a scene may hold many millions."""

    size: int
    at: Callable[[int], Tile]


def list_tiles(sources: Sequence[Source], size: TileSize | None, most: int = 0) -> tuple[list[Tile], int]:
    """All, or a repeatable sample of `most`; and how many there are. Without a `size`, no file is cut up."""
    parts = [part for source in sources for part in _tiles_of(source, size)]
    ends = np.cumsum([part.size for part in parts])
    total = int(ends[-1])
    chosen = np.sort(np.random.default_rng(0).choice(total, min(total, most or total), replace=False))
    owners = np.searchsorted(ends, chosen, side="right")
    places = zip(owners.tolist(), (chosen - np.append(0, ends)[owners]).tolist(), strict=True)
    return [parts[owner].at(place) for owner, place in places], total


def _tiles_of(source: Source, size: TileSize | None) -> list[Tiles]:
    if isinstance(source, Dataset) or is_dataset(source):
        return [stored_tiles(open_dataset(source))]
    path, opened = Path(source).expanduser().absolute(), lru_cache(MOST_OPEN_SCENES)(_open_scene)
    is_alone, files, scenes = path.is_file() and not is_archive(path), [], []
    for file in find_images([path]):
        windows = None
        if size and (is_alone or _bytes_of(file) > LEAST_SCENE_BYTES * size.source_side**2):
            windows = _windows(Path(file.name), size, 2 if is_alone else MOST_TILE_SHRINKING, opened)
        if windows:
            scenes.append(windows)
        else:
            files.append(file)
    return [Tiles(len(files), lambda index: Tile(files[index].name, files[index].decode)), *scenes]


def _bytes_of(file: ImageFile) -> int:
    return path.stat().st_size if (path := Path(file.name)).is_file() else 0


def stored_tiles(data: Dataset) -> Tiles:
    named = data.bands != unnamed_bands(len(data.bands))

    def decode(index: int) -> Image:
        values = data[index][0]
        return Image(values, data.bands, named, valid(values, data.nodata), data.nodata, data.units)

    return Tiles(len(data), lambda at: Tile(f"{data.name}:{data.paths[at]}", partial(decode, at), (data, at)))


def _windows(path: Path, size: TileSize, least_tiles: int, opened: Callable[[Path], "Scene"]) -> Tiles | None:
    """A scene's whole tiles, row by row. None if it is fewer than `least_tiles` long, or cannot be opened."""
    from rasterio.windows import Window

    try:
        grid = opened(path).grid
    except RsfastError:
        return None  # decoding it gives the reason
    side = size.side_in(pixel_metres(grid))
    counts = grid.height // side, grid.width // side
    if max(grid.height, grid.width) < least_tiles * side or not min(counts):
        return None

    def at(index: int) -> Tile:
        row, column = (side * each for each in divmod(index, counts[1]))
        return Tile(f"{path}/x{column}_y{row}", lambda: opened(path).read(Window(column, row, side, side)))

    return Tiles(math.prod(counts), at)


def _open_scene(path: Path) -> "Scene":
    from rsfast.imagery.scene import Scene  # folders of tiles do without rasterio

    return Scene(path)
