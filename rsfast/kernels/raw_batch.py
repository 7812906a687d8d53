"""What every loader delivers and the augmentation kernels read."""

from typing import NamedTuple

import torch


class RawBatch(NamedTuple):
    """Stored pixels, left where they lie: image i is the HWC block at `buffer[offsets[i]:]`.

    The buffer may be a whole dataset (a memory map, or its copy on the GPU), so gathering costs no
    pass of its own.
    """

    buffer: torch.Tensor  # one dimension; uint8, uint16, int16 or float32
    offsets: torch.Tensor  # int64, in elements, on the buffer's device
    shape: tuple[int, int, int]  # height, width, bands

    @classmethod
    def of(cls, pixels_nhwc: torch.Tensor) -> "RawBatch":
        count, height, width, bands = pixels_nhwc.shape
        offsets = torch.arange(count, device=pixels_nhwc.device) * (height * width * bands)
        return cls(pixels_nhwc.contiguous().view(-1), offsets, (height, width, bands))

    def gather(self) -> torch.Tensor:
        """A fresh NHWC copy of the pixels."""
        height, width, bands = self.shape
        # Indexing kernels lack uint16, and a copy does not care about the sign.
        buffer = self.buffer.view(torch.int16) if self.buffer.dtype == torch.uint16 else self.buffer
        windows = buffer.unfold(0, height * width * bands, 1)
        # On a CPU index_select copies whole images, ten times faster than indexing value by value.
        chosen = windows.index_select(0, self.offsets) if buffer.is_cpu else windows[self.offsets]
        return chosen.view(self.buffer.dtype).view(-1, height, width, bands)
