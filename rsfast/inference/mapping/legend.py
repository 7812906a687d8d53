"""The classes' colours and names, and the files from which GDAL and QGIS take them."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Comment, Element, ElementTree, SubElement, indent

import numpy as np
from matplotlib.colors import TABLEAU_COLORS, to_rgb

from rsfast.inference.mapping.outputs import SIGNATURE

Colour = tuple[int, ...]

BLACK, WHITE = (0, 0, 0), (255, 255, 255)  # what viewers show for nodata
LEVELS = range(34, 239, 17)
CHANNEL_WEIGHTS = (3, 4, 2)  # roughly the eye's


def class_colours(count: int) -> list[Colour]:
    """Tableau's ten, then each as far as can be from all before it. More classes change no earlier one."""
    candidates = np.array(list(product(LEVELS, repeat=3)))

    def distances(colour: Colour) -> np.ndarray:
        return np.square(candidates - colour) @ CHANNEL_WEIGHTS

    colours = [tuple(round(255 * part) for part in to_rgb(code)) for code in TABLEAU_COLORS.values()]
    nearest = np.min([distances(colour) for colour in (BLACK, WHITE, *colours)], axis=0)
    while len(colours) < count:
        colours.append(tuple(candidates[nearest.argmax()].tolist()))
        nearest = np.minimum(nearest, distances(colours[-1]))
    return colours[:count]


def printable(name: str) -> str:
    """With control characters and undecodable bytes spelt out: neither XML nor a font can hold them."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def write_gdal_names(path: Path, classes: Sequence[str]) -> None:
    """GeoTIFF has no field for category names; GDAL reads them from this file beside it."""
    root = Element("PAMDataset")
    names = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
    for name in classes:
        SubElement(names, "Category").text = printable(name)
    _write_xml(path, root)


def write_qgis_style(path: Path, classes: Sequence[str]) -> None:
    """Without a style, QGIS draws two bands as red and green, whatever colour table the first has."""
    root = Element("qgis", version="3.22.0", styleCategories="Symbology")
    root.append(Comment(SIGNATURE))
    renderer = SubElement(
        SubElement(root, "pipe"), "rasterrenderer", type="paletted", band="1", opacity="1", alphaBand="-1"
    )
    palette = SubElement(renderer, "colorPalette")
    for value, (name, colour) in enumerate(zip(classes, class_colours(len(classes)), strict=True)):
        entry = {"value": str(value), "label": printable(name), "color": f"#{bytes(colour).hex()}"}
        SubElement(palette, "paletteEntry", entry, alpha="255")
    _write_xml(path, root)


def _write_xml(path: Path, root: Element) -> None:
    indent(root)
    ElementTree(root).write(path, encoding="utf-8")
