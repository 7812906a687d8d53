"""The tutorials run as they are written, and every other command in the manual parses."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rasterio")  # a GPU host may lack it

import rasterio
import typer
from PIL import Image

from rsfast.cli.main import app, main
from rsfast.data.generated import write_scenes
from rsfast.models import bodies
from rsfast.models.names import TEACHERS
from tests.small import NET

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    lines = re.findall(r"(?:^|-m )rsfast (.*)", blocks.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """One tiny network from scratch stands in for every pretrained one."""

    def follow(name):
        for arguments in commands(ROOT / "docs" / name):
            from_scratch = ["--no-pretrained"] * (arguments[0] in ("train", "teach", "distill", "reproduce"))
            monkeypatch.setattr(sys, "argv", ["rsfast", *arguments, *from_scratch])
            with pytest.raises(SystemExit) as ended:
                main()
            assert not ended.value.code, arguments

    monkeypatch.chdir(tmp_path)
    for name in [*bodies.SHORT_NAMES, *(member for members in TEACHERS.values() for member in members)]:
        monkeypatch.setitem(bodies.SHORT_NAMES, name, NET)
    return follow


def test_the_engineers_tutorial(follow, scenes):
    strips = [
        np.vstack([Image.open(each) for each in sorted(folder.iterdir())])
        for folder in sorted(scenes.glob("*/"))
    ]
    pixels, place = np.hstack(strips), rasterio.Affine(1e-4, 0, 9, 0, -1e-4, 45)
    with rasterio.open("scene.tif", "w", "GTiff", 96, 960, 3, "EPSG:4326", place, "uint8") as scene:
        scene.write(pixels.transpose(2, 0, 1))
    corners = [(0, 0), (32, 0), (32, 960), (0, 960), (0, 0)]
    features = [
        {
            "type": "Feature",
            "properties": {"cover": name},
            "geometry": {
                "type": "Polygon",
                "coordinates": [[place @ (32 * strip + x, y) for x, y in corners]],
            },
        }
        for strip, name in enumerate(["fields", "forest", "lake"])
    ]
    Path("labels.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    follow("tutorial-engineer.md")
    with rasterio.open("cover.tif") as map_:
        assert (map_.read(1) == [0, 0, 1, 1, 2, 2]).mean() > 0.5
    assert Path("cover-int8.onnx").stat().st_size < Path("cover.onnx").stat().st_size
    assert all(
        Path(name).exists() for name in ("sheet.png", "cover.png", "cover.qml", "cover-run/report.html")
    )


def test_the_researchers_tutorial(follow, tmp_path):
    write_scenes(tmp_path / "source" / "2750", classes=2, per_class=200, size=16, suffix=".jpg")
    shutil.make_archive("EuroSAT", "zip", tmp_path / "source")
    follow("tutorial-researcher.md")
    assert json.loads(Path("warmer/metrics.json").read_text())["teacher"]["stored_epochs"] > 0
    assert list(Path("comparison-figures").glob("*.pdf"))
    assert "t = 5" in Path("temperature/table.tex").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for name, *arguments in commands(page):
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
