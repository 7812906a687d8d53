"""From stored pixels to a model's input, by the fastest route that the device has."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.chain import UNITS, Chain
from rsfast.augment.parameters import draw
from rsfast.augment.routes import checked_route, fastest_route, kernels_of
from rsfast.imagery.bands import RGB
from rsfast.imagery.fitting import Layout
from rsfast.imagery.units import Scaling
from rsfast.kernels import columns
from rsfast.kernels.raw_batch import RawBatch

TRIAL_IMAGES = 2

_scale_checked: set[object] = set()


class Augmenter:
    """Applies rows of a parameter table to raw batches. On CUDA a call can be captured in a graph."""

    def __init__(
        self,
        chain: Chain,
        shape: tuple[int, int, int],
        bands: tuple[str, ...],
        scaling: Scaling,
        device: torch.device,
        route: str | None = None,
    ) -> None:
        self.route = route or fastest_route(device)
        self._kernels = kernels_of(self.route)
        self._shape = tuple(shape)
        self._crop_size = chain.output_size(*shape[:2]) if chain.crop else None
        self._rgb = tuple(bands) == RGB
        self._low, self._gain = _low_and_gain(scaling, device)
        if not len(bands) == len(self._low) == shape[2]:
            raise ValueError(f"The bands {bands} and {scaling} do not both fit images of shape {shape}.")

    def __call__(self, raw: RawBatch, table: Tensor) -> Tensor:
        """A fresh batch: NCHW float32 in 0..1, with channels_last strides."""
        # The kernels do not check bounds.
        if tuple(raw.shape) != self._shape:
            raise ValueError(f"Expected images of shape {self._shape}, not {raw.shape}.")
        if table.shape != (len(raw.offsets), columns.COUNT) or table.dtype != torch.float32:
            raise ValueError(f"Expected a float32 row for each of {len(raw.offsets)} images: {table.shape}.")
        images = self._kernels.augment(
            _dense(raw), table.contiguous(), self._low, self._gain, self._crop_size, self._rgb
        )
        return images.permute(0, 3, 1, 2)


def checked_augmenter(chain: Chain, layout: Layout, scaling: Scaling, device: torch.device) -> Augmenter:
    """Tried first on noise in this layout, with every unit that the chain has firing."""
    by_route = partial(Augmenter, chain, layout.shape, layout.bands, scaling, device)
    firing = replace(chain, **{unit: 1.0 for unit in UNITS if getattr(chain, unit)})  # type: ignore[arg-type]
    # Greying hides what was done to the colours, so the second trial goes without.
    tables = [
        draw(each, (0,), 1, TRIAL_IMAGES, layout.shape)[0] for each in (firing, replace(firing, grayscale=0))
    ]
    noise = np.random.default_rng(0).uniform(scaling.low, scaling.high, (TRIAL_IMAGES, *layout.shape))
    raw = RawBatch.of(torch.from_numpy(noise.astype(layout.dtype)).to(device))

    def images_by(route: str) -> Tensor:
        return torch.cat([by_route(route)(raw, torch.from_numpy(table).to(device)) for table in tables])

    return by_route(checked_route(images_by, device))


def scaled(raw: RawBatch, scaling: Scaling, route: str | None = None) -> Tensor:
    """What an `Augmenter` gives when no gate fires: the input for evaluation and prediction."""
    device = raw.buffer.device
    low, gain = _low_and_gain(scaling, device)
    if len(low) != raw.shape[2]:
        raise ValueError(f"{scaling} does not fit images of shape {raw.shape}.")
    if not route and (kind := (raw.shape, raw.buffer.dtype, device)) not in _scale_checked:
        checked_route(partial(scaled, raw._replace(offsets=raw.offsets[:TRIAL_IMAGES]), scaling), device)
        _scale_checked.add(kind)
    return kernels_of(route or fastest_route(device)).scale(_dense(raw), low, gain).permute(0, 3, 1, 2)


@cache
def _low_and_gain(scaling: Scaling, device: torch.device) -> tuple[Tensor, Tensor]:
    """Uploaded once and never freed: a captured graph keeps reading these addresses."""
    low, high = torch.tensor([scaling.low, scaling.high], dtype=torch.float64)
    return low.float().to(device), (1 / (high - low)).float().to(device)


def _dense(raw: RawBatch) -> RawBatch:
    return raw._replace(buffer=raw.buffer.contiguous(), offsets=raw.offsets.contiguous())
