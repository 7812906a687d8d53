"""`bench loader`: shuffled epochs, from a converted dataset to whole uint8 batches on the device.

Training reads the native loader's pixels where they lie. Here they are copied out, as the peers' are.
"""

import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rsfast.benchmarks.convert import SIDES, write_jpegs
from rsfast.benchmarks.measure import Contender, Row, compare
from rsfast.data.conversion import convert_listing
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader, open_loader
from rsfast.data.loaders.ffcv import import_ffcv
from rsfast.data.loaders.native import StreamingLoader
from rsfast.data.order import epoch_order
from rsfast.data.parallel import cores
from rsfast.data.sources.folders import list_folders
from rsfast.data.stores.beton import FILE_NAME
from rsfast.runtime.console import note

BATCH = 64
DEFAULT_IMAGES = 40_960
MOST_STEPS = 64  # in an epoch: 800 MB at 256 px, far more than a cache holds

Epoch = Callable[[], None]


def run(images: int | None, device: torch.device) -> list[Row]:
    images = images or DEFAULT_IMAGES
    stored = BATCH * min(max(1, images // BATCH), MOST_STEPS)
    has_ffcv, has_dali = find_spec("ffcv"), find_spec("nvidia") and find_spec("nvidia.dali")
    for extra, found in (("ffcv", has_ffcv), ("dali", has_dali)):
        if not found:
            note(f"Leaving out {extra.upper()}: install rsfast's '{extra}' extra to compare.")

    rows = []
    for side in SIDES:
        with tempfile.TemporaryDirectory() as scratch:
            listing = list_folders(write_jpegs(Path(scratch, "jpegs"), stored, side))
            raw = convert_listing(listing, Path(scratch, "raw"))
            epochs = {"rsfast": _ours(open_loader(raw, "native", device), stored)}
            if device.type == "cuda":
                epochs["rsfast, streaming"] = _ours(StreamingLoader(raw, device), stored)
            if has_ffcv:
                epochs["ffcv"] = _stock_ffcv(raw, device)
            if has_dali:
                epochs["dali"] = _stock_dali(
                    convert_listing(listing, Path(scratch, "shards"), format="dali"), device
                )
            contenders = {
                name: Contender(
                    epoch, stored, {"batch": BATCH, "stored": "JPEG" if name == "dali" else "raw"}, 1
                )
                for name, epoch in epochs.items()
            }
            rows += compare(f"loading, {side} px", contenders, images)
    return rows


def _ours(loader: Loader, stored: int) -> Epoch:
    epochs = count()

    def epoch() -> None:
        for batch in loader.batches(epoch_order(np.arange(stored), BATCH, (0,), next(epochs))):
            batch.gather()

    return epoch


def _stock_ffcv(data: Dataset, device: torch.device) -> Epoch:
    ffcv = import_ffcv()
    steps = [ffcv.fields.rgb_image.SimpleRGBImageDecoder(), ffcv.transforms.ToTensor()]
    if device.type == "cuda":
        steps.append(ffcv.transforms.ToDevice(device, non_blocking=True))
    loader = ffcv.Loader(
        str(data.path / FILE_NAME),
        BATCH,
        num_workers=min(torch.get_num_threads(), cores()),
        os_cache=True,
        order=ffcv.loader.OrderOption.RANDOM,
        pipelines={"image": steps, "label": None},
    )

    def epoch() -> None:
        for _ in loader:
            pass

    return epoch


def _stock_dali(data: Dataset, device: torch.device) -> Epoch:
    from nvidia.dali import Pipeline, fn

    on_gpu = device.type == "cuda"
    with Pipeline(BATCH, cores(), (device.index or 0) if on_gpu else None) as pipeline:
        shards, indexes = (sorted(map(str, data.path.glob(pattern))) for pattern in ("*.tar", "*.idx"))
        jpegs: Any = fn.readers.webdataset(
            paths=shards, index_paths=indexes, ext=["jpg"], random_shuffle=True
        )
        pipeline.set_outputs(fn.decoders.image(jpegs, device="mixed" if on_gpu else "cpu"))

    def epoch() -> None:
        for _ in range(len(data) // BATCH):
            pipeline.run()

    return epoch
