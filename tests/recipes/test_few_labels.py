from pathlib import Path

import numpy as np
import pytest
import torch

import rsfast
from rsfast import RsfastError
from rsfast.data.generated import write_scenes
from rsfast.data.splits import families
from rsfast.inference import features
from rsfast.models.metrics import wilson
from rsfast.models.model_file import read_model
from rsfast.recipes import scoring
from rsfast.recipes.distill import usual_teachers
from rsfast.recipes.frozen import is_frozen
from rsfast.recipes.recipe import FAST, SLT
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import choose_runtime
from tests.data.making import noise, save_raster
from tests.small import FROZEN_NET, NET, OTHER_NET, QUICK, same_weights

TAUGHT = QUICK | {"student": OTHER_NET, "teachers": FROZEN_NET}


def page_of(run):
    return Path(rsfast.report(run, device="cpu")["path"]).read_text()


@pytest.fixture
def looked_at(monkeypatch):
    """How many tiles went through the frozen teacher, call by call."""
    counts, outputs_of = [], features.outputs_of
    monkeypatch.setattr(
        features, "outputs_of", lambda *given: counts.append(len(given[3])) or outputs_of(*given)
    )
    return counts


def test_a_student_learns_the_unlabelled_tiles_from_a_frozen_teacher(data, tmp_path, looked_at):
    pool = write_scenes(tmp_path / "pool", classes=3, per_class=20, size=32, seed=5)
    options = TAUGHT | {"labels_per_class": 4, "epochs": 6, "set": {"learning_rate": 5e-3}}
    run = rsfast.distill(unlabelled=pool, **options)
    assert (run.summary()["unlabelled"], sum(looked_at)) == (60 + 60, 90 + 60)
    assert run.test["interval"] == list(wilson(run.test["oa"], 18))
    teacher = run.record.teacher
    assert rsfast.evaluate(teacher.model, device="cpu")["test"]["oa"] == pytest.approx(
        teacher.test["oa"], abs=0.06
    )
    own, taught = (
        [each["label"] for each in rsfast.predict(m, pool, device="cpu")] for m in (run, teacher.model)
    )
    assert len(set(taught)) == 3
    assert np.mean(np.array(own) == taught) > 0.7
    assert rsfast.evaluate(run, device="cpu")["test"] == run.test
    with pytest.raises(RsfastError, match="has seen every image"):
        rsfast.evaluate(run, rsfast.convert(pool), device="cpu")

    rsfast.distill(data, unlabelled=pool, seed=1, **options | {"epochs": 1})
    assert sum(looked_at) == 90 + 60


def test_withheld_labels_have_no_effect(data):
    setup = Setup(data, choose_runtime("cpu"), labels_per_class=3).with_unlabelled()
    assert np.bincount(setup.labels("train")).tolist() == [3, 3, 3]
    assert np.flatnonzero(setup.learnt.data.labels >= 0).tolist() == setup.split.train.tolist()
    sampler = setup.stage_sampler(FAST.stage)
    assert sampler.class_counts.tolist() == [3, 3, 3]
    other = Setup(data, choose_runtime("cpu"), labels_per_class=3, seed=1).split
    assert other.test.tolist() == setup.split.test.tolist()
    assert other.train.tolist() != setup.split.train.tolist()


def test_a_killed_run_keeps_its_features(data, looked_at, monkeypatch, tmp_path):
    monkeypatch.setattr(features, "TILES_PER_FILE", 30)
    write = features.Features._write

    def killed(*given):
        write(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(features.Features, "_write", killed)
        with pytest.raises(KeyboardInterrupt):
            rsfast.distill(labels_per_class=4, **TAUGHT)
    resumed = rsfast.distill(labels_per_class=4, **TAUGHT)
    assert looked_at == [30, 30, 30]
    monkeypatch.setenv("RSFAST_HOME", str(tmp_path / "other"))
    assert same_weights(resumed.model, rsfast.distill(data, labels_per_class=4, **TAUGHT).model)


def test_the_teacher_uses_the_bands_that_its_backbone_cannot_see(tmp_path):
    for number in range(60):
        pixels = noise((16, 16, 6), "uint16", 3000)
        pixels[..., 4] += 1500 * (number % 2)
        save_raster(tmp_path / "six" / "ab"[number % 2] / f"{number}.tif", pixels)
    assert rsfast.teach(rsfast.convert(tmp_path / "six"), teachers=FROZEN_NET, **QUICK).test["oa"] == 1


def test_which_teachers_are_frozen_and_which_are_usual(data):
    assert all(map(is_frozen, ["dinov2", "vit_base_patch14_dinov2.lvd142m", "frozen:r18"]))
    assert not any(map(is_frozen, ["r18", "vit", "hscnn", "some/model.safetensors"]))
    cpu = choose_runtime("cpu")
    assert usual_teachers(Setup(data, cpu), FAST) == ["dinov2"]
    assert usual_teachers(Setup(data, cpu, labels_per_class=2).with_unlabelled(), FAST) == ["dinov2b"]
    assert usual_teachers(Setup(data, cpu), SLT) == ["teacher"]
    assert usual_teachers(Setup(data, cpu, pretrained=False), FAST) == ["teacher"]


def test_trained_and_frozen_teachers_share_a_pool(data):
    for teachers in [NET], [f"frozen:{OTHER_NET}", NET]:
        run = rsfast.distill(labels_per_class=6, **TAUGHT | {"teachers": teachers})
        assert (run.record.unlabelled, [each.name for each in run.record.teacher.members]) == (54, teachers)
    assert "Unlabelled tiles" in page_of(run)


def test_folds_keep_groups_whole_and_test_each_image_once(scenes, tmp_path):
    rows = [
        f"{path},{path.parent.name},{number // 4}" for number, path in enumerate(sorted(scenes.glob("*/*")))
    ]
    (tmp_path / "grouped.csv").write_text("\n".join(["path,label,group", *rows]))
    data = rsfast.convert(tmp_path / "grouped.csv")
    folds = [each.split for each in Setup(data, choose_runtime("cpu"), folds=4).fold_setups]
    assert sorted(np.concatenate([each.test for each in folds])) == list(range(90))
    assert all(16 <= len(each.test) <= 30 and len(each.train) == 90 - len(each.test) for each in folds)
    assert not any(np.isin(families(data)[each.train], families(data)[each.test]).any() for each in folds)


def test_cross_validation_says_whose_scores_it_gives(data, home):
    of_teacher = rsfast.distill(train_ratio=1, **TAUGHT)
    assert (of_teacher.record.cross_validated, of_teacher.test) == ("teacher", of_teacher.record.teacher.test)
    of_student, alone = rsfast.distill(folds=2, **TAUGHT), rsfast.train(model=NET, folds=2, **QUICK)
    assert [each.record.cross_validated for each in (of_student, alone)] == ["student", "model"]
    for run, count in (of_teacher, 5), (of_student, 2), (alone, 2):
        folds = run.summary()["folds"]
        assert (len(folds), run.test["samples"], len(read_model(run.model).card.seen)) == (count, 90, 90)
        assert sum(each["oa"] * each["samples"] for each in folds) == pytest.approx(90 * run.test["oa"])
    assert len(list(home.glob("runs/*"))) == 5
    assert "over 5 folds" in page_of(of_teacher)


def test_cross_validation_finds_nothing_in_random_labels(scenes, tmp_path):
    labels = np.random.default_rng(0).choice(list("ab"), 90)
    rows = [f"{path},{label}" for path, label in zip(sorted(scenes.glob("*/*")), labels, strict=True)]
    (tmp_path / "random.csv").write_text("\n".join(["path,label", *rows]))
    run = rsfast.teach(rsfast.convert(tmp_path / "random.csv"), teachers=FROZEN_NET, folds=3, **QUICK)
    fitted = [each["label"] for each in rsfast.predict(run, scenes, device="cpu")]
    assert run.test["oa"] < 0.6 < 0.7 < np.mean(labels == fitted)


@pytest.mark.parametrize(
    "options",
    [
        {"folds": 1},
        {"folds": 91},
        {"folds": 3, "train_ratio": 0.5},
        {"train_ratio": 1, "protocol": "paper"},
        {"labels_per_class": 0},
    ],
    ids=str,
)
def test_contradictory_options(data, options):
    with pytest.raises(RsfastError, match=r"--folds|--protocol|--labels-per-class"):
        rsfast.train(model=NET, **QUICK | options)


def test_a_model_is_calibrated_on_validation_images_and_keeps_its_labels(scenes, tmp_path, monkeypatch):
    data = rsfast.convert(write_scenes(tmp_path / "more", classes=3, per_class=120, size=32))
    options = QUICK | {
        "model": OTHER_NET,
        "epochs": 4,
        "set": {"learning_rate": 5e-3, "label_smoothing": 0.4},
    }
    calibrated = rsfast.train(data, **options)
    monkeypatch.setattr(scoring, "calibrate", lambda *_: None)
    plain = rsfast.train(data, out=tmp_path / "plain", **options)
    assert calibrated.record.confusion == plain.record.confusion
    assert calibrated.record.calibration_error < plain.record.calibration_error / 2


@pytest.mark.parametrize("name", [NET, "test_vit", "hscnn"])
def test_embeddings_are_what_the_classifier_is_given(data, scenes, name):
    model = rsfast.load_model(rsfast.train(model=name, **QUICK), "cpu")
    rows, head = model.embed(scenes / "lake"), model.module.networks[0].body.get_classifier()
    assert rows.shape == (30, head.in_features)
    confidences = [each["confidence"] for each in model.predict(scenes / "lake")]
    assert head(torch.from_numpy(rows)).softmax(1).amax(1).tolist() == pytest.approx(confidences, abs=1e-4)


def test_dinov2_knows_real_imagery_of_many_bands(real_data):
    data = rsfast.convert("eurosat-ms", source=real_data / "EuroSATallBands-sample.zip")
    assert rsfast.teach(data, teachers="dinov2", train_ratio=1).test["oa"] > 0.75
