import numpy as np
import pytest
import torch
from torch import nn

from rsfast.models.metrics import calibration_error
from rsfast.models.probe import Probe
from rsfast.models.tasks import SingleLabel
from rsfast.training.calibration import best_gain
from rsfast.training.self_training import _Ridge, fit_probe, probe_logits

CLASSES, WIDTH = 4, 48
TASK = SingleLabel(tuple("abcd"))
CENTRES = 0.45 * np.random.default_rng(0).standard_normal((CLASSES, WIDTH))


def clusters(sizes, seed):
    labels = np.repeat(np.arange(CLASSES), sizes)
    noise = np.random.default_rng(seed).standard_normal((len(labels), WIDTH))
    return torch.tensor(CENTRES[labels] + noise).half(), labels


def guesses(pool_sizes, asked):
    (labelled, labels), (pool, _) = clusters(5, 1), clusters(pool_sizes, 2)
    probe = Probe(nn.Flatten(), 3, CLASSES, (4, 4))
    fit_probe(probe, TASK, torch.cat([labelled, pool]), labels)
    return probe_logits(probe, asked).argmax(1).numpy()


def test_unlabelled_tiles_make_a_probe_better():
    features, labels = clusters(300, 3)
    assert (guesses(300, features) == labels).mean() > (guesses(0, features) == labels).mean() + 0.05


def test_a_skewed_pool_is_not_forced_into_equal_classes():
    sizes = [1000, 300, 100, 50]
    features, labels = clusters(sizes, 3)
    found = guesses(sizes, features)
    assert np.bincount(found)[0] > len(labels) / 2
    assert (found == labels).mean() > (guesses(0, features) == labels).mean()


def test_a_left_out_score_is_that_of_a_fit_without_the_tile():
    features, labels = clusters(6, 4)
    features, targets = features.float() / 8, TASK.targets(torch.from_numpy(labels))
    whole, others = _Ridge(features, torch.ones(24)), _Ridge(features[1:], torch.ones(23))
    expected = whole.inputs[0] @ others.solver @ targets[1:]
    torch.testing.assert_close(whole.left_out(targets)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("error", [0.5, 2])
def test_calibration_undoes_a_wrong_temperature(error):
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, CLASSES, generator=random)
    labels = torch.multinomial(logits.softmax(1), 1, generator=random)[:, 0].numpy()
    assert best_gain(TASK, error * logits, labels) == pytest.approx(1 / error, rel=0.06)
    right, wrong = (TASK.evaluate(each * logits, labels)["calibration_error"] for each in (1, error))
    assert right < 0.03 < 0.1 < wrong


def test_the_calibration_error_by_hand():
    confidences, right = np.array([0.9, 0.9, 0.5, 0.5]), np.array([True, False, True, True])
    assert calibration_error(confidences, right) == pytest.approx((0.4 + 0.5) / 2)
