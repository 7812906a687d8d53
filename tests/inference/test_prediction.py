import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast import RsfastError
from rsfast.data.generated import write_scenes
from rsfast.inference import engine as engines
from rsfast.inference.predictor import Predictor, UnreadableImagesError
from rsfast.models.model_file import read_model
from rsfast.models.network import Network
from rsfast.runtime.files import read_json
from tests.small import NET, QUICK


@pytest.fixture
def run(scenes):
    return rsfast.train(rsfast.convert(scenes, size=24), model=NET, **QUICK | {"epochs": 5})


def test_a_file_gives_one_tensor_in_evaluation_and_prediction(run, scenes, monkeypatch):
    inputs, forward = [], Network.forward
    monkeypatch.setattr(
        Network, "forward", lambda network, images: inputs.append(images) or forward(network, images)
    )
    evaluation = rsfast.evaluate(run.model, device="cpu")
    evaluated = inputs[-1]
    paths = read_json(run.path / "split.json")["test"]
    predictions = rsfast.predict(run.model, [scenes / path for path in paths], device="cpu")
    assert evaluated.shape == (18, 3, 24, 24)
    assert torch.equal(inputs[-1], evaluated)
    right = [path.startswith(each["label"]) for path, each in zip(paths, predictions, strict=True)]
    assert sum(right) / len(right) == evaluation["test"]["oa"]


def test_the_model_file_is_all_that_prediction_needs(run, scenes, home, tmp_path):
    model = shutil.copy(run.model, tmp_path / "mine.safetensors")
    shutil.rmtree(home)
    archive = shutil.make_archive(tmp_path / "lakes", "zip", scenes / "lake")
    from_folder, from_zip = (
        rsfast.load_model(model).predict(each, top=9) for each in (scenes / "lake", archive)
    )
    assert len(from_folder) == 30
    assert [each["top"] for each in from_folder] == [each["top"] for each in from_zip]
    confidences = [guess["confidence"] for guess in from_folder[0]["top"]]
    assert confidences == sorted(confidences, reverse=True)
    assert sum(confidences) == pytest.approx(1)


def test_a_large_job_takes_the_engine_and_gives_the_same_answers(run, scenes, monkeypatch):
    model = rsfast.load_model(run.model, device="cpu")
    monkeypatch.setitem(engines.PIXELS_PER_BATCH, "cpu", 16 * 24**2)
    monkeypatch.setitem(engines.PIXELS_WORTH_AN_ENGINE, "cpu", 50 * 24**2)
    small, large = model.predict(scenes / "lake"), model.predict(scenes)[60:]
    assert [each.engine for each in model.engine.routes.values()] == ["pytorch", "openvino"]
    assert large == [pytest.approx(each, abs=1e-4) for each in small]


def test_an_unreadable_file_costs_no_other_result_and_names_stay_text(run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(scenes.rglob("*.png")), "=1+1.png")
    (tmp_path / "broken.png").write_bytes(b"no picture")
    with pytest.raises(UnreadableImagesError, match=r"broken\.png") as raised:
        rsfast.predict(run.model, ["broken.png", "=1+1.png"], top=2, out="labels.csv")
    with (tmp_path / "labels.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert list(row) == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert (row["path"], row["label"]) == ("'=1+1.png", raised.value.predictions[0]["label"])


def test_evaluation_matches_classes_by_name_and_leaves_out_what_was_seen(run, scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "fewer", ignore=shutil.ignore_patterns("fields"))
    evaluation = rsfast.evaluate(run.model, rsfast.convert(tmp_path / "fewer", size=24), device="cpu")
    assert evaluation["confusion"] == [[0, 0, 0], *run.metrics["confusion"][1:]]


def test_evaluation_knows_a_seen_image_that_comes_with_an_alpha_band(run, scenes, tmp_path):
    for path in shutil.copytree(scenes, tmp_path / "opaque").rglob("*.png"):
        Image.open(path).convert("RGBA").save(path)
    evaluation = rsfast.evaluate(run.model, rsfast.convert(tmp_path / "opaque", size=24), device="cpu")
    assert evaluation["confusion"] == run.metrics["confusion"]


def test_a_dataset_that_was_made_anew_adds_nothing_to_the_runs_test_set(run, scenes, tmp_path):
    shifted = shutil.copytree(scenes, tmp_path / "shifted")
    for path in list(shifted.rglob("*.png")):
        Image.fromarray(np.roll(Image.open(path), 1, axis=0)).save(path.with_stem(f"{path.stem}-shifted"))
    data = rsfast.convert(shifted, name="scenes", size=24)
    assert rsfast.evaluate(run.model, device="cpu")["confusion"] == run.metrics["confusion"]
    assert rsfast.evaluate(run.model, data, device="cpu")["test"]["samples"] == 90 + 18

    rsfast.convert(write_scenes(tmp_path / "other", 3, per_class=2, size=24, seed=1), name="scenes")
    with pytest.raises(RsfastError, match=r"none of the run's test images.*--data scenes"):
        rsfast.evaluate(run.model)


def test_evaluation_takes_either_spelling_of_a_band(run):
    card, data = read_model(run.model).card, rsfast.open_dataset()
    data.bands = "B04", "B03", "B02"
    replace(card, bands=("B4", "B3", "B2")).check_input(data)
    with pytest.raises(RsfastError, match="takes uint8 bands B2, B3, B4"):
        replace(card, bands=("B2", "B3", "B4")).check_input(data)


def test_predictions_replace_earlier_ones_but_never_a_table_of_labels(run, scenes, tmp_path):
    out, labels = tmp_path / "out.csv", "Filename;Class\na.png;lake\n"
    for folder, lines in (scenes, 91), (scenes / "lake", 31):
        rsfast.predict(run.model, folder, out=out, device="cpu")
        assert len(out.read_text().splitlines()) == lines
    out.write_text(labels)
    with pytest.raises(RsfastError, match="not as rsfast wrote it"):
        rsfast.predict(run.model, scenes, out=out, device="cpu")
    assert out.read_text() == labels


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (4, {"size": 24}, "does not know these classes.*town"),
        (3, {}, "takes 24x24 px.*--size"),
        (3, {"size": 24, "bands": "1,2"}, "red, green, blue"),
    ],
)
def test_evaluation_refuses_data_of_another_kind(run, tmp_path, classes, options, message):
    other = rsfast.convert(write_scenes(tmp_path / "other", classes, per_class=2, size=32, seed=1), **options)
    with pytest.raises(RsfastError, match=message):
        rsfast.evaluate(run.model, other)


def test_rows_reach_the_disk_as_they_are_made_and_an_earlier_table_outlives_a_stop(
    run, scenes, tmp_path, monkeypatch
):
    def stopping(predictor, paths, logits, top, made=Predictor._predictions):
        if lines := partial.read_text().splitlines():
            raise KeyboardInterrupt(len(lines))
        return made(predictor, paths, logits, top)

    out, partial = tmp_path / "labels.csv", tmp_path / "labels.partial.csv"
    out.write_text("path,label,confidence\n")
    monkeypatch.setitem(engines.PIXELS_PER_BATCH, "cpu", 16 * 24**2)
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "_predictions", stopping)
        with pytest.raises(KeyboardInterrupt, match="17"):
            rsfast.predict(run.model, scenes, out=out, device="cpu")
    assert out.read_text() == "path,label,confidence\n"
    rsfast.predict(run.model, scenes, out=out, device="cpu")
    assert (len(out.read_text().splitlines()), partial.exists()) == (91, False)


def test_averaging_over_turns_makes_the_answer_the_same_however_the_tile_lies(run, scenes, tmp_path):
    tile = Image.open(next(scenes.rglob("*.png"))).resize((24, 24))
    for turn in Image.Transpose:
        tile.transpose(turn).save(tmp_path / f"{turn.name}.png")
    model, tiles = rsfast.load_model(run.model, device="cpu"), list(tmp_path.glob("*.png"))
    plain, averaged = (
        [each["confidence"] for each in model.predict(tiles, tta=tta)] for tta in (False, True)
    )
    assert np.ptp(averaged) < 1e-6 < np.ptp(plain) / 10
    assert rsfast.evaluate(run.model, tta=True)["test"]["samples"] == run.test["samples"]


def test_a_whole_scene_brings_one_note_and_a_tile_none(run, scenes, tmp_path, capsys):
    rsfast.predict(run.model, scenes)
    assert "rsfast map" not in capsys.readouterr().err
    for name in "east.png", "west.png":
        Image.new("RGB", (100, 60)).save(tmp_path / name)
    assert len(rsfast.predict(run.model, [tmp_path / "east.png", tmp_path / "west.png"])) == 2
    notes = capsys.readouterr().err
    assert notes.count("rsfast map") == 1
    assert "east.png is 60x100 px" in notes
