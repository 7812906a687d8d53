import json

import pytest
import typer
from typer.testing import CliRunner

from rsfast.api.data import describe_dataset
from rsfast.cli.chips import chips
from rsfast.cli.data import convert, print_dataset
from tests.data.making import class_folders, noise, save_raster


def test_convert_prints_json_and_the_dataset_can_be_described(tmp_path, home, capsys):
    class_folders(tmp_path / "scenes")
    (tmp_path / "scenes/a/broken.jpg").touch()
    app = typer.Typer()
    app.command()(convert)
    options = [
        "--name",
        "mine",
        "--size",
        "4",
        "--bands",
        "blue,1",
        "--format",
        "dali",
        "--skip-bad",
        "--json",
    ]
    assert json.loads(CliRunner().invoke(app, [str(tmp_path / "scenes"), *options]).stdout) == {
        "name": "mine",
        "path": str(home / "datasets" / "mine"),
        "samples": 6,
        "classes": ["a", "b"],
        "shape": [4, 4, 2],
        "dtype": "uint8",
        "bands": ["blue", "red"],
        "pixel_metres": None,
        "format": "dali",
        "skipped": 1,
    }
    print_dataset(describe_dataset("mine"))
    printed = capsys.readouterr().out
    assert "6 images (1 skipped) in 2 classes" in printed
    assert ["all", "6"] in [line.split() for line in printed.splitlines()]


def test_chips_prints_what_convert_does(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pytest.importorskip("pyogrio")
    grid = rasterio.Affine(0.001, 0, 10, 0, -0.001, 50)
    save_raster(tmp_path / "scene.tif", noise((32, 32, 3)), crs="EPSG:4326", transform=grid)
    features = [
        {"type": "Feature", "properties": {"code": code}, "geometry": {"type": "Point", "coordinates": at}}
        for code, at in ((1, [10.01, 49.99]), (2, [10.02, 49.98]))
    ]
    (tmp_path / "plots.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    app = typer.Typer()
    app.command()(chips)
    options = f"--labels {tmp_path}/plots.geojson --field code --size 8 --name mine --bands 2 --json".split()
    printed = json.loads(CliRunner().invoke(app, [str(tmp_path / "scene.tif"), *options]).stdout)
    expected = {"name": "mine", "samples": 2, "classes": ["1", "2"], "shape": [8, 8, 1], "skipped": 0}
    assert {key: printed[key] for key in expected} == expected
