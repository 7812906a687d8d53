"""From stored pixels to a model's input, by the fastest route that the device has."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from rsfast.augment import columns
from rsfast.augment.chain import Chain
from rsfast.data.decoding import RGB
from rsfast.data.raw import RawBatch
from rsfast.data.scaling import Scaling
from rsfast.runtime.device import triton_obstacle

# Each module has the reference's `scale` and `augment`. Numba and Triton are slow to import, so they wait.
ROUTES = {"reference": "reference", "numba": "numba_kernels", "triton": "triton_kernels"}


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
        self._kernels = _kernels(self.route)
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


def scaled(raw: RawBatch, scaling: Scaling, route: str | None = None) -> Tensor:
    """What an `Augmenter` gives when no gate fires: the input for evaluation and prediction."""
    device = raw.buffer.device
    low, gain = _low_and_gain(scaling, device)
    if len(low) != raw.shape[2]:
        raise ValueError(f"{scaling} does not fit images of shape {raw.shape}.")
    return _kernels(route or fastest_route(device)).scale(_dense(raw), low, gain).permute(0, 3, 1, 2)


def fastest_route(device: torch.device) -> str:
    if device.type == "cpu":
        return "numba"
    return "triton" if device.type == "cuda" and not triton_obstacle() else "reference"


def _kernels(route: str) -> ModuleType:
    return import_module(f"rsfast.augment.{ROUTES[route]}")


@cache
def _low_and_gain(scaling: Scaling, device: torch.device) -> tuple[Tensor, Tensor]:
    """Uploaded once and never freed: a captured graph keeps reading these addresses."""
    low, high = torch.tensor([scaling.low, scaling.high], dtype=torch.float64)
    return low.to(device, torch.float32), (1 / (high - low)).to(device, torch.float32)


def _dense(raw: RawBatch) -> RawBatch:
    return raw._replace(buffer=raw.buffer.contiguous(), offsets=raw.offsets.contiguous())
