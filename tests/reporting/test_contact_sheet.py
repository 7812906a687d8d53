import numpy as np
import pytest
from PIL import Image

from rsfast.api.data import convert
from rsfast.reporting.contact_sheet import CAPTION, GAP, TILE, save_contact_sheet
from rsfast.runtime.errors import RsfastError
from tests.data.making import save_raster


def test_sentinel_2_counts_are_shown_in_true_colour(tmp_path):
    for label, counts in (("blue", (3000, 100, 100, 50)), ("red", (100, 100, 3000, 50))):
        pixels = np.full((8, 8, 4), counts, np.uint16)
        save_raster(tmp_path / "scenes" / label / "0.tif", pixels, ("B2", "B3", "B4", "B8"))
    data = convert(tmp_path / "scenes")
    save_contact_sheet(data, tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        centres = [sheet.getpixel((GAP + TILE // 2, (row + 1) * (CAPTION + TILE) - GAP)) for row in (0, 1)]
    assert centres == [(0, 0, 255), (255, 0, 0)]
    with pytest.raises(RsfastError, match="png"):
        save_contact_sheet(data, tmp_path / "sheet.txt")
