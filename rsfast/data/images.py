"""Reading loose images by the code that `convert` stores them with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rsfast.data.parallel import try_each
from rsfast.data.sources.files import ImageFile, is_archive, list_images
from rsfast.imagery.fitting import Layout, fit
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

__all__ = ["ImageFile", "find_images", "read_images"]

MOST_TILE_SHRINKING = 4  # of a side; an image that needs more is likely a whole scene


def find_images(paths: Sequence[Path]) -> list[ImageFile]:
    """The given files, and the images in the given folders and archives."""
    files = []
    for path in paths:
        if not path.exists():
            raise RsfastError(f"{path} does not exist. Give an image, a folder or an archive.")
        if path.is_dir() or is_archive(path):
            files += [file._replace(name=str(path / file.name)) for file in list_images(path)]
        else:
            files.append(ImageFile.at(path))
    return files


def read_images(files: Sequence[ImageFile], layout: Layout) -> Iterator[np.ndarray | RsfastError]:
    """Each file's HWC array, or the error that names it, in order."""
    size = layout.size

    def read(file: ImageFile) -> tuple[np.ndarray, tuple[int, ...]]:
        image = file.decode()
        values, has_data, _ = fit(image, layout)
        if layout.gap is not None and not has_data.any():
            raise RsfastError("holds no data: every value is nodata, NaN or transparent.")
        return values, image.values.shape[:2]

    noted = False
    for file, result in zip(files, try_each(read, files, layout.image_bytes), strict=True):
        if isinstance(result, RsfastError):
            yield RsfastError(f"{file.name}: {result}")
            continue
        pixels, (height, width) = result
        if not noted and max(height / size[0], width / size[1]) > MOST_TILE_SHRINKING:
            noted = True
            note(
                f"{file.name} is {height}x{width} px. Each such image is shrunk to {size[0]}x{size[1]} and "
                "gets one label. For a label in each place of a scene, use `rsfast map`."
            )
        yield pixels
