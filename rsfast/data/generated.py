"""Generated scenes that look aerial, for the demo, the benchmarks and the tests.

Classes share their ground and light, so colour alone does not tell them apart.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rsfast.data.parallel import try_each

CANVAS = 128  # scenes are drawn this large, then turned, cut and resized
GRASS, SOIL, TREE, WATER, ROAD = (96, 128, 70), (150, 128, 96), (44, 80, 46), (50, 88, 116), (140, 140, 138)
ROOFS = ((172, 96, 76), (205, 200, 192), (104, 104, 112))

Colour = tuple[int, ...]


class Scene:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        mix = np.asarray(Image.fromarray(random.random((4, 4), np.float32)).resize((CANVAS, CANVAS)))[
            ..., None
        ]
        self.image = Image.fromarray((mix * GRASS + (1 - mix) * SOIL).astype(np.uint8))
        self.draw = ImageDraw.Draw(self.image)

    def tint(self, colour: Colour, spread: int = 12) -> Colour:
        return tuple((colour + self.random.integers(-spread, spread + 1, 3)).tolist())

    def spots(self, fewest: int, most: int) -> list[list[float]]:
        return self.random.uniform(0, CANVAS, (self.random.integers(fewest, most + 1), 2)).tolist()

    def trees(self, fewest: int, most: int) -> None:
        for spot in self.spots(fewest, most):
            self.draw.circle(spot, self.random.uniform(2, 5), self.tint(TREE))

    def houses(self, fewest: int, most: int) -> None:
        for x, y in self.spots(fewest, most):
            width, height = self.random.uniform(4, 9, 2)
            roof = self.tint(ROOFS[self.random.integers(len(ROOFS))])
            self.draw.rectangle((x, y, x + width, y + height), roof)

    def ribbon(self, colour: Colour, width: int, bend: float) -> None:
        x = np.linspace(-8, CANVAS + 8, 24)
        y = CANVAS * self.random.uniform(0.35, 0.65) + bend * np.sin(
            x / 18 + self.random.uniform(0, math.tau)
        )
        self.draw.line(np.column_stack([x, y]).ravel().tolist(), colour, width, joint="curve")

    def photograph(self, size: int) -> Image.Image:
        turned = self.image.rotate(self.random.uniform(0, 360), Image.Resampling.BILINEAR)
        margin = math.ceil(CANVAS * (1 - math.sqrt(0.5)) / 2)  # what any turn leaves covered
        box = (margin, margin, CANVAS - margin, CANVAS - margin)
        pixels = np.asarray(turned.resize((size, size), Image.Resampling.BILINEAR, box), np.float32)
        light = self.random.uniform(0.8, 1.2) * self.random.uniform(0.94, 1.06, 3)
        grain = 5 * self.random.standard_normal((size, size, 1), np.float32)
        return Image.fromarray((pixels * light.astype(np.float32) + grain).clip(0, 255).astype(np.uint8))


def _fields(scene: Scene) -> None:
    width, height = scene.random.integers(14, 40, 2).tolist()
    for x in range(0, CANVAS, width):
        for y in range(0, CANVAS, height):
            crop = scene.tint(GRASS if scene.random.random() < 0.5 else SOIL, 24)
            scene.draw.rectangle((x, y, x + width, y + height), crop)


def _forest(scene: Scene) -> None:
    scene.trees(120, 500)


def _highway(scene: Scene) -> None:
    scene.ribbon(scene.tint(ROAD), int(scene.random.integers(7, 14)), bend=1)


def _lake(scene: Scene) -> None:
    water = scene.tint(WATER)
    for spot in scene.random.normal(CANVAS / 2, 12, (5, 2)).tolist():
        scene.draw.circle(spot, scene.random.uniform(14, 28), water)


def _river(scene: Scene) -> None:
    scene.ribbon(scene.tint(WATER), int(scene.random.integers(6, 14)), bend=scene.random.uniform(5, 14))


def _town(scene: Scene) -> None:
    scene.ribbon(scene.tint(ROAD), 3, bend=0)
    scene.houses(45, 160)


PAINTERS: dict[str, Callable[[Scene], None]] = {
    "fields": _fields,
    "forest": _forest,
    "lake": _lake,
    "town": _town,
    "river": _river,
    "highway": _highway,
}


def write_scenes(
    folder: Path, classes: int = 6, per_class: int = 60, size: int = 64, seed: int = 0, suffix: str = ".png"
) -> Path:
    """Write class folders of scenes. Classes after the sixth pair two kinds, as in `fields_forest`."""
    kinds = list(PAINTERS)
    names = kinds + [f"{first}_{second}" for at, first in enumerate(kinds) for second in kinds[at + 1 :]]
    if classes > len(names):
        raise ValueError(f"There are only {len(names)} kinds of scene.")

    def write(index: int) -> None:
        label, number = divmod(index, per_class)
        scene = Scene(np.random.default_rng([seed, label, number]))
        for kind in names[label].split("_"):
            PAINTERS[kind](scene)
        scene.trees(0, 25)
        scene.houses(0, 8)
        path = Path(folder, names[label], f"{names[label]}_{number:04d}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.photograph(size).save(path)

    list(try_each(write, range(classes * per_class)))
    return Path(folder)
