"""Labels from folder names: `class/image`, or `train/class/image`, under any number of wrapping folders."""

from collections import defaultdict
from pathlib import Path

from rsfast.data.sources.files import ImageFile, list_images
from rsfast.data.sources.listing import PART_BY_SPELLING, Listing, Sample
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

REMEDY = "Give the folder that holds one folder per class, or a CSV with path and label columns."


class Folder:
    def __init__(self) -> None:
        self.images: list[ImageFile] = []
        self.folders: dict[str, Folder] = defaultdict(Folder)

    def all_images(self) -> list[ImageFile]:
        return self.images + [image for folder in self.folders.values() for image in folder.all_images()]


def list_folders(source: Path) -> Listing:
    files = list_images(source)
    root = _unwrap(_tree(files))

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
    samples = []
    for label, folder in parent.folders.items():
        images = folder.all_images()
        if len(folder.folders) > 1 and len(folder.images) < len(images) / 2:
            raise RsfastError(
                f"Cannot tell the class of {images[len(folder.images)].name}: it could be '{label}' or "
                f"'{next(iter(folder.folders))}'. {REMEDY}"
            )
        samples += [Sample(image.name, image.decode, label, part) for image in images]
    return samples
