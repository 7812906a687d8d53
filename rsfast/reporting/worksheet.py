"""Suggestions as a table to fill in, which `convert` takes back, and a picture of their tiles."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from PIL import Image, ImageDraw, ImageFont

from rsfast.augment.augmenter import scaled
from rsfast.data.sources.tiles import Tile
from rsfast.data.suggestion import Suggestion
from rsfast.imagery.encoding import encode
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Card
from rsfast.reporting.contact_sheet import check_sheet, save_sheet
from rsfast.reporting.naming import label
from rsfast.reporting.pictures import picture_of
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import as_text_cell, atomic, check_output

HEADER = "path", "label", "number", "guess", "score"
TILE, GAP, CAPTION, COLUMNS = 160, 6, 36, 10  # in pixels, and tiles in a row
MOST_SHOWN = 500


def check_worksheet(table: Path) -> None:
    """Only a table in which no label has been filled in may be replaced."""
    if table.suffix.lower() != ".csv":
        raise RsfastError(f"--out takes the name of a .csv file, not {table}.")
    unfilled_row = rb'(?:"[^"]*"|[^,"\r\n]*),,\d+,(?:"[^"]*"|[^,"\r\n]*),[\d.]+\r?\n'
    check_output(table, rb"\A%b\r?\n(?:%b)*\Z" % (",".join(HEADER).encode(), unfilled_row))
    check_sheet(table.with_suffix(".png"))


def write_worksheet(table: Path, suggestions: Sequence[Suggestion], card: Card) -> dict[str, str]:
    """Returns the paths of the table and of the picture."""
    paths = [each.tile.path if each.given else _as_file(each.tile, table) for each in suggestions]
    save_sheet(_sheet(suggestions[:MOST_SHOWN], card), table.with_suffix(".png"))
    with (
        atomic(table) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(HEADER)
        for number, (path, each) in enumerate(zip(paths, suggestions, strict=True), start=1):
            cells = path, each.given, str(number), each.guess, f"{each.score:.4f}"
            writer.writerow(map(as_text_cell, cells))
    return {"table": str(table), "sheet": str(table.with_suffix(".png"))}


def _as_file(tile: Tile, table: Path) -> str:
    """A tile of an archive, a scene or a dataset becomes a file beside the table, named after its content."""
    if Path(tile.path).is_file():
        return tile.path
    content, suffix = encode(tile.decode())
    name = f"{table.stem}-tiles/{xxhash.xxh3_64_hexdigest(content)}{suffix}"
    with atomic(table.parent / name) as scratch:
        scratch.write_bytes(content)
    return f"./{name}"


def _sheet(suggestions: Sequence[Suggestion], card: Card) -> Image.Image:
    columns, rows = min(COLUMNS, len(suggestions)), math.ceil(len(suggestions) / COLUMNS)
    sheet = Image.new("RGB", (columns * (TILE + GAP) + GAP, rows * (TILE + CAPTION) + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for place, each in enumerate(suggestions):
        left, top = GAP + place % COLUMNS * (TILE + GAP), GAP + place // COLUMNS * (TILE + CAPTION)
        image = scaled(RawBatch.of(torch.tensor(each.pixels[None])), card.scaling, "reference")[0]
        sheet.paste(picture_of(image, card.bands, TILE), (left, top))
        lines = [f"{place + 1}. {each.guess}?", f"labelled {each.given}" * bool(each.given)]
        pen.text((left, top + TILE), "\n".join(label(line, 24) for line in lines), "black", font, spacing=1)
    return sheet
