"""Cutting a dataset out of scenes."""

from collections.abc import Sequence
from pathlib import Path

from rsfast.api.data import band_list, check_storage, target_folder
from rsfast.data.conversion import DEFAULT_FORMAT, convert_listing
from rsfast.data.dataset import Dataset
from rsfast.runtime.errors import RsfastError

SCENE_SUFFIXES = (".tif", ".tiff")


def chips(
    scenes: str | Path | Sequence[str | Path],
    *,
    labels: str | Path,
    field: str,
    size: int,
    name: str | None = None,
    stride: int | None = None,
    layer: str | None = None,
    bands: str | Sequence[str | int] | None = None,
    format: str = DEFAULT_FORMAT,
) -> Dataset:
    """Cut chips of `size` pixels from GeoTIFF scenes, into a dataset under `$RSFAST_HOME/datasets`.

    `labels` is a file of polygons or points, and `field` is where it has their classes. Chips are grouped in
    spatial blocks that share no ground, and every split keeps a block on one side.
    """
    from rsfast.data.chipping.labels import read_labels
    from rsfast.data.chipping.listing import list_chips
    from rsfast.data.chipping.scenes import survey_scenes
    from rsfast.imagery.scene import reading_scenes

    check_storage(size, format)
    if stride is not None and stride < 1:
        raise RsfastError(f"--stride must be 1 pixel or more, not {stride}.")
    wanted = band_list(bands)
    paths = _scene_paths([scenes] if isinstance(scenes, str | Path) else scenes)
    vector = Path(labels).expanduser().absolute()
    source = f"{vector} on {paths[0]}" + (f" and {len(paths) - 1} more" if paths[1:] else "")
    target = target_folder(name or vector.stem, source, named=bool(name))

    with reading_scenes():
        found = survey_scenes(paths, size)
        layers = read_labels(vector, field, layer, [scene.grid.crs for scene in found])
        listing = list_chips(found, layers, size, stride or size, wanted)
        return convert_listing(listing, target, size=size, bands=wanted, format=format, source=source)


def _scene_paths(scenes: Sequence[str | Path]) -> list[Path]:
    """The given files, and the GeoTIFFs in the given folders; each once."""
    paths: dict[Path, Path] = {}
    for scene in scenes:
        path = Path(scene).expanduser().absolute()
        if not path.exists():
            raise RsfastError(f"'{scene}' does not exist. Give a GeoTIFF, or a folder of them.")
        inside = (each for each in path.glob("[!.]*") if each.suffix.lower() in SCENE_SUFFIXES)
        for file in sorted(inside) if path.is_dir() else [path]:
            paths.setdefault(file.resolve(), file)
    if not paths:
        raise RsfastError("There is no scene to cut. Give a GeoTIFF, or a folder of them.")
    return list(paths.values())
