"""The scenes that chips are cut from, and the side of a chip in each."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from rasterio.windows import Window

from rsfast.data.sources.files import composed
from rsfast.imagery.ground import Grid, is_georeferenced, pixel_metres, side_on_the_same_ground
from rsfast.imagery.image import Image
from rsfast.imagery.limits import check_image_size
from rsfast.imagery.scene import Scene
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

MOST_OPEN_FILES = 64


class ChipScene(NamedTuple):
    open: Callable[[], Scene]
    name: str
    grid: Grid
    side: int  # of a chip, in this scene's pixels

    def window(self, column: int, row: int) -> Window:
        return Window(column, row, self.side, self.side)

    def chip(self, column: int, row: int) -> Image:
        return self.open().read(self.window(column, row))


def survey_scenes(paths: Sequence[Path], size: int) -> list[ChipScene]:
    """In every scene, a chip covers as much ground as `size` pixels do in the first."""
    folder, opened = commonpath([path.parent for path in paths]), lru_cache(MOST_OPEN_FILES)(Scene)
    scenes: list[ChipScene] = []
    for path in paths:
        if not is_georeferenced(grid := opened(path).grid):
            raise RsfastError(
                f"{path} is not georeferenced. Give it a CRS and a transform, as with `gdal_edit -a_srs` "
                "or `gdalwarp`."
            )
        side = (
            side_on_the_same_ground(size, pixel_metres(scenes[0].grid), pixel_metres(grid))
            if scenes
            else size
        )
        check_image_size(side, side, len(opened(path).bands))
        scenes.append(
            ChipScene(partial(opened, path), composed(path.relative_to(folder).as_posix()), grid, side)
        )
    if others := [scene for scene in scenes if scene.side != size]:
        note(
            f"{len(others)} scene(s) are resampled to the {pixel_metres(scenes[0].grid):.3g} m pixels of the "
            f"first, such as {others[0].name} from {pixel_metres(others[0].grid):.3g} m."
        )
    return scenes
