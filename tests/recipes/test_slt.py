from pathlib import Path

import numpy as np
import pytest
import torch

import rsfast
from rsfast import RsfastError
from rsfast.models.model_file import read_model, save_model
from rsfast.models.network import Network
from rsfast.recipes.distill import member_names
from rsfast.runs.folder import Run
from rsfast.training.sampler import Sampler
from tests.small import NET, OTHER_NET, QUICK, same_weights

TEACHERS = [OTHER_NET, NET, "hscnn"]


def trained(home):
    return sorted(path.name for path in home.glob("runs/train-*"))


def test_the_papers_teachers():
    assert member_names(None) == ["b3", "b0", "r18", "mbv2"]
    assert member_names(["heavy"]) == ["b3", "b1", "r50", "mbv2"]


@pytest.mark.parametrize("protocol", ["honest", "paper"])
def test_the_ensemble_is_equation_3_at_the_protocols_alpha(data, protocol):
    run = rsfast.teach(teachers=TEACHERS, protocol=protocol, **QUICK | {"epochs": 3})
    alpha, sweep = run.metrics["alpha"], {row["alpha"]: row for row in run.metrics["sweep"]}
    assert list(sweep) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    if protocol == "paper":
        assert run.test["oa"] == sweep[alpha]["oa"] == max(row["oa"] for row in sweep.values())
    else:
        assert sweep[alpha]["loss"] == min(row["loss"] for row in sweep.values())
    model, images = read_model(run.model), torch.rand(2, 3, 32, 32)
    first, *others = (network(images) for network in model.networks)
    torch.testing.assert_close(model(images), alpha * first + (1 - alpha) / 2 * sum(others))
    evaluation = rsfast.evaluate(run.model, device="cpu")
    assert (evaluation["test"], evaluation["protocol"]) == (run.test, protocol)


def test_distill_trains_the_teachers_that_it_lacks_and_no_others(data, home):
    rsfast.train(model=NET, **QUICK)
    run = rsfast.distill(student=NET, teachers=TEACHERS, **QUICK)
    assert len(trained(home)) == 3
    assert run.summary()["teacher"]["test"]["samples"] == run.test["samples"]
    other = rsfast.distill(student=NET, teachers=TEACHERS, set={"loss": "kl"}, **QUICK)
    assert len(trained(home)) == 3
    assert not same_weights(run.model, other.model)
    assert not same_weights(run.model, rsfast.train(model=NET, **QUICK).model)
    # Teachers that were only a short trial's by-product do not serve a longer run.
    rsfast.distill(student=NET, teachers=TEACHERS, **QUICK | {"epochs": 2})
    assert len(trained(home)) == 6


def test_distill_uses_what_teach_last_made_and_says_so(data, home, capsys):
    first = rsfast.teach(teachers=TEACHERS[:2], **QUICK)
    last = rsfast.teach(teachers=TEACHERS[1:], **QUICK)

    def teacher_of(**options):
        return rsfast.distill(student=NET, **QUICK | options).metrics["teacher"]["run"]

    assert teacher_of(seed=3) == str(last.path)
    assert "teachers that `teach` last made" in capsys.readouterr().err
    assert teacher_of(teachers=TEACHERS[:2]) == str(first.path)
    assert len(trained(home)) == 3
    longer = Run.find(Path(teacher_of(epochs=2)))
    assert ([each.name for each in longer.record.members], longer.settings()["epochs"]) == (TEACHERS[1:], [2])
    for other in {"split_seed": 1}, {"recipe": "slt"}:
        assert teacher_of(teachers=TEACHERS[1:], **other) != str(last.path)


def test_a_batch_is_augmented_once_for_teacher_and_student(data, monkeypatch):
    teacher, seen, made = rsfast.teach(teachers=OTHER_NET, **QUICK), [], []
    forward, augmented = Network.forward, Sampler.augmented

    def watched(network, images, zoom=1.0):
        if len(images) == QUICK["batch_size"]:
            seen.append(images)
        return forward(network, images, zoom)

    monkeypatch.setattr(Network, "forward", watched)
    monkeypatch.setattr(Sampler, "augmented", lambda *given: made.append(augmented(*given)) or made[-1])
    rsfast.distill(student=NET, teachers=[teacher.model], recipe="slt", **QUICK)
    assert (len(made), len(seen)) == (5, 10)
    assert all(torch.equal(images, made[number // 2][0]) for number, images in enumerate(seen))


@pytest.mark.parametrize(
    "loss", [{"loss": "kl", "kl_weight": 20}, {"inter_weight": 20, "intra_weight": 20}], ids=str
)
def test_a_student_follows_its_teacher_even_against_the_labels(data, tmp_path, loss):
    options = QUICK | {"epochs": 8, "set": {"learning_rate": 5e-3}}
    honest = rsfast.train(model=OTHER_NET, **options)
    liar = read_model(honest.model)
    for parameter in liar.networks[0].head_parameters():
        parameter.data = parameter.data.roll(1, 0)
    save_model(liar, tmp_path / "liar.safetensors")
    options["set"] |= loss
    run = rsfast.distill(student=OTHER_NET, teachers=[tmp_path / "liar.safetensors"], **options)
    confusion = np.array(run.record.confusion)
    assert honest.test["oa"] > 0.6 > 0.25 > run.test["oa"]
    assert np.roll(confusion, -1, axis=1).trace() > 0.6 * confusion.sum()


def test_an_fst_model_teaches_but_not_across_splits(data):
    teacher = rsfast.train(model=NET, recipe="fst", **QUICK)
    run = rsfast.distill(student=OTHER_NET, teachers=[teacher.model], recipe="fst", **QUICK)
    assert run.metrics["teacher"]["test"] == teacher.test
    with pytest.raises(RsfastError, match=r"has seen \d+ of this run's test images"):
        rsfast.distill(student=NET, teachers=[teacher.model], split_seed=1, **QUICK)


@pytest.mark.parametrize(
    "models",
    [{"student": "b11", "teachers": NET}, {"student": NET, "teachers": [NET, "missing.safetensors"]}],
)
def test_a_bad_model_fails_before_anything_trains(data, home, models):
    with pytest.raises(RsfastError, match=r"Unknown model|no model file"):
        rsfast.distill(**models, **QUICK)
    assert not list(home.glob("runs/*"))


def test_teachers_are_found_in_a_home_that_has_moved(data, home, tmp_path, monkeypatch):
    rsfast.teach(teachers=TEACHERS[:2], **QUICK)
    student = rsfast.distill(student=NET, **QUICK)
    monkeypatch.setenv("RSFAST_HOME", str(home.rename(tmp_path / "moved")))
    assert rsfast.distill(student=NET, **QUICK).metrics == student.metrics
