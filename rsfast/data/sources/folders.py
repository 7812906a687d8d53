"""Labels from folder names: `class/image`, or `train/class/image`, under any number of wrapping folders."""

import re
from collections import defaultdict
from itertools import islice
from pathlib import Path, PurePosixPath

from rsfast.data.labels import is_missing
from rsfast.data.sources.files import ImageFile, list_images
from rsfast.data.sources.listing import PART_BY_SPELLING, Listing, Sample
from rsfast.data.sources.tables import list_table
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

REMEDY = "Give the folder that holds one folder per class, or a CSV with path and label columns."
NUMBERED_PART = re.compile(
    r"(batch|part|chunk|shard|fold|region|area|site|scene|tiles?|images?)[ _-]?\d+", re.IGNORECASE
)
CONTENTS = {"images", "image", "img", "imgs", "tiles", "data", "masks", "mask", "labels", "annotations"}
UNLABELLED = {"unlabelled", "unlabeled"}


class Folder:
    def __init__(self) -> None:
        self.images: list[ImageFile] = []
        self.folders: dict[str, Folder] = defaultdict(Folder)

    def all_images(self) -> list[ImageFile]:
        return self.images + [image for folder in self.folders.values() for image in folder.all_images()]


def list_folders(source: Path) -> Listing:
    files = list_images(source)
    root = _unwrap(_tree(files))

    if len(root.folders) > 1 and all(
        name.lower() in PART_BY_SPELLING and not each.folders for name, each in root.folders.items()
    ):
        return _from_tables(source, root)
    # A folder named "train" that has no folders in it is a class of that name.
    if any(name.lower() in PART_BY_SPELLING and folder.folders for name, folder in root.folders.items()):
        if strangers := [name for name in root.folders if name.lower() not in PART_BY_SPELLING]:
            raise RsfastError(
                f"{source} has {', '.join(strangers)} beside its train, val or test folders. "
                "Move that away, or give one of the folders."
            )
        samples = [
            sample
            for name, folder in root.folders.items()
            for sample in _label(folder, PART_BY_SPELLING[name.lower()])
        ]
    else:
        samples = _label(root, "")

    if not samples:
        raise RsfastError(f"{source} has images, but not in class folders. {REMEDY}")
    if len(samples) < len(files):
        labelled = {sample.path for sample in samples}
        loose = [file.name for file in files if file.name not in labelled]
        note(f"Left out {len(loose)} image(s) that are in no class folder, such as {loose[0]}.")
    return Listing(samples)


def _from_tables(source: Path, root: Folder) -> Listing:
    """Folders that are a split and hold loose images, each with a table of their labels."""
    samples = []
    for name, folder in root.folders.items():
        inside = PurePosixPath(folder.images[0].name).parent
        if len(tables := list((source / inside).glob("[!.]*.csv"))) != 1:
            raise RsfastError(
                f"The folders {', '.join(root.folders)} are a split, not classes. Give each of them class "
                "folders, or one CSV of its labels; an archive with such tables must be unpacked first."
            )
        part = PART_BY_SPELLING[name.lower()]
        samples += [
            each._replace(path=f"{inside}/{each.path}", part=part) for each in list_table(tables[0]).samples
        ]
    return Listing(samples)


def _tree(files: list[ImageFile]) -> Folder:
    root = Folder()
    for file in files:
        folder = root
        for name in file.name.split("/")[:-1]:
            folder = folder.folders[name]
        folder.images.append(file)
    return root


def _unwrap(root: Folder) -> Folder:
    """The first folder that branches; or, if there is only one class, the folder above its images."""
    wrappers = []
    while len(root.folders) == 1:
        wrappers.append(root)
        (root,) = root.folders.values()
    if root.folders or not wrappers:
        return root
    return max(wrappers, key=lambda wrapper: sum(len(each.images) for each in wrapper.folders.values()))


def _label(parent: Folder, part: str) -> list[Sample]:
    if len(parent.folders) > 1 and (
        all(map(NUMBERED_PART.fullmatch, parent.folders))
        or {name.lower() for name in parent.folders} <= CONTENTS
    ):
        raise RsfastError(
            f"The folders {', '.join(islice(parent.folders, 5))} do not look like classes. {REMEDY}"
        )
    samples = []
    inner_names = {name for each in parent.folders.values() if not each.images for name in each.folders}
    for label, folder in parent.folders.items():
        if is_missing(label) or label.lower() in UNLABELLED:
            continue
        images = folder.all_images()
        # One inner folder, unless it has the same name in every class, may be a region's only class.
        is_telling = len(inner_names) > 1 and not {label.lower(), *CONTENTS} & {
            name.lower() for name in folder.folders
        }
        if (len(folder.folders) > 1 or (is_telling and not folder.images)) and len(folder.images) < len(
            images
        ) / 2:
            raise RsfastError(
                f"Cannot tell the class of {images[len(folder.images)].name}: it could be '{label}' or "
                f"'{next(iter(folder.folders))}'. {REMEDY}"
            )
        samples += [Sample(image.name, image.decode, label, part) for image in images]
    return samples
