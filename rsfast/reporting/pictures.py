"""Images of any bands as pictures."""

from PIL import Image
from torch import Tensor

from rsfast.imagery.bands import shown_bands


def shown_band_names(bands: tuple[str, ...]) -> str:
    return ", ".join(bands[band] for band in dict.fromkeys(shown_bands(bands)))


def picture_of(image_chw: Tensor, bands: tuple[str, ...], side: int) -> Image.Image:
    """A square RGB picture of an image in 0..1."""
    pixels = (image_chw[shown_bands(bands)] * 255).round().byte().permute(1, 2, 0)
    return Image.fromarray(pixels.cpu().numpy()).resize((side, side))
