"""Converting, opening and describing datasets."""

from collections.abc import Sequence
from pathlib import Path

from rsfast.data.catalogue import CATALOGUE, USUAL_TRAIN_RATIO
from rsfast.data.conversion import write_dataset
from rsfast.data.dataset import Dataset, datasets_folder, open_dataset
from rsfast.data.publishing import publishing
from rsfast.data.sources.folders import list_folders
from rsfast.data.survey import choose_layout
from rsfast.runtime.errors import RsfastError

__all__ = ["convert", "open_dataset"]


def convert(
    source_or_name: str | Path,
    *,
    source: str | Path | None = None,
    name: str | None = None,
    size: int | None = None,
    bands: str | Sequence[str | int] | None = None,
    format: str = "ffcv",
    skip_bad: bool = False,
) -> Dataset:
    """Decode a catalogue dataset, or your own folder or archive, into a dataset."""
    entry = CATALOGUE.get(str(source_or_name))
    path = Path(source or source_or_name).expanduser().resolve()
    if not path.exists():
        raise RsfastError(f"{path} does not exist. Give a folder or an archive.")
    target = datasets_folder() / (name or (str(source_or_name) if entry else path.stem))
    listing = list_folders(path)
    wanted = [str(band).strip() for band in (bands.split(",") if isinstance(bands, str) else bands or ())]
    layout = choose_layout(
        listing.samples, size or (entry and entry.size), wanted, entry.bands if entry else ()
    )
    if layout is None:
        raise RsfastError(f"None of the images in {path} can be read.")
    about = {"source": str(path), "default_train_ratio": entry.train_ratio if entry else USUAL_TRAIN_RATIO}
    with publishing(target) as folder:
        write_dataset(folder, listing, layout, format, skip_bad, about)
    return open_dataset(target)
