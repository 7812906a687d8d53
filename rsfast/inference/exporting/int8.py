"""Choosing an int8 form on images that the model has seen, and measuring it on images that it has not."""

import math
import statistics
from functools import partial
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.order import evaluation_order
from rsfast.inference.exporting.quantising import int8_candidates
from rsfast.inference.exporting.samples import at_most, pixels_of
from rsfast.inference.exporting.sessions import Session
from rsfast.inference.openvino_engine import PIXELS_PER_REQUEST
from rsfast.models.classifier import Card
from rsfast.models.metrics import Scores
from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.timing import time_in_turns

if TYPE_CHECKING:
    from onnx import ModelProto

SEEN_IMAGES = 256  # half to calibrate on, and half to choose by
UNSEEN_IMAGES = 2000
TIMED_CALLS = 30
# Of the logits. Labels would not do to choose by: on its training images a damaged model is still right.
TOLERABLE_NOISE = 0.1
LEAST_QUIET_IMAGES = 0.75  # not all: on the odd image a network's logits explode, and int8 clips them

_REMEDY = "Nothing was written. Export without --int8"


class Measured(TypedDict):
    bytes: int
    images_per_second: float
    test: Scores


class Comparison(TypedDict):
    fp32: Measured
    int8: Measured
    oa_lost: float
    oa_lost_margin: float  # two standard errors
    agreement: float
    fp32_share: float


def to_int8(
    graph: "ModelProto", card: Card, data: Dataset, max_loss: float, as_own: bool
) -> tuple["ModelProto", Comparison]:
    """Raises if the result loses more overall accuracy than `max_loss`, by more than chance explains."""
    seen, unseen = _seen_and_unseen(card, data, as_own)
    batch_size = max(1, min(len(unseen), PIXELS_PER_REQUEST // math.prod(card.size)))
    calibration, trial = np.array_split(pixels_of(data, seen), 2)
    fp32_share, quantised = _choose(graph, calibration, trial)

    labels = np.array([card.classes.index(data.classes[label]) for label in data.labels[unseen]])
    graphs = graph, quantised
    logits, rates = _run_in_turn(graphs, data, unseen, batch_size)
    fp32, int8 = (
        Measured(
            bytes=each.ByteSize(), images_per_second=rate, test=card.task.evaluate(found, labels)["test"]
        )
        for each, found, rate in zip(graphs, logits, rates, strict=True)
    )
    before, after = (each.argmax(1).numpy() for each in logits)
    lost = (before == labels).astype(int) - (after == labels)
    comparison = Comparison(
        fp32=fp32,
        int8=int8,
        oa_lost=float(lost.mean()),
        oa_lost_margin=float(2 * lost.std() / math.sqrt(len(lost))),
        agreement=float((before == after).mean()),
        fp32_share=fp32_share,
    )
    _judge(comparison, max_loss)
    return quantised, comparison


def _seen_and_unseen(card: Card, data: Dataset, as_own: bool) -> tuple[np.ndarray, np.ndarray]:
    seen = card.has_seen(data)
    if seen.sum() < 2:
        raise RsfastError(
            f"--int8 calibrates on the model's training images, and '{data.name}' lacks them. "
            f"Give --data the dataset that it was trained on, '{card.dataset}'."
        )
    known_class = np.array([name in card.classes for name in data.classes])[data.labels]
    unseen = card.held_out(data, as_own) & known_class
    if not unseen.any():
        raise RsfastError(
            f"'{data.name}' has no image of the model's classes that it has not seen, so the accuracy lost "
            "to --int8 cannot be measured. Give --data a dataset with both training and test images."
        )
    return at_most(SEEN_IMAGES, np.flatnonzero(seen)), at_most(UNSEEN_IMAGES, np.flatnonzero(unseen))


def _choose(graph: "ModelProto", calibration: np.ndarray, trial: np.ndarray) -> tuple[float, "ModelProto"]:
    """The first candidate whose logits stay close to `graph`'s, or else the most careful one."""
    exact = _centred_logits(graph, trial)
    chosen = None
    for chosen in int8_candidates(graph, calibration):
        noise = np.linalg.norm(_centred_logits(chosen[1], trial) - exact, axis=1)
        if np.mean(noise / np.linalg.norm(exact, axis=1).clip(1e-9) <= TOLERABLE_NOISE) >= LEAST_QUIET_IMAGES:
            break
    if chosen is None:
        raise RsfastError(f"The model has no layer that can run in int8. {_REMEDY}.")
    return chosen


def _centred_logits(graph: "ModelProto", images: np.ndarray) -> np.ndarray:
    """Without the offset that all classes share, which changes no probability."""
    session = Session(graph)
    logits = np.concatenate([session(image[None]) for image in images])
    return logits - logits.mean(1, keepdims=True)


def _run_in_turn(
    graphs: tuple["ModelProto", ...], data: Dataset, indices: np.ndarray, batch_size: int
) -> tuple[list[torch.Tensor], list[float]]:
    """Each graph's logits and images per second."""
    sessions = [Session(graph) for graph in graphs]
    logits: list[list[np.ndarray]] = [[] for _ in graphs]
    order = evaluation_order(indices, batch_size)
    with progress("Scoring fp32 and int8", order.size) as advance:
        for batch in (pixels_of(data, row) for row in order):
            for session, own_logits in zip(sessions, logits, strict=True):
                own_logits.append(session(batch))
            advance(batch_size)
    seconds = time_in_turns([(partial(session, batch), 1) for session in sessions], TIMED_CALLS)
    return (
        [torch.from_numpy(np.concatenate(each)[: len(indices)]) for each in logits],
        [batch_size / statistics.median(each) for each in seconds],
    )


def _judge(comparison: Comparison, max_loss: float) -> None:
    fp32, int8 = comparison["fp32"], comparison["int8"]
    fall = (
        f"int8 lowers overall accuracy from {fp32['test']['oa']:.2%} to {int8['test']['oa']:.2%} on "
        f"{fp32['test']['samples']:,} unseen images, which is more than --max-loss {max_loss:g}"
    )
    if comparison["oa_lost"] - comparison["oa_lost_margin"] > max_loss:
        raise RsfastError(f"{fall}. {_REMEDY}, or raise --max-loss.")
    if comparison["oa_lost"] > max_loss:
        note(f"Warning: {fall}, though on so few that may be chance.")
    if int8["images_per_second"] <= fp32["images_per_second"]:
        note("Warning: on this CPU the int8 file is no faster than the fp32 one.")
