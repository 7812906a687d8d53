import json
import pickle

import pytest

from rsfast.api.data import convert
from rsfast.data.dataset import MANIFEST, open_dataset, write_manifest
from rsfast.data.views import CombinedDataset
from rsfast.imagery.ground import Grid, pixel_metres
from tests.data.making import class_folders, raster_folders, save_raster

rasterio = pytest.importorskip("rasterio")
Affine = rasterio.Affine
SENTINEL = Affine(10, 0, 500_000, 0, -10, 5_000_000)


@pytest.mark.parametrize(
    ("crs", "transform", "metres"),
    [
        ("EPSG:32633", SENTINEL, 10),
        ("EPSG:32633", SENTINEL @ Affine.rotation(30), pytest.approx(10)),
        ("EPSG:2263", Affine(1, 0, 1e6, 0, -1, 2e5), pytest.approx(1200 / 3937)),  # US survey feet
        (
            "EPSG:3857",
            Affine(10, 0, 0, 0, -10, 8_399_738),
            pytest.approx(5, rel=0.003),
        ),  # at 60 degrees north
        ("EPSG:4326", Affine(1e-4, 0, 10, 0, -1e-4, 60), pytest.approx((5.58 * 11.141) ** 0.5, rel=1e-4)),
        ("EPSG:4326", SENTINEL, None),
        ("EPSG:32633", Affine.identity(), None),
        (None, SENTINEL, None),
    ],
)
def test_a_pixels_size_on_the_ground(crs, transform, metres):
    assert pixel_metres(Grid(crs and rasterio.CRS.from_user_input(crs), transform, 8, 8)) == metres


def test_convert_records_the_size_of_a_stored_pixel(root, tmp_path):
    raster_folders(root, 3, "uint8", 256, crs="EPSG:32633", transform=SENTINEL)
    class_folders(tmp_path / "plain", per_class=1, shape=(8, 6, 3))
    data, plain = convert(root), convert(tmp_path / "plain")
    assert (data.pixel_metres, plain.pixel_metres) == (10, None)
    assert convert(root, name="small", size=4).pixel_metres == pytest.approx((20 * 15) ** 0.5)
    combined = pickle.loads(pickle.dumps(CombinedDataset([data, plain], data.classes)))
    assert (len(combined), combined.pixel_metres) == (8, 10)


def test_the_size_is_optional_and_no_part_of_the_content(root, tmp_path):
    pixels = raster_folders(root, 3, crs="EPSG:32633", transform=SENTINEL)
    for name, image in pixels.items():
        save_raster(tmp_path / "plain" / name, image)
    data = convert(root)
    assert data.content_hash == convert(tmp_path / "plain").content_hash
    manifest = json.loads((data.path / MANIFEST).read_text())
    del manifest["pixel_metres"], manifest["checksum"]
    write_manifest(data.path, manifest)
    assert open_dataset(data.path).pixel_metres is None
