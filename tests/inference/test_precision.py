from functools import partial

import numpy as np
import pytest
import torch

import rsfast
from rsfast.benchmarks.subjects import subject
from rsfast.data.loaders import open_loader
from rsfast.inference import precision
from rsfast.inference.evaluation import frozen_logits
from rsfast.inference.precision import in_two_passes, passes_trial
from rsfast.runtime.device import choose_runtime
from tests.small import NET, QUICK


def logits_with(leads, precision):
    """In bf16 the second class gains 0.1, and overturns any lead of exactly 7."""
    gain = (0.1 + 99 * (leads == 7)) * (precision == "bf16")
    return torch.stack([leads, gain], dim=1)


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(precision, "half_precision", lambda _: "bf16")
    monkeypatch.setattr(precision, "TRIAL_IMAGES", 9)


@pytest.mark.parametrize(("flipped", "chosen"), [(1, "bf16"), (2, "fp32")])
def test_bf16_is_chosen_only_where_its_labels_agree(flipped, chosen):
    sample = torch.tensor([0.05] * flipped + [3] * (300 - flipped)).view(-1, 1, 1, 1)
    quick, exact = (partial(logits_with, precision=each) for each in ("bf16", "fp32"))
    assert passes_trial(quick, exact, [sample.flatten()]) == (chosen == "bf16")


@pytest.mark.parametrize(
    ("wild", "close", "in_bf16"), [(0, 0, 512), (0, 100, 412), (0, 200, 0), (2, 0, 512), (3, 0, 0)], ids=str
)
def test_fp32_has_the_close_calls_and_all_of_a_job_whose_trial_fails(wild, close, in_bf16):
    leads = torch.tensor([7.0] * wild + [0.15] * close + [3] * (512 - wild - close))
    logits = in_two_passes(
        lambda precision, indices: logits_with(leads[indices], precision), "bf16", np.arange(512)
    )
    assert torch.equal(logits[:, 0], leads)
    assert logits[:, 1].count_nonzero() == in_bf16


def test_the_trial_draws_on_the_whole_job():
    asked = []
    in_two_passes(
        lambda _, indices: asked.append(indices) or torch.eye(2)[indices % 2], "bf16", np.arange(5120)
    )
    assert asked[0].tolist() == list(range(0, 5120, 10))


def test_a_long_job_takes_bf16_and_keeps_the_labels(data, monkeypatch, short_trials):
    model, indices, runtime = subject(NET, 32, classes=3), np.arange(len(data)), choose_runtime("cpu")
    model.networks[0].head_parameters()[1].data[0] = 3
    loader = open_loader(data, "native", runtime.device)
    quick, exact = (frozen_logits(model, loader, each, runtime)[:71] for each in (indices, indices[:71]))
    assert torch.equal(quick.argmax(1), exact.argmax(1))
    assert 1e-4 < (quick - exact).abs().max() < 0.5


def test_predict_takes_bf16_only_when_asked(data, scenes, short_trials):
    model = rsfast.load_model(rsfast.train(model=NET, **QUICK | {"epochs": 5}), device="cpu")
    exact, quick = model.predict(scenes), model.predict(scenes, precision="bf16")
    assert [each.precision for each in model.engine.routes.values()] == ["fp32", "bf16"]
    assert [each["confidence"] for each in quick] == pytest.approx(
        [each["confidence"] for each in exact], abs=0.02
    )
    with pytest.raises(rsfast.RsfastError, match="Unknown precision"):
        model.predict(scenes, precision="fp8")
