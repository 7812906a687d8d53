import base64
import io
import json
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

import rsfast
from rsfast import RsfastError
from rsfast.cli.main import main
from rsfast.data.generated import write_scenes
from rsfast.reporting import inspection, plates
from rsfast.reporting.naming import without_folders
from rsfast.reporting.reading import record_of
from rsfast.reporting.stopwatch import Stopwatch
from rsfast.runs.folder import Run
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.files import write_json
from tests.data.making import noise, save_raster
from tests.small import NET, OTHER_NET, QUICK

pytestmark = pytest.mark.usefixtures("brief_timing")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html, self.text, self.tags, self.images = Path(path).read_text("utf-8"), "", set(), []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(dict(attributes))

    def handle_data(self, data):
        self.text += data

    def texts_of_figure(self, title):
        source = next(image["src"] for image in self.images if image["alt"] == title)
        svg = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
        return [each.text for each in svg.findall(".//{*}text")]


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("rsfast.reporting.stopwatch.ROUNDS", 1)


@pytest.fixture(scope="module")
def distilled_home(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp("distilled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSFAST_HOME", str(folder / "first"))
        rsfast.distill(rsfast.convert(scenes), student=NET, teachers=[OTHER_NET, NET], **QUICK)
    return (folder / "first").rename(folder / "moved")  # so no path that the runs recorded still holds


@pytest.fixture
def runs(distilled_home, home):
    shutil.copytree(distilled_home, home)
    return {kind: Run.find(next(home.glob(f"runs/{kind}-*"))) for kind in ("distill", "teach", "train")}


def record(run):
    return record_of(run, Stopwatch(choose_runtime("cpu")), detailed=True)


def test_a_distilled_run_gets_every_figure(runs, home, monkeypatch, capsys):
    run, settings = runs["distill"], matplotlib.rcParams.copy()
    monkeypatch.setattr(sys, "argv", ["rsfast", "report", str(run.model), "--device", "cpu", "--json"])
    with pytest.raises(SystemExit, match="0"):
        main()
    result = json.loads(capsys.readouterr().out)
    assert (result["path"], result["missing"]) == (str(run.path / "report.html"), [])
    names = (
        "accuracy-size accuracy-speed accuracy-training-time precision-oa loss accuracy sweep-oa sweep-loss "
        "confusion saliency mistakes tsne"
    )
    figures = list(map(Path, result["figures"]))
    assert {each.name for each in figures} == {
        f"{n}.{form}" for n in names.split() for form in ("pdf", "png")
    }
    assert {each.read_bytes()[:4] for each in figures} == {b"%PDF", b"\x89PNG"}
    assert b"/Subtype /Image" not in (figures[0].parent / "confusion.pdf").read_bytes()

    page = Page(result["path"])
    for scores in run.test, run.metrics["teacher"]["test"]:
        assert f"{100 * scores['oa']:.2f}" in page.text
    assert {f"{NET} student", "teacher", NET, OTHER_NET} <= {*page.texts_of_figure("Accuracy against speed")}
    assert all(image["src"].startswith("data:") for image in page.images)
    assert not page.tags & {"script", "link"}
    assert not re.search("Paper protocol|Not comparable", page.text)
    assert str(home.parent.parent) not in page.html
    assert dict(matplotlib.rcParams.items()) | {"backend": 0} == dict(settings.items()) | {"backend": 0}


@pytest.mark.parametrize("kind", ["distill", "teach"])
def test_the_mistakes_are_the_most_confident_ones(runs, scenes, kind):
    run = runs[kind]
    tested = [scenes / path for path in json.loads((run.path / "split.json").read_text())["test"]]
    answers = zip(tested, rsfast.predict(run.model, tested, device="cpu"), strict=True)
    wrong = {
        path.name: (path.parent.name, f"→ {answer['label']}", answer["confidence"])
        for path, answer in answers
        if answer["label"] != path.parent.name
    }
    tiles = record(run).inspection.mistakes.tiles
    assert len(tiles) == len(wrong) > 1
    assert all(tile.lines[:2] == wrong[tile.lines[-1]][:2] for tile in tiles)
    assert (np.diff([wrong[tile.lines[-1]][2] for tile in tiles]) < 1e-6).all()


def test_an_ensemble_uses_its_members_runs_and_does_without_them(runs, home, monkeypatch):
    monkeypatch.setattr(inspection, "LEAST_SAMPLE", 9)
    monkeypatch.setattr(inspection, "MOST_SAMPLE", 9)
    whole = record(runs["teach"])
    assert list(whole.curves) == [OTHER_NET, NET]
    assert "among 18 test images" in whole.inspection.mistakes.caption
    assert np.bincount(whole.inspection.embedding.labels).tolist() == [3, 3, 3]
    assert whole.result.parameters == sum(member.parameters for member in whole.relatives)

    shutil.rmtree(next(home.glob(f"runs/train-{NET}-*")))
    partial = record(runs["teach"])
    assert list(partial.curves) == [OTHER_NET]
    assert NET in partial.missing[0]
    assert "a sample of 9 test images" in partial.inspection.mistakes.caption


def test_a_changed_teacher_or_dataset_is_not_used(runs, tmp_path, home):
    shutil.copy(runs["train"].model, runs["teach"].model)
    shutil.rmtree(home / "datasets")
    rsfast.convert(write_scenes(tmp_path / "scenes", classes=3, per_class=30, size=32, seed=1))
    found = record(runs["distill"])
    assert ["has changed" in sentence for sentence in found.missing] == [True, True]
    assert found.inspection is None
    assert [(each.name, each.parameters) for each in found.relatives] == [
        ("teacher", None),
        (OTHER_NET, None),
        (NET, None),
    ]


def test_a_page_says_what_is_gone_and_drops_only_its_own_old_figures(runs, home, tmp_path):
    for folder in runs["teach"].path, home / "datasets":
        shutil.rmtree(folder)
    figures = tmp_path / "page-figures"
    write_json(figures / ".written.json", ["tsne.png"])
    for name in "tsne.png", "mine.png":
        (figures / name).touch()
    page = Page(rsfast.report(runs["distill"], out=tmp_path / "page.html", device="cpu")["path"])
    assert re.search(r"The teacher \(teach-\S+\) is gone.*The dataset 'scenes' is gone", page.text, re.S)
    assert "forest" in page.texts_of_figure("Confusion matrix")
    assert str(tmp_path.parent) not in page.html
    assert [(figures / name).exists() for name in ("tsne.png", "mine.png")] == [False, True]


def test_several_runs_with_other_test_sets_and_protocols(runs, monkeypatch):
    monkeypatch.setattr("rsfast.api.report.DETAILED_RUNS", 0)
    monkeypatch.setattr("rsfast.reporting.page.DETAILED_RUNS", 0)
    other = rsfast.train(model=NET, train_ratio=0.5, protocol="paper", **QUICK)
    page = Page(rsfast.report([runs["teach"], other, runs["train"].path], device="cpu")["path"])
    assert re.search("Paper protocol.*Not comparable.* 2 different test sets", page.text, re.S)
    assert re.search("Test set A.*3test_.*Test set B.*2test_", page.text, re.S)
    assert page.html.count("<mark>") == 1
    texts = page.texts_of_figure("Accuracy against data share")
    assert {"paper protocol; different test sets: not comparable", f"{NET}, set B"} <= {*texts}


def test_two_step_training(data):
    found = record(rsfast.train(data, model=NET, recipe="fst", protocol="paper", **QUICK))
    assert [stage.stage for stage in found.stages] == ["step 1", "step 2"]
    assert [(row["step"], "test_oa" in row) for row in found.curves[f"{NET} (fst)"]] == [
        (1, False),
        (2, True),
    ]


def test_two_speed_and_an_update_with_a_new_class(data, tmp_path):
    run = rsfast.two_speed(data, slow=NET, **QUICK)
    found = record(run)
    stages = [stage for stage in found.stages if stage.name == "two-speed"]
    assert [stage.stage for stage in stages] == ["T1", "T2", "T3", "T4"]
    assert (np.diff([stage.data_share for stage in stages]) > 0).all()
    assert (found.sweep.chosen, list(found.curves)) == (run.metrics["weight"], ["hscnn", NET])

    more = rsfast.convert(write_scenes(tmp_path / "more", classes=4, per_class=20, size=32, seed=1))
    found = record(rsfast.update(run.model, more, device="cpu"))
    assert found.missing == []
    assert found.stages[0].stage == "2.1 on all test images"
    assert [heading.split()[0] for heading in found.inspection.saliency.headings] == [
        "image",
        "two-speed",
        "hscnn",
        NET,
    ]


def test_odd_names_stay_text_and_counts_show_in_true_colour(tmp_path):
    classes = ["<script>&", "$\\frac{a$", "森林"]
    for name in classes:
        for number in range(10):
            pixels = noise((16, 16, 4), "uint16", high=9000)
            pixels[..., :2] = 0  # blue and green
            save_raster(tmp_path / "odd" / name / f"<u>{number}.tif", pixels, ("B2", "B3", "B4", "B8"))
    run = rsfast.train(rsfast.convert(tmp_path / "odd"), model=NET, train_ratio=0.6, **QUICK)
    page = Page(rsfast.report(run, device="cpu")["path"])
    assert not page.tags & {"script", "u"}
    assert all(name in page.text for name in [*classes, "<u>"])
    assert {*classes} <= {*page.texts_of_figure("Confusion matrix")}
    source = next(image["src"] for image in page.images if "jpeg" in image["src"][:20])
    picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert np.asarray(picture).mean((0, 1)) == pytest.approx((128, 0, 0), abs=15)


def test_an_experiment_is_shown_as_its_table(tmp_path):
    row = {"row": "/a/b/run/model.safetensors", "column": "aid", "unit": "%", "mean": 0.9, "deviation": 0.01}
    result = {"title": "Table 3", "notes": ["Two runs."], "rows": [row | {"paper": 0.9761}]}
    write_json(tmp_path / "result.json", result)
    page = Page(rsfast.report(tmp_path, device="cpu")["path"])
    assert re.search(r"\srun/model.safetensors90.00 ± 1.0097.61.*Two runs", page.text, re.S)


def test_a_mistaken_chip_is_named_with_its_scene_and_a_file_without_its_folder():
    data = SimpleNamespace(paths=["2024/north.tif/x640_y128", "/private/v1.2/tile.png"])
    held_out = inspection.HeldOut(data, np.arange(2), card=None, device=None)
    assert [held_out.file_name(place) for place in range(2)] == ["north.tif/x640_y128", "tile.png"]


def test_only_absolute_paths_lose_their_folders():
    assert without_folders(r"b0,/home/a b/run/m.st,C:\x\y\m.st") == r"b0,run/m.st,y\m.st"
    assert without_folders("crop / smoothing / on/off/on") == "crop / smoothing / on/off/on"


def test_a_large_confusion_matrix_keeps_the_classes_in_mistakes():
    confusion = np.eye(200, dtype=int)
    confusion[150, 199] = 3
    shown = plates.most_confused(confusion)
    assert len(shown) == plates.MOST_CLASSES
    assert {150, 199} <= {*shown}


def test_bad_input(runs, tmp_path):
    run = runs["train"]
    loose = shutil.copy(run.model, tmp_path)
    (runs["teach"].path / "metrics.json").unlink()
    (runs["distill"].path / "metrics.json").write_text("{")
    for subject, options, message in (
        ([], {}, "No run"),
        (tmp_path / "nothing", {}, "does not exist"),
        (loose, {}, "is no run"),
        (runs["teach"], {}, "has not finished"),
        (runs["distill"], {}, "damaged"),
        (run, {"out": run.model}, r"\.html file"),
    ):
        with pytest.raises(RsfastError, match=message):
            rsfast.report(subject, **options)


def test_the_facts_are_those_of_the_run_and_not_of_its_recipe(data):
    run = rsfast.train(model="hscnn", device="cpu", set={"least_views": 0, "most_views": 1})
    facts = record_of(run, Stopwatch(choose_runtime("cpu")), detailed=False).facts
    assert (facts["Recipe"], facts["First weights"]) == ("fast, 7 epochs", "random")
