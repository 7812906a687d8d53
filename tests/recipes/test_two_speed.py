import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast import RsfastError
from rsfast.data.generated import write_scenes
from rsfast.models.model_file import read_model
from rsfast.runtime.files import read_json
from tests.small import NET, QUICK


def weights(path, member):
    return torch.nn.utils.parameters_to_vector(read_model(Path(path)).networks[member].parameters())


def hashes(path):
    return {part: set(each.tolist()) for part, each in read_model(Path(path)).lineage.hashes.items()}


@pytest.fixture
def run(data):
    return rsfast.two_speed(data, slow=NET, **QUICK)


@pytest.fixture
def more(tmp_path):
    """With a new class that is plain to see, so that learning it from a few images is not left to luck."""
    source = write_scenes(tmp_path / "more", classes=4, per_class=20, size=32, seed=1)
    for path in (source / "town").iterdir():
        Image.blend(Image.open(path), Image.new("RGB", (32, 32), "magenta"), 0.7).save(path)
    return rsfast.convert(source)


def test_the_staggered_schedule(run):
    stages = run.metrics["stages"]
    assert [(each["name"], each["version"]) for each in stages] == [
        ("T1", "0.1"),
        ("T2", "1.0"),
        ("T3", "1.1"),
        ("T4", "2.0"),
    ]
    parts = [hashes(each["model"]) for each in stages]
    assert [len(each["train"] | each["validation"]) for each in parts] == [18, 36, 54, 72]
    for earlier, later in zip(parts, parts[1:], strict=False):  # noqa: RUF007
        assert earlier["train"] < later["train"]
        assert earlier["validation"] < later["validation"]
        assert earlier["test"] == later["test"]
    assert not parts[3]["train"] & (parts[3]["validation"] | parts[3]["test"])
    slow = [weights(each["model"], 1) for each in stages[1:]]
    assert torch.equal(slow[0], slow[1])
    assert not torch.equal(slow[1], slow[2])
    assert "slow" not in stages[0]
    for each in stages[1:]:
        assert len(each["sweep"]) == 9
        assert each["weight"] == each["fitted_weight"]
        assert each["fast"]["training_seconds"] > 0
    assert rsfast.evaluate(run.model, device="cpu")["test"] == run.test == stages[3]["test"]


def test_the_paper_protocol_takes_the_best_of_the_sweep(data):
    run = rsfast.two_speed(data, slow=NET, protocol="paper", **QUICK)
    assert run.test["oa"] == max(row["oa"] for row in run.metrics["sweep"])


def test_a_setting_can_reach_one_member_alone(data, run):
    other = rsfast.two_speed(data, slow=NET, set={"slow.learning_rate": 1e-2}, **QUICK)
    assert torch.equal(weights(run.model, 0), weights(other.model, 0))
    assert not torch.equal(weights(run.model, 1), weights(other.model, 1))


def test_so2sat_is_tested_on_the_papers_holdout(tmp_path):
    random = np.random.default_rng(0)
    for name, count in {"training": 48, "validation": 10, "testing": 6}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["sen2"], file["label"] = (
                random.random((count, 32, 32, 10)) / 4,
                np.eye(17)[np.arange(count) % 2],
            )
    run = rsfast.two_speed(rsfast.convert("so2sat", source=tmp_path), slow=NET, **QUICK)
    assert (run.test["samples"], run.metrics["stages"][3]["second_test"]["samples"]) == (10, 6)
    assert len(hashes(run.model)["test"]) == 16


def test_a_minor_update_learns_a_class_that_the_slow_member_lacks(run, more):
    before = run.model.read_bytes()
    updated = rsfast.update(run.model, more, epochs=25, device="cpu")
    assert (updated.metrics["earlier_version"], updated.metrics["version"]) == ("2.0", "2.1")
    stems = [next(read_model(each.model).networks[1].parameters()) for each in (run, updated)]
    assert torch.equal(*stems)
    comparison = updated.metrics["comparison"]
    assert comparison["class town"]["new"]["oa"] == updated.metrics["per_class"]["town"]["recall"] >= 0.75
    assert comparison["earlier"]["old"] == run.test
    assert comparison["all"]["new"] == updated.test
    assert comparison["added"]["new"] == rsfast.evaluate(updated.model, device="cpu")["test"]
    assert run.model.read_bytes() == before

    major = rsfast.update(updated.model, more, major=True, epochs=1, device="cpu")
    assert major.metrics["version"] == "3.0"
    assert [each.architecture.classes for each in read_model(major.model).networks] == [4, 4]


def test_what_was_held_out_is_never_trained_on(run, scenes, tmp_path):
    """The new data repeats the old, and its own split puts most of the old test images into training."""
    source = write_scenes(tmp_path / "again", classes=3, per_class=10, size=32, seed=2)
    shutil.copytree(
        scenes, source, dirs_exist_ok=True, copy_function=lambda old, new: shutil.copy(old, f"{new}.png")
    )
    updated = rsfast.update(run.model, rsfast.convert(source), split_seed=7, device="cpu")
    old, new = hashes(run.model), hashes(updated.model)
    assert all(old[part] <= new[part] for part in old)
    assert old["train"] < new["train"]
    assert sum(map(len, new.values())) == len(set.union(*new.values())) == 120
    assert sum(map(len, read_json(updated.path / "split.json").values())) == 120


def test_an_update_needs_the_earlier_imagery_and_a_two_speed_model(run, data, more, tmp_path):
    with pytest.raises(RsfastError, match="no two-speed model"):
        rsfast.update(rsfast.train(data, model=NET, **QUICK).model, more)
    with pytest.raises(RsfastError, match="are no longer in scenes"):
        rsfast.update(run.model, rsfast.convert(tmp_path / "more", name="scenes"))
    shutil.rmtree(data.path)
    with pytest.raises(RsfastError, match="needs 'scenes'"):
        rsfast.update(run.model, more)


def test_the_split_seed_draws_the_quarters_of_a_given_split_too(data, tmp_path):
    for number, part in enumerate(("train", "val", "test")):
        (tmp_path / f"{part}.txt").write_text("\n".join(data.paths[number::3]))
    runs = [rsfast.two_speed(slow=NET, split_lists=tmp_path, split_seed=seed, **QUICK) for seed in (0, 1)]
    assert runs[0].path != runs[1].path


def test_a_major_update_follows_the_file_that_the_slow_member_started_from(data, more, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(rsfast.train(data, model=NET, **QUICK).model, "base.safetensors")
    run = rsfast.two_speed(data, slow="base.safetensors", **QUICK)
    monkeypatch.chdir(run.path)
    first = rsfast.update(run.model, more, major=True, **QUICK)
    shutil.copy(rsfast.train(data, model=NET, seed=1, **QUICK).model, tmp_path / "base.safetensors")
    assert not torch.equal(
        weights(first.model, 1), weights(rsfast.update(run.model, more, major=True, **QUICK).model, 1)
    )
