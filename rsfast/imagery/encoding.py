"""An image as a file that the reader gives back unchanged."""

import io
import warnings

import numpy as np
import PIL.Image

from rsfast.imagery.bands import RGB
from rsfast.imagery.image import Image


def encode(image: Image) -> tuple[bytes, str]:
    """The content and its suffix: PNG for a plain picture, and otherwise GeoTIFF."""
    is_whole = image.mask is None or image.mask.all()
    if (image.bands, image.values.dtype) == (RGB, np.uint8) and is_whole and not image.grid:
        PIL.Image.fromarray(image.values).save(content := io.BytesIO(), "PNG")
        return content.getvalue(), ".png"

    from rasterio import MemoryFile
    from rasterio.errors import NotGeoreferencedWarning

    height, width, count = image.values.shape
    profile = {"height": height, "width": width, "count": count, "dtype": image.values.dtype}
    profile |= {"crs": image.grid.crs, "transform": image.grid.transform} if image.grid else {}
    colours = "RGB" if image.bands[:3] == RGB else "MINISBLACK"
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning), MemoryFile() as file:
        with file.open(driver="GTiff", nodata=image.nodata, photometric=colours, **profile) as raster:
            raster.write(image.values.transpose(2, 0, 1))
            if image.named:
                raster.descriptions = image.bands
            if image.units and image.units.scale:
                raster.scales, raster.offsets = image.units
            if image.mask is not None and not is_whole and image.nodata is None:
                raster.write_mask(image.mask.any(2))
        return file.read(), ".tif"
