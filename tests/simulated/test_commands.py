"""Every command that takes a device finds the card by itself, works on it, and agrees with the CPU."""

import csv
import math
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

import rsfast
from rsfast.api import demo
from rsfast.benchmarks import augment, convert, inference, loader, mapping
from rsfast.data.generated import write_scenes
from rsfast.inference import engine as engines
from rsfast.models.names import TEACHERS
from rsfast.runtime.files import read_json
from rsfast.training import loop
from rsfast.training.step import Step
from tests.small import FROZEN_NET, NET, OTHER_NET, same_weights

QUICK = {"pretrained": False, "epochs": 1, "batch_size": 8}


@pytest.fixture(autouse=True)
def graphs_for_short_jobs(monkeypatch):
    monkeypatch.setitem(engines.PIXELS_PER_BATCH, "gpu", 16 * 32**2)
    monkeypatch.setattr(engines, "BATCHES_WORTH_A_GRAPH", 0)


@contextmanager
def working_on(card, replays=0):
    operations_before, replays_before = card.operations, card.replays
    yield
    assert card.operations > operations_before
    assert card.replays >= replays_before + replays


def losses(run):
    with (run.path / "curves.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    """On the CPU, and for long enough that its labels are no close calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSFAST_HOME", str(tmp_path_factory.mktemp("home")))
        options = QUICK | {"epochs": 6, "set": {"learning_rate": 5e-3}, "device": "cpu"}
        return rsfast.train(rsfast.convert(scenes), model=OTHER_NET, **options)


def test_train(card, data):
    options = QUICK | {"model": NET, "epochs": 2}
    with working_on(card, replays=10):
        run = rsfast.train(**options)
    assert read_json(run.path / "environment.json")["device"] == "cuda"
    assert losses(run) == pytest.approx(losses(rsfast.train(device="cpu", **options)), rel=0.02)


def test_graphs_change_no_result(card, data, tmp_path, monkeypatch):
    with working_on(card, replays=4):
        graphed = rsfast.train(model="hscnn", out=tmp_path / "graphed", **QUICK)
    monkeypatch.setenv("RSFAST_EAGER", "1")
    captures = card.captures
    assert same_weights(rsfast.train(model="hscnn", out=tmp_path / "eager", **QUICK).model, graphed.model)
    assert card.captures == captures


def test_an_interrupted_run_ends_like_an_unbroken_one(card, data, tmp_path, monkeypatch, capsys):
    options, epoch = QUICK | {"model": "hscnn", "epochs": 2}, Step.epoch  # it has dropout

    def interrupted(step, number):
        if number == 1:
            raise KeyboardInterrupt
        return epoch(step, number)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "epoch", interrupted)
        patch.setattr(loop, "SHARE_OF_TIME_FOR_CHECKPOINTS", math.inf)
        with pytest.raises(KeyboardInterrupt):
            rsfast.train(**options)
    with working_on(card, replays=4):
        resumed = rsfast.train(**options)
    assert "resuming after epoch 1 of 2" in capsys.readouterr().err
    assert same_weights(resumed.model, rsfast.train(out=tmp_path / "unbroken", **options).model)


def test_teach_and_distill(card, data):
    with working_on(card, replays=8):
        teachers = rsfast.teach(teachers=[NET, OTHER_NET], **QUICK)
    assert rsfast.evaluate(teachers.model, device="cpu")["test"]["oa"] == teachers.test["oa"]
    options = QUICK | {"student": OTHER_NET, "teachers": [teachers.model]}
    with working_on(card, replays=4):
        student = rsfast.distill(**options)
    assert losses(student) == pytest.approx(losses(rsfast.distill(device="cpu", **options)), rel=0.02)


def test_a_frozen_teacher_a_pool_and_suggestions(card, data, tmp_path):
    pool = write_scenes(tmp_path / "pool", classes=3, per_class=10, size=32, seed=5)
    options = QUICK | {"student": OTHER_NET, "teachers": FROZEN_NET, "unlabelled": pool}
    with working_on(card, replays=8):
        student = rsfast.distill(**options)
    assert losses(student) == pytest.approx(losses(rsfast.distill(device="cpu", **options)), rel=0.05)
    with working_on(card):
        assert len(rsfast.suggest(student, pool, count=3)["suggestions"]) == 3
        assert len(rsfast.suggest(student.record.teacher.model, count=3)["suggestions"]) == 3
        found = rsfast.load_model(student).embed(pool)
    assert found == pytest.approx(rsfast.load_model(student, "cpu").embed(pool), abs=1e-2)


def test_two_speed_and_update(card, data, tmp_path):
    with working_on(card, replays=1):
        run = rsfast.two_speed(data, slow=OTHER_NET, **QUICK)
    assert [each["version"] for each in run.metrics["stages"]] == ["0.1", "1.0", "1.1", "2.0"]
    more = rsfast.convert(write_scenes(tmp_path / "more", classes=4, per_class=10, size=32, seed=1))
    with working_on(card, replays=1):
        updated = rsfast.update(run.model, more, epochs=1, batch_size=8)
    assert updated.metrics["version"] == "2.1"
    assert updated.metrics["comparison"]["earlier"]["old"] == run.test


@pytest.mark.parametrize("tta", [False, True])
def test_evaluate(card, data, trained, tta):
    with working_on(card):
        found = rsfast.evaluate(trained.model, tta=tta)
    assert found["confusion"] == rsfast.evaluate(trained.model, tta=tta, device="cpu")["confusion"]
    assert found["test"]["oa"] > 0.5


def test_predict(card, scenes, trained):
    with working_on(card, replays=1):  # each of the turns is a call
        found = rsfast.predict(trained.model, scenes, tta=True)
    expected = rsfast.predict(trained.model, scenes, tta=True, device="cpu")
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    confidences = [each["confidence"] for each in expected]
    assert [each["confidence"] for each in found] == pytest.approx(confidences, abs=1e-3)


def test_map(card, scenes, trained, tmp_path):
    tiles = [np.array(Image.open(path)) for path in sorted(scenes.glob("*/*"))[::10]]
    pixels = np.block([[each.transpose(2, 0, 1) for each in tiles[row::3]] for row in range(3)])
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    with rasterio.open(tmp_path / "scene.tif", "w", "GTiff", 96, 96, 3, dtype="uint8", **place) as scene:
        scene.write(pixels)

    def classes(name, **options):
        rsfast.map(trained.model, tmp_path / "scene.tif", tmp_path / name, stride=16, tta=True, **options)
        with rasterio.open(tmp_path / name) as result:
            return result.read(1)

    with working_on(card, replays=1):
        found = classes("card.tif")
    assert np.array_equal(found, classes("cpu.tif", device="cpu"))
    assert len(np.unique(found)) > 1


def test_export_leaves_the_card_alone(card, data, trained, tmp_path):
    exported = rsfast.export(trained.model, tmp_path / "model.onnx")
    assert exported["bytes"] > 0
    assert card.operations == 0


def test_report(card, data, trained, tmp_path):
    with working_on(card, replays=1):
        report = rsfast.report(trained, out=tmp_path / "report.html")
    assert not report["missing"]
    assert torch.cuda.get_device_name() in Path(report["path"]).read_text()


def test_reproduce(card, data, tmp_path):
    (tmp_path / "own.toml").write_text(
        'title = "Own"\nseeds = 1\ncolumns = [{ data = "nwpu45", train_ratio = 0.8 }]\n'
        f'rows = [{{ name = "alone", command = "train", model = "{OTHER_NET}" }}]\n'
    )
    with working_on(card, replays=4):
        result = rsfast.reproduce(tmp_path / "own.toml", data, seeds=1, **QUICK)
    assert result["environment"]["device"] == "cuda"
    assert [each["row"] for each in result["rows"]] == ["alone"]


def test_doctor(card):
    with working_on(card, replays=1):
        findings = rsfast.doctor()
    assert findings["ok"], findings["paths"]
    assert {"GPU", "CUDA graphs", "bf16"} <= {each["name"] for each in findings["paths"] if each["active"]}


def test_demo(card, monkeypatch, capsys):
    monkeypatch.setattr(demo, "TEACHERS", (OTHER_NET,))
    monkeypatch.setattr(demo, "STUDENT", OTHER_NET)
    monkeypatch.setattr(demo, "write_scenes", lambda folder, **_: write_scenes(folder, 3, 20, 32))
    with working_on(card, replays=10):
        run = rsfast.demo()
    assert run.test["oa"] > 0.5


@pytest.mark.parametrize("split", ["train", "test"])
def test_batches(card, data, split):
    found, expected = (list(rsfast.batches(data, split, 16, device=each)) for each in (None, "cpu"))
    assert all(tensor.is_cuda for batch in found for tensor in batch)
    torch.testing.assert_close(
        [[each.cpu() for each in batch] for batch in found], expected, rtol=0, atol=0.01
    )


@pytest.fixture
def small_benchmarks(monkeypatch):
    monkeypatch.setitem(TEACHERS, "teacher", (OTHER_NET,))
    for suite in augment, convert, loader:
        monkeypatch.setattr(suite, "SIDES", (32,))
    for suite in inference, mapping:
        monkeypatch.setattr(suite, "SIDE", 32)
    monkeypatch.setattr(mapping, "DISTINCT_IMAGES", 6)
    monkeypatch.setattr(augment, "BATCH", 4)
    # DALI talks to the driver itself.
    monkeypatch.setattr(loader, "find_spec", lambda name: None)


def test_bench_inference(card, small_benchmarks):
    with working_on(card, replays=1):
        rows = rsfast.bench("inference", NET, images=4)["rows"]
    assert {"rsfast", "rsfast bf16", "plain"} <= {row["implementation"] for row in rows}
    assert all(row["relative_error"] < (1e-4 if row["precision"] == "fp32" else 0.3) for row in rows)


@pytest.mark.parametrize("suite", ["train", "distill"])
def test_bench_training(card, small_benchmarks, tmp_path, suite):
    torch.manual_seed(0)  # for the peers' draws
    data = rsfast.convert(write_scenes(tmp_path / "few", classes=2, per_class=8, size=32))
    with working_on(card, replays=1):
        rows = rsfast.bench(suite, OTHER_NET, images=8, data=data)["rows"]
    found = {row["implementation"]: row["loss"] for row in rows}
    assert [found["tuned"], found["plain"]] == pytest.approx([found["rsfast"]] * 2, rel=0.3)


@pytest.mark.parametrize("suite", ["augment", "loader", "map"])
def test_bench_of_pixels(card, small_benchmarks, suite):
    with working_on(card):
        rows = rsfast.bench(suite, OTHER_NET, images=20)["rows"]
    assert "rsfast" in {row["implementation"] for row in rows}
    assert all(row["images_per_second"] > 0 for row in rows)


def test_the_command_line(card, data, trained):
    command = [sys.executable, "-m", "tests.simulated", "--capability", "7.5", "evaluate", trained.model]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Simulated card: 0 operations" not in done.stderr
    assert "Simulated card: " in done.stderr
