"""One piece of ground, saved in many ways, gets one answer from `evaluate`, `predict` and `map`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rsfast
from rsfast.data.images import find_images, read_images
from rsfast.data.views import fitted_dataset
from rsfast.models.model_file import read_model
from tests.small import OTHER_NET, QUICK

rasterio = pytest.importorskip("rasterio")  # a GPU host may lack it

SIDE, BANDS = 16, ("B04", "B03", "B02")
COUNTS = np.array([(800, 2600, 800), (2000, 600, 500), (2800, 2800, 2400)])  # reflectance x 10000
CLASSES = "crop", "forest", "sand"


def ground(label, seed):
    return np.rint(COUNTS[label] + np.random.default_rng([label, seed]).normal(0, 100, (SIDE, SIDE, 3)))


def save(path, values, metres=10, west=0, tags=None, mask=None, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    place = rasterio.Affine(metres, 0, 500_000 + west, 0, -metres, 5_000_000)
    height, width, count = values.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", place, values.dtype, **profile
    ) as file:
        for name, value in (tags or {}).items():
            setattr(file, name, value)
        file.write(values.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tags = tmp_path_factory.mktemp("tiles"), {"descriptions": BANDS, "scales": [1e-4] * 3}
    for number in range(60):
        values = ground(number % 3, number).astype("uint16")
        save(folder / "tiles" / CLASSES[number % 3] / f"{number}.tif", values, west=1000 * number, tags=tags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSFAST_HOME", str(folder / "home"))
        options = QUICK | {"epochs": 10, "set": {"learning_rate": 5e-3, "jitter": 0}}
        return rsfast.train(rsfast.convert(folder / "tiles"), model=OTHER_NET, **options).model


def stored(counts, units):
    """The values and the scale and offset that they declare."""
    return {
        "counts": (counts.astype("uint16"), None),
        "declared": (counts.astype("uint16"), (1e-4, 0)),
        "raised": ((counts + 1000).astype("uint16"), (1e-4, -0.1)),
        "signed": ((2 * counts - 9000).astype("int16"), (5e-5, 0.45)),
        "float counts": (counts.astype("float64"), None),
        "reflectance": ((counts / 10_000).astype("float32"), None),
    }[units]


WAYS = st.fixed_dictionaries(
    {
        "units": st.sampled_from(["counts", "declared", "raised", "signed", "float counts", "reflectance"]),
        "names": st.sampled_from([BANDS, ("B4", "B3", "B2"), ("Red", "Green", "Blue"), ("R", "G", "B")]),
        "order": st.permutations(range(3)),
        "gap": st.sampled_from(["nodata", "mask", "alpha", "fill"]),
        "zoom": st.sampled_from([1, 2]),
    }
)


def saved_as(path, counts, units, names, order, gap, zoom):
    values, declared = stored(counts.repeat(zoom, 0).repeat(zoom, 1)[..., order], units)
    known = np.ones(values.shape[:2], bool)
    known[: 4 * zoom, : 4 * zoom] = False
    options, tags = {}, {"descriptions": [names[each] for each in order]}
    values[~known] = 7 if gap != "fill" else 65535 if values.dtype == "uint16" else -9999
    if gap == "nodata":
        options["nodata"] = 7
    elif gap == "mask":
        options["mask"] = known
    elif gap == "alpha":
        values = np.dstack([values, 255 * known]).astype(values.dtype)
        tags["descriptions"].append("alpha")
    if declared:
        tags |= {
            name: [each] * values.shape[2] for name, each in zip(("scales", "offsets"), declared, strict=True)
        }
    return save(path, values, 10 / zoom, tags=tags, **options)


@given(WAYS, st.integers(0, 2))
def test_every_command_gives_the_same_answer(model, tmp_path_factory, way, label):
    folder, counts = tmp_path_factory.mktemp("way"), ground(label, seed=99)
    plain = {"units": "declared", "names": BANDS, "order": [0, 1, 2], "gap": "nodata", "zoom": way["zoom"]}
    path = saved_as(folder / "tiles" / CLASSES[label] / "tile.tif", counts, **way)
    expected, found = rsfast.predict(
        model, [saved_as(folder / "plain.tif", counts, **plain), path], device="cpu"
    )
    assert expected["label"] == found["label"] == CLASSES[label]
    assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-3)

    areas = rsfast.map(model, path, folder / "map.tif", device="cpu")["areas"]
    with rasterio.open(folder / "map.tif") as map_:
        assert map_.read().ravel() == pytest.approx([label, 100 * found["confidence"]], abs=0.51)
    assert areas[CLASSES[label]]["km2"] == pytest.approx((SIDE**2 - 16) * 1e-4, rel=0.01)

    data = rsfast.convert(folder / "tiles", name="way", size=SIDE)
    assert rsfast.evaluate(model, data, device="cpu")["test"]["oa"] == 1
    seen = fitted_dataset(data, (layout := read_model(model).card.layout))[0][0]
    np.testing.assert_allclose(seen, next(read_images(find_images([path]), layout)), atol=1)
