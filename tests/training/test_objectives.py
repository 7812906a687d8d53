from dataclasses import replace

import numpy as np
import pytest
import torch

from rsfast.models.tasks import SingleLabel
from rsfast.recipes.recipe import FAST
from rsfast.training.objectives import distillation_loss, supervised_loss
from rsfast.training.settings import Distillation

DONE, TASK = torch.tensor(1.0), SingleLabel(tuple("abcde"))


@pytest.fixture
def logits():
    return 3 * torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0))


def mean_distance(first, second):
    return np.mean([1 - np.corrcoef(a, b)[0, 1] for a, b in zip(first, second, strict=True)])


@pytest.mark.parametrize("squared", [False, True])
def test_dist_is_equation_13(logits, squared):
    student, teacher = (logits / 2).softmax(2).numpy()
    terms = 2 * mean_distance(student, teacher) + 3 * mean_distance(student.T, teacher.T)
    settings = Distillation(intra_weight=3, temperature_squared=squared)
    loss = distillation_loss(TASK, *logits, settings, DONE)
    assert loss.item() == pytest.approx((4 if squared else 1) * terms, rel=1e-5)


def test_kl_is_equation_8(logits):
    student, teacher = (logits / 3).softmax(2).numpy()
    expected = 9 * (teacher * np.log(teacher / student)).sum(1).mean()
    loss = distillation_loss(TASK, *logits, Distillation("kl", temperature=3), DONE)
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_the_ramp_tames_the_gradient_at_a_zero_classifier(logits):
    def gradient(ramp):
        student = torch.zeros(12, 5, requires_grad=True)
        distillation_loss(TASK, student, logits[1], Distillation(ramp=ramp), 0 * DONE).backward()
        return student.grad.abs().max()

    assert gradient(ramp=0) > 1e4
    assert gradient(ramp=0.1) == 0


def test_the_label_loss_is_weighted_smoothed_cross_entropy_plus_the_penalty(logits):
    network, weights = torch.nn.Linear(3, 2), torch.tensor([1.0, 2, 3, 4, 5])
    stage = replace(FAST.stage, label_smoothing=0.2, dense_penalty=0.5)
    targets = logits[1].softmax(1)
    terms = -(0.8 * targets + 0.2 / 5) * weights * logits[0].log_softmax(1)
    expected = terms.sum(1).mean() + 0.5 * network.weight.square().sum()
    torch.testing.assert_close(supervised_loss(TASK, logits[0], targets, network, stage, weights), expected)


@pytest.mark.parametrize("kind", ["dist", "kl"])
def test_the_teachers_terms_grow_evenly_to_their_full_weight(logits, kind):
    full = distillation_loss(TASK, *logits, Distillation(kind), DONE)
    found = [
        distillation_loss(TASK, *logits, Distillation(kind, ramp=0.4), at * DONE) / full
        for at in (0.1, 0.4, 1)
    ]
    assert found == pytest.approx([0.25, 1, 1])
