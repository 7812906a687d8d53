"""How far a score could move on another test set of the same size."""

import numpy as np

from rsfast.models.metrics import CONFIDENCE, overall_scores, wilson
from rsfast.reporting.records import Result

RESAMPLES = 1000

Interval = tuple[float, float]


def intervals_of(result: Result) -> dict[str, Interval]:
    """For OA, and for the other scores too where the confusion matrix is known."""
    others = bootstrap(np.array(result.confusion)) if result.confusion else {}
    return {"oa": wilson(result.test["oa"], result.test["samples"]), **others}


def bootstrap(confusion: np.ndarray) -> dict[str, Interval]:
    """Drawing test images anew is drawing the matrix's cells, which costs the same for any test set."""
    true, guessed = confusion.nonzero()
    samples, classes = confusion.sum(), len(confusion)
    draws = np.random.default_rng(0).multinomial(samples, confusion[true, guessed] / samples, RESAMPLES)
    right, actual, predicted = (
        np.array([np.bincount(owners, counts, classes) for counts in cells])
        for owners, cells in ((true, draws * (true == guessed)), (true, draws), (guessed, draws))
    )
    scores = overall_scores(right, actual, predicted)
    del scores["oa"]  # which has a better interval of its own
    tail = (1 - CONFIDENCE) / 2
    bounds = {name: np.quantile(each, (tail, 1 - tail)).tolist() for name, each in scores.items()}
    # Without a mistake to draw, every resample is perfect. That is no certainty, so it gets no interval.
    return {name: (low, high) for name, (low, high) in bounds.items() if not np.isclose(low, high)}
