import numpy as np
import pytest

from rsfast.api.data import convert
from rsfast.data.scaling import fit_scaling
from rsfast.imagery.units import Scaling, check_units
from rsfast.runtime.errors import RsfastError
from tests.data.making import class_folders, noise, raster_folders, save_raster

EIGHT_BIT, COUNTS, REFLECTANCE = (Scaling((0.0,) * 3, (high,) * 3) for high in (255.0, 3000.0, 0.3))


def test_8_bit_data_keeps_its_whole_range(root):
    class_folders(root)
    assert fit_scaling(convert(root), np.arange(3)) == EIGHT_BIT


def test_a_12_bit_chip_spans_0_to_1_whatever_lies_outside_the_training_share(root):
    raster_folders(root, 3, high=4096)
    save_raster(root / "b/2.tif", noise((8, 6, 3), "uint16", 60_000))
    scaling = fit_scaling(convert(root), np.arange(5))
    assert max(scaling.low) < 200
    assert 3900 < min(scaling.high) <= max(scaling.high) < 4096


@pytest.mark.parametrize(("dtype", "missing"), [("int16", -9999), ("uint16", 65535), ("float32", np.nan)])
def test_missing_values_and_rare_outliers_do_not_count(root, dtype, missing):
    for name in ("a/0.tif", "b/0.tif"):
        pixels = 100 + noise((64, 64, 3), dtype, 100)
        pixels[0, 0], pixels[..., 1] = 30_000, 7
        pixels[40:], pixels[..., 2] = missing, missing
        save_raster(root / name, pixels, nodata=missing)
    scaling = fit_scaling(convert(root), np.arange(2))
    assert (scaling.low[0], scaling.high[0]) == pytest.approx((100, 200), abs=1.5)
    assert all(high > low for low, high in zip(scaling.low, scaling.high, strict=True))


@pytest.mark.parametrize(
    ("scaling", "dtype", "high"),
    [
        (REFLECTANCE, "float32", 3000),
        (COUNTS, "float32", 0.5),
        (COUNTS, "uint8", 255),
        (EIGHT_BIT, "uint16", 900),
    ],
)
def test_other_units_are_refused(scaling, dtype, high):
    with pytest.raises(RsfastError, match=f"expected .*to {scaling.high[0]:g}.*found {dtype} from"):
        check_units(noise(dtype=dtype, high=high), scaling)


@pytest.mark.parametrize("high", [0, 0.0001, 1.5], ids=["blank", "water", "cloud"])
@pytest.mark.parametrize("missing", [-9999, np.nan])
def test_dark_bright_and_mostly_missing_images_pass(high, missing):
    pixels = noise(dtype="float32", high=high)
    pixels[:6] = missing
    assert check_units(pixels, REFLECTANCE) is None
