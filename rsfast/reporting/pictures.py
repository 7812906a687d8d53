"""Images of any bands as pictures."""

from PIL import Image
from torch import Tensor

from rsfast.imagery.bands import RGB, band_key

SENTINEL_2_RGB = ("B04", "B03", "B02")


def shown_bands(bands: tuple[str, ...]) -> list[int]:
    """True colour where the names allow; otherwise the first three bands, or the first as grey."""
    keys = list(map(band_key, bands))
    for names in (RGB, SENTINEL_2_RGB):
        if all(band_key(name) in keys for name in names):
            return [keys.index(band_key(name)) for name in names]
    return [0, 1, 2] if len(bands) >= 3 else [0, 0, 0]


def shown_band_names(bands: tuple[str, ...]) -> str:
    return ", ".join(bands[band] for band in dict.fromkeys(shown_bands(bands)))


def picture_of(image_chw: Tensor, bands: tuple[str, ...], side: int) -> Image.Image:
    """A square RGB picture of an image in 0..1."""
    pixels = (image_chw[shown_bands(bands)] * 255).round().byte().permute(1, 2, 0)
    return Image.fromarray(pixels.cpu().numpy()).resize((side, side))
