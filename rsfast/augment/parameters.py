"""All of a chain's randomness, drawn ahead into a table. Applying a table is deterministic."""

from math import log

import numpy as np
import torch
from numpy.typing import NDArray

from rsfast.augment.chain import UNITS, Chain
from rsfast.kernels import columns

CROP_ATTEMPTS = 10  # as in torchvision

Columns = dict[int, NDArray[np.generic]]


def draw(
    chain: Chain, key: tuple[int, ...], steps: int, batch_size: int, shape: tuple[int, int, int]
) -> NDArray[np.float32]:
    """The table [steps, batch_size, columns.COUNT], a pure function of the arguments.

    Closed gates consume their random numbers too, so changing one unit leaves the others' draws alone.
    """
    # Seeding ignores trailing zeros; the length keeps (1,) and (1, 0) apart.
    rng = np.random.default_rng([len(key), *key])
    size = steps, batch_size
    gate_size = size if chain.per_image else (steps, 1)
    fires = {unit: rng.random(gate_size) < chain.probability(unit) for unit in UNITS}

    def within(limit: float, unit: str) -> NDArray[np.float64]:
        return rng.uniform(-limit, limit, size) * fires[unit]

    angle = np.radians(within(chain.degrees, "rotation"))
    box_rng, crop_rng = rng.spawn(2)
    values: Columns = {
        columns.BRIGHTNESS: 1 + within(chain.brightness, "jitter"),
        columns.CONTRAST: 1 + within(chain.contrast, "jitter"),
        columns.SATURATION: 1 + within(chain.saturation, "jitter"),
        columns.HUE: within(chain.hue, "jitter"),
        columns.HORIZONTAL_FLIP: fires["horizontal_flip"],
        columns.VERTICAL_FLIP: fires["vertical_flip"],
        columns.COS: np.cos(angle),
        columns.SIN: np.sin(angle),
        columns.GRAYSCALE: fires["grayscale"],
        columns.AUTO_CONTRAST: fires["auto_contrast"],
        columns.BLUR_SIGMA: rng.uniform(*chain.blur_sigma, size) * fires["blur"],
        **_boxes(chain, box_rng, np.broadcast_to(fires["cutmix"], size), *chain.output_size(*shape[:2])),
        **_crops(chain, crop_rng, size, *shape[:2]),
    }
    table = np.empty((*size, columns.COUNT), np.float32)
    for column in range(columns.COUNT):
        table[..., column] = values[column]
    return table


def mixed_targets(targets: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The targets [batch, classes] after CutMix."""
    return targets.lerp(targets.roll(1, 0), table[:, columns.BOX_SHARE, None])


def _boxes(
    chain: Chain, rng: np.random.Generator, fires: NDArray[np.bool_], height: int, width: int
) -> Columns:
    """CutMix boxes, centred anywhere and clipped to the image."""
    y, x = rng.integers(height, size=fires.shape), rng.integers(width, size=fires.shape)
    half_side = np.sqrt(rng.beta(chain.cutmix_alpha, chain.cutmix_alpha, fires.shape)) / 2
    half_height, half_width = np.floor(half_side * height), np.floor(half_side * width)
    top, bottom = np.maximum(y - half_height, 0) * fires, np.minimum(y + half_height, height) * fires
    left, right = np.maximum(x - half_width, 0) * fires, np.minimum(x + half_width, width) * fires
    return {
        columns.BOX_TOP: top,
        columns.BOX_LEFT: left,
        columns.BOX_BOTTOM: bottom,
        columns.BOX_RIGHT: right,
        columns.BOX_SHARE: (bottom - top) * (right - left) / (height * width),
    }


def _crops(chain: Chain, rng: np.random.Generator, size: tuple[int, int], height: int, width: int) -> Columns:
    """Crop windows: the first attempt that fits, or else the whole image."""
    heights, widths = np.full(size, height), np.full(size, width)
    pending = np.full(size, True)
    for _ in range(CROP_ATTEMPTS if chain.crop else 0):
        area = rng.uniform(*chain.crop_area, size) * height * width
        ratio = np.exp(rng.uniform(log(chain.crop_ratio[0]), log(chain.crop_ratio[1]), size))
        tall, wide = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
        fits = pending & (tall >= 1) & (tall <= height) & (wide >= 1) & (wide <= width)
        heights[fits], widths[fits] = tall[fits], wide[fits]
        pending &= ~fits
    return {
        columns.CROP_TOP: rng.integers(height - heights + 1),
        columns.CROP_LEFT: rng.integers(width - widths + 1),
        columns.CROP_HEIGHT: heights,
        columns.CROP_WIDTH: widths,
    }
