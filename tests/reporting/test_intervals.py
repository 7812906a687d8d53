import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from rsfast.models.tasks import SingleLabel
from rsfast.reporting.intervals import bootstrap, wilson


def test_wilson_agrees_with_scipy():
    for right, samples in (81, 263), (0, 20), (20, 20):
        expected = binomtest(right, samples).proportion_ci(method="wilson")
        assert wilson(right / samples, samples) == pytest.approx(tuple(expected))


def test_the_bootstrap_is_that_of_scoring_resampled_images():
    random = np.random.default_rng(1)
    labels = random.choice(3, 400, p=(0.7, 0.2, 0.1))
    logits = torch.tensor(2 * np.eye(4)[labels] + random.normal(size=(400, 4)) - (0, 0, 0, 99))
    score = SingleLabel(tuple("abcd")).evaluate
    draws = [score(logits[each], labels[each])["test"] for each in random.choice(400, (2000, 400))]
    intervals = bootstrap(np.array(score(logits, labels)["confusion"]))
    assert intervals.keys() == {"kappa", "precision", "recall", "f1"}
    for name, interval in intervals.items():
        assert interval == pytest.approx(
            np.quantile([each[name] for each in draws], (0.025, 0.975)), abs=0.01
        )


def test_a_perfect_score_is_not_called_certain():
    assert bootstrap(np.diag([5, 5])) == {}
    assert wilson(1, 10)[0] < 0.75
