import numpy as np
import pytest

from rsfast import RsfastError
from rsfast.imagery.bands import RGB, match_bands
from rsfast.imagery.fitting import Layout, fit
from rsfast.imagery.image import Image
from rsfast.imagery.units import Scaling, Units

RAISED = Units((1e-4,) * 3, (-0.1,) * 3)
COUNTS = np.random.default_rng(0).integers(200, 3000, (40, 40, 3)).astype("uint16")


def layout(dtype="uint16", low=200, high=3000, units=Units()):  # noqa: B008
    return Layout((40, 40), RGB, dtype, RGB, 0, Scaling((low,) * 3, (high,) * 3), units)


@pytest.mark.parametrize(
    ("image", "wanted", "expected"),
    [
        (Image(COUNTS + 1000, RGB, units=RAISED), layout(), COUNTS),
        (Image(COUNTS + 1000, RGB, units=RAISED), layout("float32", 0, 0.3), COUNTS / 10_000),
        (Image(COUNTS + 1000, RGB, units=RAISED), layout(units=None), COUNTS + 1000),
        (Image(COUNTS + 1000, RGB), layout(low=1200, units=RAISED), COUNTS + 1000),
        (Image(np.float32(COUNTS / 10_000), RGB), layout(low=1200, units=RAISED), COUNTS + 1000),
        (Image(np.float32(COUNTS + 0.3), RGB), layout(), COUNTS),
        (Image(COUNTS, RGB), layout("float32"), COUNTS),
        (Image(COUNTS // 12, RGB), layout("uint8", 0, 255), COUNTS // 12),
    ],
)
def test_values_are_brought_to_the_wanted_units(image, wanted, expected):
    values = fit(image, wanted).values
    assert values.dtype == wanted.dtype
    np.testing.assert_allclose(values, expected, atol=1e-6)


def with_glint(values):
    values[0, :4] = np.linspace(2.1, 2.6, 4)[:, None]
    return values


@pytest.mark.parametrize(
    ("image", "wanted", "cause"),
    [
        (Image(COUNTS + 1000, RGB, units=RAISED), layout(low=1100), "may or may not have had that offset"),
        (Image(COUNTS, RGB), layout(low=1200, units=RAISED), "declares no offset"),
        (Image(with_glint(np.float32(COUNTS / 10_000)), RGB), layout("float32"), "same units"),
        (Image(COUNTS, RGB), layout("uint8", 0, 255), "same units"),
        (Image(np.int16(COUNTS) - 900, RGB), layout(), "uint16 cannot hold"),
    ],
)
def test_values_that_could_mean_two_things_are_refused(image, wanted, cause):
    with pytest.raises(RsfastError, match=cause):
        fit(image, wanted)


@pytest.mark.parametrize(
    ("dtype", "fill", "others", "is_gap"),
    [
        ("int16", -9999, 1, True),
        ("float32", -3.4e38, 1, True),
        ("uint16", 0, 1, True),
        ("uint16", 65535, 1, True),
        ("uint16", 65535, 20, False),  # a picture that uses the whole range
        ("int16", -50, 1, False),
    ],
)
def test_an_obvious_fill_is_a_gap(dtype, fill, others, is_gap):
    values = (COUNTS * others).astype(dtype)
    values[:10] = fill
    wanted = layout(dtype, high=3000 * others)
    assert fit(Image(values, RGB), wanted).has_data.mean() == (0.75 if is_gap else 1)
    assert fit(Image(values, RGB), layout(dtype, high=3000 * others, units=None)).has_data.all()


def test_transparency_is_never_a_measurement():
    bands, alpha = (*RGB, "nir"), 65535 * (COUNTS[..., :1] > 500)
    image = Image(np.dstack([COUNTS, alpha]).astype("uint16"), (*RGB, "alpha"))
    with pytest.raises(RsfastError, match="transparency where band nir"):
        fit(image, Layout((40, 40), bands, "uint16", bands, units=Units()))
    assert np.array_equal(fit(image, layout()).values, COUNTS * (alpha > 0))


@pytest.mark.parametrize(
    ("found", "positions"),
    [
        ("B02,B03,B04,B08", [2, 1, 0]),
        ("SR_B2,SR_B3,SR_B4", [2, 1, 0]),
        ("B04_10m,B02_10m,B03_10m", [0, 2, 1]),
        ("Blue band,G,Band 4 (Red)", [2, 1, 0]),
        ("B03,2,B04", [2, 0, 1]),
        ("B1,B2,B3,B4,B5,B7", None),  # Landsat 7, where B4 is near infrared
        ("nir,red,green", None),
    ],
)
def test_bands_are_matched_in_their_usual_spellings(found, positions):
    bands = tuple(found.split(","))
    if positions:
        assert match_bands(bands, True, RGB, RGB, eight_bit=False) == positions
    else:
        with pytest.raises(RsfastError, match="expected 3 bands"):
            match_bands(bands, True, RGB, RGB, eight_bit=False)


def test_a_file_without_names_has_the_order_of_the_training_files():
    source = "B02", "B03", "B04"
    assert match_bands(RGB, False, source, source, eight_bit=False) == [0, 1, 2]
