"""`bench convert`: from class folders of JPEG files to a raw `.beton` file."""

import io
import shutil
import sys
import tempfile
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import torch
from torchvision.datasets import ImageFolder

from rsfast.benchmarks.measure import ROUNDS, Contender, Row, compare, memory_row
from rsfast.data.conversion import convert_listing
from rsfast.data.generated import write_scenes
from rsfast.data.loaders.ffcv import import_ffcv
from rsfast.data.parallel import cores
from rsfast.data.sources.folders import list_folders
from rsfast.runtime.console import note

SIDES = 256, 64
DEFAULT_IMAGES = 4_000
SCENES_PER_CLASS = 40
GROWTH = 10


def run(images: int | None, device: torch.device) -> list[Row]:
    """Each round converts a whole folder of `images` files. No contender uses the device."""
    images = max(images or DEFAULT_IMAGES, 2)
    if not find_spec("ffcv"):
        note("Leaving out FFCV: install rsfast's 'ffcv' extra to compare.")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for side in SIDES:
            source = write_jpegs(Path(scratch, str(side)), images, side)
            calls = {"rsfast": partial(_convert, source, Path(scratch, "rsfast"))}
            if find_spec("ffcv"):
                calls["ffcv"] = partial(_write_with_ffcv, source, Path(scratch, "ffcv.beton"))
            contenders = {name: Contender(call, images, warm_up_calls=1) for name, call in calls.items()}
            rows += compare(f"JPEG folder, {side} px", contenders, images * ROUNDS)
        if sys.platform == "linux":
            rows += [_memory_row(Path(scratch), count, min(SIDES)) for count in (images, GROWTH * images)]
    return rows


def write_jpegs(folder: Path, count: int, side: int) -> Path:
    """Class folders of `count` files. They repeat a few scenes, since drawing is slower than converting."""
    with tempfile.TemporaryDirectory() as scratch:
        write_scenes(Path(scratch), per_class=min(count, SCENES_PER_CLASS), size=side, suffix=".jpg")
        paths = sorted(Path(scratch).glob("*/*"), key=lambda path: path.stem.rpartition("_")[::-1])
        scenes = [(folder / path.parent.name, path.read_bytes()) for path in paths]
    for number, (class_folder, content) in zip(range(count), cycle(scenes)):
        class_folder.mkdir(parents=True, exist_ok=True)
        (class_folder / f"{number}.jpg").write_bytes(content)
    return folder


def _convert(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)  # as FFCV frees its last file before it writes
    convert_listing(list_folders(source), target)


def _write_with_ffcv(source: Path, target: Path) -> None:
    ffcv = import_ffcv()
    fields = {"image": ffcv.fields.RGBImageField(write_mode="raw"), "label": ffcv.fields.IntField()}
    with redirect_stderr(io.StringIO()):  # its progress bar
        ffcv.DatasetWriter(str(target), fields, num_workers=cores()).from_indexed_dataset(ImageFolder(source))


def _memory_row(scratch: Path, count: int, side: int) -> Row:
    source = write_jpegs(scratch / f"memory-{count}", count, side)
    work = "import os; os.environ['RSFAST_HOME'] = sys.argv[2]; rsfast.convert(sys.argv[1])"
    return memory_row(f"memory, {count:,} JPEGs of {side} px", count, "", work, source, scratch / "home")
