"""A picture of a dataset: a row for each class, as stored and as training sees it."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import CHAINS, Chain
from rsfast.augment.parameters import draw
from rsfast.data.dataset import Dataset
from rsfast.data.scaling import fit_scaling
from rsfast.kernels.raw_batch import RawBatch
from rsfast.reporting.pictures import picture_of, shown_band_names
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, check_output

SAMPLES = 6  # of each class
MOST_CLASSES = 200
TILE, GAP, CAPTION = 96, 4, 22  # in pixels
SIGNATURE = "rsfast contact sheet"
SUFFIXES = (".png", ".jpg", ".jpeg")


def save_contact_sheet(data: Dataset, path: Path, chain: Chain = CHAINS["uniform"]) -> None:
    """The default chain draws its gates for each image, which shows more of it on one page."""
    check_sheet(path)
    random = np.random.default_rng(0)
    labels = np.unique(data.labels)[:MOST_CLASSES]
    scaling = fit_scaling(data, np.arange(len(data)))
    half = SAMPLES * (TILE + GAP) + 4 * GAP
    sheet = Image.new("RGB", (2 * half, (len(labels) + 1) * (TILE + CAPTION) - TILE + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)

    rows = [random.permutation(np.flatnonzero(data.labels == label))[:SAMPLES] for label in labels]
    for left, title, each in (
        (GAP, f"as stored ({shown_band_names(data.bands)})", CHAINS["none"]),
        (half + GAP, "augmented", chain),
    ):
        pen.text((left, GAP), title, "gray", font)
        augment = Augmenter(each, data.shape, data.bands, scaling, torch.device("cpu"), route="reference")
        for row, (label, indices) in enumerate(zip(labels, rows, strict=True)):
            top = CAPTION + row * (TILE + CAPTION)
            pen.text((left, top + GAP), data.classes[label] if label >= 0 else "", "black", font)
            raw = RawBatch.of(torch.from_numpy(np.stack([data[index][0] for index in indices])))
            images = augment(raw, torch.from_numpy(draw(each, (row,), 1, len(indices), data.shape)[0]))
            for column, image in enumerate(images):
                tile = picture_of(image, data.bands, TILE)
                sheet.paste(tile, (left + column * (TILE + GAP), top + CAPTION))
    save_sheet(sheet, path)


def check_sheet(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise RsfastError(f"Cannot save a contact sheet as {path.name}. End its name in .png or .jpg.")
    check_output(path, SIGNATURE.encode())


def save_sheet(sheet: Image.Image, path: Path) -> None:
    with atomic(path) as scratch:
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", SIGNATURE)
        sheet.save(scratch, pnginfo=text, comment=SIGNATURE)  # each format takes one of these
