"""Scores, all derived from the confusion matrix."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Scores(TypedDict):
    """Fractions. Precision, recall and F1 are plain means over the classes that occur or are predicted."""

    oa: float
    kappa: float
    precision: float
    recall: float
    f1: float
    samples: int


class ClassScores(TypedDict):
    precision: float
    recall: float
    f1: float
    samples: int


class Evaluation(TypedDict):
    test: Scores
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]  # rows are true classes and columns predicted ones, in per_class's order


def score(logits: Tensor, labels: np.ndarray, classes: Sequence[str]) -> Evaluation:
    count = len(classes)
    confusion = np.bincount(labels * count + logits.argmax(1).numpy(), minlength=count**2).reshape(
        count, count
    )
    right, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    precision = right / predicted.clip(min=1)
    recall = right / actual.clip(min=1)
    f1 = 2 * right / (actual + predicted).clip(min=1)
    occurs = actual + predicted > 0
    oa = right.sum() / len(labels)
    by_chance = (actual / len(labels)) @ (predicted / len(labels))
    test = Scores(
        oa=float(oa),
        kappa=float((oa - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0,
        precision=float(precision[occurs].mean()),
        recall=float(recall[occurs].mean()),
        f1=float(f1[occurs].mean()),
        samples=len(labels),
    )
    per_class = {
        name: ClassScores(
            precision=float(precision[i]), recall=float(recall[i]), f1=float(f1[i]), samples=int(actual[i])
        )
        for i, name in enumerate(classes)
    }
    return Evaluation(test=test, per_class=per_class, confusion=confusion.tolist())


def accuracy(logits: Tensor, labels: np.ndarray) -> float:
    return float((logits.argmax(1).numpy() == labels).mean())


def log_loss(logits: Tensor, labels: np.ndarray) -> float:
    return float(functional.cross_entropy(logits, torch.tensor(labels)))
