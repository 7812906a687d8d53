import csv
import math
import shutil

import numpy as np
import pytest
import timm
import torch
from filelock import FileLock

import rsfast
from rsfast import RsfastError
from rsfast.data.generated import write_scenes
from rsfast.models.model_file import read_model
from rsfast.runtime.files import read_json
from rsfast.training import loop
from rsfast.training.step import Step
from tests.data.making import needs
from tests.small import NET, OTHER_NET, QUICK, same_weights

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LEARNING = QUICK | {"epochs": 20, "set": {"learning_rate": 5e-3}}


def curves(run):
    with (run.path / "curves.csv").open() as file:
        return list(csv.DictReader(file))


def interrupt_at(monkeypatch, epochs_started):
    started, epoch = [], Step.epoch

    def interrupted(step, number):
        started.append(number)
        if len(started) == epochs_started:
            raise KeyboardInterrupt
        return epoch(step, number)

    monkeypatch.setattr(Step, "epoch", interrupted)
    monkeypatch.setattr(loop, "SHARE_OF_TIME_FOR_CHECKPOINTS", math.inf)
    return started


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_learns_and_its_run_is_complete(data, device):
    run = rsfast.train(model=NET, **LEARNING | {"device": device})
    assert run.test["oa"] > 0.75
    names = {path.name for path in run.path.glob("[!.]*")}
    assert names == {
        "settings.json",
        "environment.json",
        "split.json",
        "curves.csv",
        "metrics.json",
        "model.safetensors",
        "logits.safetensors",
    }
    split = read_json(run.path / "split.json")
    assert [len(split[part]) for part in ("train", "validation", "test")] == [66, 6, 18]
    assert sorted(path for part in split.values() for path in part) == sorted(data.paths)
    assert float(curves(run)[-1]["validation_oa"]) > 0.6
    assert rsfast.evaluate(run.model, device=device)["test"] == run.test


@pytest.mark.parametrize(("recipe", "protocol", "stop"), [("fast", "honest", 3), ("fst", "paper", 6)])
def test_an_interrupted_run_ends_bit_for_bit_like_an_unbroken_one(
    data, tmp_path, monkeypatch, recipe, protocol, stop
):
    options = QUICK | {
        "model": "hscnn",
        "epochs": 4,
        "recipe": recipe,
        "protocol": protocol,
    }  # it has dropout
    unbroken = rsfast.train(out=tmp_path / "unbroken", **options)
    started = interrupt_at(monkeypatch, stop)
    with pytest.raises(KeyboardInterrupt):
        rsfast.train(**options)
    resumed = rsfast.train(**options)
    assert started[stop] == started[stop - 1] > 0
    assert same_weights(resumed.model, unbroken.model)
    assert [row["loss"] for row in curves(resumed)] == [row["loss"] for row in curves(unbroken)]


@pytest.mark.gpu
def test_an_interrupted_run_resumes_on_a_gpu(data, tmp_path, monkeypatch):
    options = QUICK | {"model": NET, "epochs": 4, "device": "cuda"}
    unbroken = rsfast.train(out=tmp_path / "unbroken", **options)
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        rsfast.train(**options)
    resumed, expected = (
        [float(row["loss"]) for row in curves(run)] for run in (rsfast.train(**options), unbroken)
    )
    assert resumed == pytest.approx(expected, rel=0.02)


def test_a_finished_run_is_returned_and_any_change_makes_another(data, scenes, tmp_path):
    first = rsfast.train(model=NET, **QUICK)
    assert rsfast.train(model=NET, **QUICK) == first
    changes = [{"seed": 1}, {"split_seed": 1}, {"epochs": 2}, {"set": {"hue": 0.1}}, {"protocol": "paper"}]
    runs = [first, *(rsfast.train(model=NET, **QUICK | change) for change in changes)]
    rsfast.convert(write_scenes(tmp_path / "other", classes=3, per_class=30, size=32, seed=1), name=data.name)
    runs.append(rsfast.train(model=NET, **QUICK))
    assert len({run.path for run in runs}) == len(runs)
    assert not any(same_weights(first.model, run.model) for run in runs[1:])


def test_out_never_overwrites(data, tmp_path, scenes):
    run = rsfast.train(model=NET, out=tmp_path / "run", **QUICK)
    with pytest.raises(RsfastError, match="differs in seed"):
        rsfast.train(model=NET, out=run.path, seed=1, **QUICK)
    with pytest.raises(RsfastError, match="neither a run nor an empty folder"):
        rsfast.train(model=NET, out=scenes, **QUICK)


def test_two_commands_do_not_share_a_run(data, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(RsfastError, match="Another command"):
        rsfast.train(model=NET, out=tmp_path / "run", **QUICK)


def test_weights_that_cannot_be_fetched_are_never_replaced_by_random_ones(data, home, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", offline)
    with pytest.raises(RsfastError, match=r"could not be fetched.*--no-pretrained"):
        rsfast.train(model="r18", epochs=1)
    assert not list(home.glob("runs/*"))


def test_a_diverging_run_says_so(data, home):
    with pytest.raises(RsfastError, match="the loss became nan"):
        rsfast.train(model=NET, **QUICK, set={"learning_rate": 1e38})
    assert not list(home.glob("runs/*"))


def test_a_last_step_that_diverges_is_not_saved_as_a_model(data, home):
    with pytest.raises(RsfastError, match="diverged"):
        rsfast.train(model=NET, **QUICK | {"batch_size": 99}, set={"learning_rate": 1e38, "head": "random"})
    assert not list(home.glob("runs/*/model.safetensors"))


def test_a_failed_start_leaves_an_empty_folder_free(data, tmp_path):
    (tmp_path / "run").mkdir()
    with pytest.raises(RsfastError, match="no pretrained weights"):
        rsfast.train(model="efficientnet_b8", out=tmp_path / "run")
    assert rsfast.train(model=NET, out=tmp_path / "run", **QUICK).model.exists()


def test_a_run_folder_does_not_shadow_a_model_name(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = rsfast.train(model=NET, out=NET, **QUICK)
    assert rsfast.train(model=NET, out=NET, **QUICK) == run
    assert rsfast.train(model=f"./{NET}", **QUICK).settings()["model"].startswith("file:")


def test_a_classifier_with_its_own_batch_norm_learns(data):
    run = rsfast.train(model="levit_128s", **QUICK)
    assert all(each.any() for each in read_model(run.model).networks[0].head_parameters())


def test_numpys_numbers_and_torchs_devices_will_do(data):
    odd = {"epochs": np.int64(1), "device": torch.device("cpu"), "set": {"learning_rate": np.float64(5e-4)}}
    assert rsfast.train(model=NET, seed=np.int64(0), **QUICK | odd) == rsfast.train(model=NET, **QUICK)


def test_an_unused_validation_folder_does_not_become_test_data(tmp_path):
    for seed, part in enumerate(["train", "val", "test"]):
        write_scenes(tmp_path / "tree" / part, classes=2, per_class=4, size=32, seed=seed)
    run = rsfast.train(rsfast.convert(tmp_path / "tree"), model=NET, protocol="paper", **QUICK)
    assert rsfast.evaluate(run.model, device="cpu")["test"] == run.test


def test_balanced_sampling_shows_a_rare_class_as_often_as_the_others(scenes, tmp_path, monkeypatch):
    shutil.copytree(scenes, tmp_path / "skewed", ignore=shutil.ignore_patterns("lake_00[12]*"))
    shown, epoch = [], Step.epoch

    def watched(step, number):
        shown.append(torch.cat([drawn.labels for drawn in step.sampler.batches(number)]).eq(2).float().mean())
        return epoch(step, number)

    monkeypatch.setattr(Step, "epoch", watched)
    data = rsfast.convert(tmp_path / "skewed")
    for balance in "none", "sampling":
        rsfast.train(data, model=NET, set={"balance": balance}, **QUICK)
    assert shown[0] < 0.2 < 0.28 < shown[1]


def test_too_few_images_are_refused(tmp_path):
    data = rsfast.convert(write_scenes(tmp_path / "few", classes=2, per_class=2, size=32))
    with pytest.raises(RsfastError, match="one training image"):
        rsfast.train(data, model=NET, **QUICK)


def test_the_callers_random_stream_is_left_alone(data):
    before = torch.get_rng_state()
    rsfast.load_model(rsfast.train(model="hscnn", **QUICK).model)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_file_trains_on_and_keeps_its_classes_by_name(data, scenes, tmp_path):
    first = rsfast.train(model=NET, **QUICK)
    source = write_scenes(tmp_path / "renamed", classes=3, per_class=30, size=32, seed=5)
    shutil.move(source / "lake", source / "a lake")
    second = rsfast.train(rsfast.convert(source), model=first.model, **QUICK, set={"learning_rate": 1e-9})
    old, new = (read_model(run.model) for run in (first, second))
    old_head, new_head = (model.networks[0].head_parameters()[0] for model in (old, new))
    assert new.card.classes == ("a lake", "fields", "forest")
    assert old_head.abs().max() > 1e-4
    torch.testing.assert_close(new_head, torch.cat([0 * old_head[:1], old_head[:2]]), atol=1e-7, rtol=0)
    assert len(new.card.seen) == 2 * len(old.card.seen)


def test_fst_scores_each_step_and_crops_only_in_the_first(data, monkeypatch):
    sizes, epoch = [], Step.epoch

    def watched(step, number):
        sizes.append(
            (step.stage.learning_rate, step.sampler.augmented(next(step.sampler.batches(0)))[0].shape[-1])
        )
        return epoch(step, number)

    monkeypatch.setattr(Step, "epoch", watched)
    run = rsfast.train(model=NET, recipe="fst", **QUICK)
    assert [stage["name"] for stage in run.metrics["stages"]] == ["step 1", "step 2"]
    assert run.metrics["stages"][1]["test"] == run.test
    assert "best_epoch" not in run.metrics
    rsfast.train(model="dn121", recipe="fst", **QUICK)
    assert sizes == [(1e-4, 22), (1e-5, 32), (1e-4, 29), (1e-5, 32)]


def test_fst_under_the_paper_protocol_keeps_the_best_epoch(data):
    run = rsfast.train(
        model=NET, recipe="fst", protocol="paper", **QUICK | {"epochs": 8}, set={"closing_rate": 0.1}
    )
    scores = [float(row["test_oa"]) for row in curves(run) if row["step"] == "2"]
    assert run.metrics["protocol"] == "paper"
    assert run.metrics["best_epoch"] == 1 + np.argmax(scores)
    assert run.test["oa"] == max(scores)


@pytest.mark.parametrize("loader", ["ffcv", "dali"])
def test_every_loader_trains_the_same_model(data, tmp_path, loader):
    needs(loader)
    native, other = (
        rsfast.train(model=NET, loader=kind, out=tmp_path / kind, **QUICK) for kind in ("native", loader)
    )
    assert same_weights(native.model, other.model)
    assert native.test == other.test


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_multi_band_counts_from_conversion_to_prediction(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    random = np.random.default_rng(0)

    def write(path, pixels):
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", "GTiff", 24, 16, len(pixels), dtype=pixels.dtype) as file:
            file.write(pixels)
        return path

    for number in range(60):
        pixels = random.integers(500, 1500, (5, 16, 24), np.uint16)
        pixels[4] += 2000 * (number % 2)  # only the last band tells the classes apart
        path = write(tmp_path / "chips" / ("low", "high")[number % 2] / f"{number}.tif", pixels)
    run = rsfast.train(rsfast.convert(tmp_path / "chips", bands="5,1,2,3"), model=OTHER_NET, **LEARNING)
    model = rsfast.load_model(run.model)
    assert run.test["oa"] == 1
    assert model.module.card.scaling.high == pytest.approx((3500, 1500, 1500, 1500), abs=10)
    assert model.predict(path)[0]["label"] == "high"
    with pytest.raises(RsfastError, match=r"3 band"):
        model.predict(write(tmp_path / "three.tif", pixels[:3]))
    with pytest.raises(RsfastError, match=r"expected.*found"):
        model.predict(write(tmp_path / "reflectance.tif", (pixels / 10_000).astype(np.float32)))


def test_pretrained_weights_learn_real_imagery_quickly(real_data, tmp_path):
    data = rsfast.convert("eurosat", source=real_data / "EuroSAT.zip")
    (lists := tmp_path / "lists").mkdir()
    for part, paths in ("train", data.paths[::30]), ("test", data.paths[1::60]):
        (lists / f"{part}.txt").write_text("\n".join(paths))
    run = rsfast.train(data, model="mbv2", split_lists=lists, epochs=3, set={"tile_zoom": 1})
    assert run.test["oa"] > 0.7


def test_one_class_is_refused(scenes, tmp_path):
    shutil.copytree(scenes / "lake", tmp_path / "lakes" / "lake")
    with pytest.raises(RsfastError, match="has one class"):
        rsfast.train(rsfast.convert(tmp_path / "lakes"), model=NET, **QUICK)


def test_tensorboard_gets_the_curves(data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = rsfast.train(model=NET, tensorboard=True, **QUICK | {"epochs": 3})
    logged = events.EventAccumulator(str(run.path / "tensorboard" / "step-1")).Reload()
    for name in "loss", "validation_oa":
        assert {each.step: each.value for each in logged.Scalars(name)} == pytest.approx(
            {int(row["epoch"]): float(row[name]) for row in curves(run)}
        )


@pytest.mark.parametrize(
    ("model", "options", "rates"),
    [
        ("test_vit", {}, (2.5e-5, 1e-3)),
        ("test_vit", {"learning_rate": 1e-4}, (1e-4, 2e-4)),
        (NET, {}, (5e-4, 1e-3)),
    ],
)
def test_a_trained_body_without_batch_norm_learns_slowly(data, monkeypatch, model, options, rates):
    start, stages, make = rsfast.train(model=model, **QUICK), [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda step, *given: stages.append(given[2]) or make(step, *given))
    rsfast.train(model=start.model, set=options, **QUICK)
    assert (stages[0].learning_rate, stages[0].learning_rate * stages[0].head_rate) == pytest.approx(rates)
