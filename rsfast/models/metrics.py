"""Scores of a test set."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

CONFIDENCE = 0.95
CALIBRATION_BINS = 15


class Scores(TypedDict):
    """Fractions. Precision, recall and F1 are plain means over the classes that occur or are predicted."""

    oa: float
    kappa: float
    precision: float
    recall: float
    f1: float
    samples: int
    interval: NotRequired[list[float]]  # of `oa`; the runs of the first release have none


class ClassScores(TypedDict):
    precision: float
    recall: float
    f1: float
    samples: int


class Evaluation(TypedDict):
    test: Scores
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]  # rows are true classes and columns predicted ones, in per_class's order
    calibration_error: NotRequired[float]


def evaluation_of(guesses: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Evaluation:
    count = len(classes)
    confusion = np.bincount(labels * count + guesses, minlength=count**2).reshape(count, count)
    totals = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    by_class = _class_scores(*totals)
    test: dict[str, Any] = {name: float(value) for name, value in overall_scores(*totals).items()}
    test |= {"samples": len(labels), "interval": list(wilson(test["oa"], len(labels)))}
    per_class = {
        name: {key: float(values[i]) for key, values in by_class.items()} | {"samples": int(totals[1][i])}
        for i, name in enumerate(classes)
    }
    return cast(Evaluation, {"test": test, "per_class": per_class, "confusion": confusion.tolist()})


def wilson(share: float, samples: int) -> tuple[float, float]:
    """Where a share found among `samples` would lie among endless ones, with `CONFIDENCE`."""
    pull = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / samples
    centre, reach = share + pull / 2, sqrt(pull * (share * (1 - share) + pull / 4))
    return max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over bins of confidence."""
    bins = (np.nan_to_num(confidences) * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def overall_scores(right: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """From counts with the classes along their last axis. Any axes before it hold separate test sets."""
    samples, occurring = actual.sum(-1), (actual + predicted > 0).sum(-1)
    oa, by_chance = right.sum(-1) / samples, (actual * predicted).sum(-1) / samples**2
    kappa = (oa - by_chance) / np.where(by_chance < 1, 1 - by_chance, 1)
    by_class = _class_scores(right, actual, predicted)
    return {"oa": oa, "kappa": kappa} | {name: each.sum(-1) / occurring for name, each in by_class.items()}


def _class_scores(right: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "precision": right / predicted.clip(min=1),
        "recall": right / actual.clip(min=1),
        "f1": 2 * right / (actual + predicted).clip(min=1),
    }
