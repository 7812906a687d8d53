"""Whether a scene is like the images that a model was trained on."""

from collections.abc import Sequence

import numpy as np
from rasterio.windows import Window

from rsfast.imagery.ground import pixel_metres
from rsfast.imagery.raster import probes
from rsfast.imagery.scene import Scene
from rsfast.imagery.units import check_scaling
from rsfast.inference.mapping.cells import Block
from rsfast.models.classifier import Card

MOST_PIXEL_RATIO = 1.5
SAMPLED_PIXELS, PROBE_SIDE = 100_000, 48
DARK = 0.05  # of the range in training


def doubts_about(scene: Scene, card: Card, blocks: Sequence[Block]) -> list[str]:
    """Reasons to distrust the map. Values that are plainly in other units are refused, as in `predict`."""
    doubts = [
        _size_doubt(scene, card),
        _ground_doubt(scene, card),
        _band_doubt(scene, card),
        _value_doubt(scene, card, blocks),
    ]
    return [doubt for doubt in doubts if doubt]


def _size_doubt(scene: Scene, card: Card) -> str | None:
    if scene.grid.height >= card.size[0] and scene.grid.width >= card.size[1]:
        return None
    return (
        f"The scene is {scene.grid.height}x{scene.grid.width} px and the model takes "
        f"{card.size[0]}x{card.size[1]}, so mirror images fill the rest. A larger scene is more reliable."
    )


def _ground_doubt(scene: Scene, card: Card) -> str | None:
    found, trained = pixel_metres(scene.grid), card.pixel_metres
    if found is None:
        return "The scene has no place on the Earth, so neither has the map, and areas are in pixels only."
    if trained is None or max(found / trained, trained / found) <= MOST_PIXEL_RATIO:
        return None
    return (
        f"The scene's pixel size is {found:.3g} m, and the model was trained on {trained:.3g} m. Expect "
        "wrong classes; resample the scene with gdalwarp -tr, or train on imagery like it."
    )


def _band_doubt(scene: Scene, card: Card) -> str | None:
    """No refusal, since a saturated band looks the same."""
    if not (band := card.layout.band_taken_from_alpha(scene.bands, scene.named)):
        return None
    return (
        f"The scene seems to have transparency where the model expects band {band}. "
        "Expect wrong classes; give a scene that has that band."
    )


def _value_doubt(scene: Scene, card: Card, blocks: Sequence[Block]) -> str | None:
    sample = np.concatenate([_sample(scene, card, probe) for probe in probes(scene.grid, PROBE_SIDE)])
    if not sample.size:  # the data may lie between the probes
        sample = next(filter(len, (_sample(scene, card, block.in_scene) for block in blocks)), sample)
    if not sample.size:
        return "The scene has no data, so the map is empty. Check its nodata value and its mask."
    check_scaling(card.scaling, sample, str(scene.path))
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


def _sample(scene: Scene, card: Card, window: Window) -> np.ndarray:
    values, has_data = scene.fitted(window, card.layout)
    known = values[has_data]
    return known[:: max(1, len(known) // SAMPLED_PIXELS)]
