import numpy as np
import pytest
import torch

from rsfast.benchmarks.subjects import subject
from rsfast.data.loaders import open_loader
from rsfast.inference import frozen, precision
from rsfast.inference.evaluation import frozen_logits
from rsfast.inference.frozen import Frozen
from rsfast.inference.precision import Scoring, Trial, freeze_teacher
from rsfast.runtime.device import choose_runtime
from tests.small import NET


def rounding(by):
    """Stand-ins whose images are their own logits. In bf16 the second class gains `by`."""

    def freeze_in(precision="fp32"):
        return Frozen(
            lambda images: images.flatten(1) + torch.tensor([0, by * (precision == "bf16")]), "", precision
        )

    return freeze_in


def leads(*values):
    return torch.tensor([[value, 0.0] for value in values]).view(-1, 2, 1, 1)


@pytest.fixture
def bf16_hardware(monkeypatch):
    monkeypatch.setattr(precision, "has_bf16", lambda _: True)


@pytest.mark.parametrize(("flipped", "chosen"), [(1, "bf16"), (2, "fp32")])
def test_a_teacher_takes_bf16_only_where_its_labels_agree(monkeypatch, bf16_hardware, flipped, chosen):
    monkeypatch.setattr(
        precision, "freeze", lambda _, __, ___, images, precision="fp32": rounding(0.1)(precision)
    )
    sample = leads(*[0.05] * flipped, *[3] * (300 - flipped))
    teacher = freeze_teacher(subject(NET, 32), choose_runtime("cpu"), (300, 1, 1), 10**6, [sample])
    assert teacher.precision == chosen


def test_after_its_trial_bf16_serves_the_clear_cases_and_fp32_the_close_ones():
    trial = Trial(rounding(0.1), rounding(0.1)())
    assert trial.logits(leads(*[3] * 512))[:, 1].eq(0).all()
    logits = trial.logits(leads(3, 0.05, -3, 0.25))
    assert logits[:, 1].tolist() == pytest.approx([0.1, 0, 0.1, 0])


def test_a_failed_trial_leaves_the_job_to_fp32():
    trial = Trial(rounding(0.1), rounding(0.1)())
    trial.logits(leads(*[0.05] * 3, *[3] * 509))
    assert trial.logits(leads(3, -3))[:, 1].eq(0).all()


@pytest.mark.parametrize(
    ("lowest", "images", "used"), [("fp32", 10**6, "fp32"), ("bf16", 4000, "fp32"), ("bf16", 10**6, "bf16")]
)
def test_only_a_long_job_that_allows_it_tries_bf16(monkeypatch, bf16_hardware, lowest, images, used):
    monkeypatch.setattr(precision, "freeze_for_scoring", lambda *arguments: rounding(0)(arguments[-1]))
    assert Scoring(lowest).freeze(subject(NET, 64), choose_runtime("cpu"), 8, images).precision == used


def test_a_long_job_is_tried_on_all_its_classes_and_keeps_its_order(data, monkeypatch, bf16_hardware):
    tried, compare, runtime = [], Trial.compare, choose_runtime("cpu")
    model, indices = subject(NET, 32, classes=3), np.arange(len(data))
    loader = open_loader(data, "native", runtime.device)
    exact = frozen_logits(model, loader, indices, runtime)
    monkeypatch.setattr(precision, "TRIAL_IMAGES", 9)
    monkeypatch.setitem(frozen.PIXELS_PER_BATCH, "cpu", 9 * 32**2)
    monkeypatch.setattr(Trial, "compare", lambda *arguments: tried.append(compare(*arguments)) or tried[-1])
    assert torch.equal(frozen_logits(model, loader, indices, runtime).argmax(1), exact.argmax(1))
    torch.testing.assert_close(torch.cat(tried), exact[::10], atol=1e-3, rtol=0)
