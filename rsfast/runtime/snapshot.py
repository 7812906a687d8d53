"""Undoing a trial call, and comparing what two such calls did."""

import torch
from torch import Tensor

# Some kernels add in any order, and Adam magnifies that noise where a gradient is next to zero.
MOST_DIFFERENCE, MOST_DIFFERING = 0.05, 0.1


class Snapshot:
    """The values of some tensors on a device, and the state of its random numbers."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._pairs = [(each.detach(), each.detach().clone()) for each in tensors]
        self._device, self._backend = device, torch.get_device_module(device)
        self._random_state = (
            torch.get_rng_state() if device.type == "cpu" else self._backend.get_rng_state(device)
        )

    def restore(self) -> None:
        """In place, since a graph knows tensors by their addresses."""
        for tensor, earlier in self._pairs:
            tensor.copy_(earlier)
        if self._device.type == "cpu":
            torch.set_rng_state(self._random_state)
        else:
            self._backend.set_rng_state(self._random_state, self._device)

    def distances(self) -> Tensor:
        """How far each tensor has moved."""
        moves = [(tensor - earlier).float().norm() for tensor, earlier in self._pairs]
        return torch.stack(moves) if moves else torch.empty(0)


def moved_alike(found: Tensor, expected: Tensor) -> bool:
    differing = ~torch.isclose(found, expected, rtol=MOST_DIFFERENCE, atol=0)
    return int(differing.sum()) <= MOST_DIFFERING * len(expected) and bool(found.isfinite().all())
