import json

import typer
from typer.testing import CliRunner

from rsfast.api.data import describe_dataset
from rsfast.cli.data import convert, print_dataset
from tests.data.making import class_folders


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
