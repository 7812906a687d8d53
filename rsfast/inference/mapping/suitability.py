"""Whether a scene is like the images that a model was trained on."""

from collections.abc import Sequence

import numpy as np

from rsfast.imagery.ground import pixel_metres, side_on_the_same_ground
from rsfast.imagery.raster import probes
from rsfast.imagery.scene import Scene
from rsfast.inference.mapping.cells import Block
from rsfast.models.classifier import Card
from rsfast.runtime.errors import RsfastError

MOST_COARSER, MOST_FINER = 4, 32  # beyond these a window holds too few pixels to mean much, or too many
SAMPLED_PIXELS, PROBE_SIDE = 100_000, 48
DARK = 0.05  # of the range in training


def doubts_about(scene: Scene, card: Card, blocks: Sequence[Block]) -> list[str]:
    """Reasons to distrust the map. Values that are plainly in other units are refused, as in `predict`."""
    doubts = [
        _size_doubt(scene, card),
        _ground_doubt(scene),
        _value_doubt(scene, card, blocks),
    ]
    return [doubt for doubt in doubts if doubt]


def window_size(scene: Scene, card: Card) -> tuple[int, int]:
    """In the scene's pixels, for as much ground as one of the model's images."""
    found, trained = pixel_metres(scene.grid), card.pixel_metres
    if found and trained and not 1 / MOST_FINER <= found / trained <= MOST_COARSER:
        raise RsfastError(
            f"{scene.path} has pixels of {found:.3g} m, and the model was trained on {trained:.3g} m. "
            "Train on imagery like it, or resample it with gdalwarp -tr."
        )
    return side_on_the_same_ground(card.size[0], trained, found), side_on_the_same_ground(
        card.size[1], trained, found
    )


def _size_doubt(scene: Scene, card: Card) -> str | None:
    height, width = window_size(scene, card)
    if scene.grid.height >= height and scene.grid.width >= width:
        return None
    return (
        f"The scene is {scene.grid.height}x{scene.grid.width} px and the model takes "
        f"{height}x{width}, so mirror images fill the rest. A larger scene is more reliable."
    )


def _ground_doubt(scene: Scene) -> str | None:
    if pixel_metres(scene.grid) is None:
        return "The scene has no place on the Earth, so neither has the map, and areas are in pixels only."
    return None


def _value_doubt(scene: Scene, card: Card, blocks: Sequence[Block]) -> str | None:
    sample = scene.checked_sample(probes(scene.grid, PROBE_SIDE), card.layout)
    if not sample.size:  # the data may lie between the probes
        sample = next(
            filter(len, (scene.checked_sample([block.in_scene], card.layout) for block in blocks)), sample
        )
    if not sample.size:
        return "The scene has no data, so the map is empty. Check its nodata value and its mask."
    sample = sample[:: max(1, len(sample) // SAMPLED_PIXELS)]
    low, high = np.array([card.scaling.low, card.scaling.high])
    least, middle, most = np.percentile(np.nan_to_num(sample).astype(np.float64), (1, 50, 99), axis=0)
    clipped = (middle < low) | (middle > high)
    if not clipped.any() and (most > low + DARK * (high - low)).any():
        return None
    band = clipped.argmax()
    return (
        f"The scene's value range is far from the model's: band {card.bands[band]} runs from "
        f"{least[band]:g} to {most[band]:g}, and in training from {low[band]:g} to {high[band]:g}. "
        "Expect wrong classes; check its units, offset and processing level."
    )
