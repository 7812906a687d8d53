"""Where a person's time does most good: the tiles to label next, and the labels to check."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional

from rsfast.data.dataset import Dataset
from rsfast.data.pool import Pool
from rsfast.data.sources.tiles import stored_tiles
from rsfast.data.splits import Split
from rsfast.data.suggestion import Suggestion
from rsfast.inference.engine import Engine
from rsfast.models.classifier import Classifier
from rsfast.recipes.frozen import FOUNDATION, start_frozen
from rsfast.recipes.setup import Setup
from rsfast.runtime.console import progress
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.training.self_training import scores_by_the_others


def tiles_to_label(model: Classifier, pool: Pool, count: int, runtime: Runtime) -> list[Suggestion]:
    """One tile from each cluster. The clusters are smallest where the model is least sure."""
    card = model.card
    places = np.flatnonzero(~pool.is_among(np.concatenate([card.seen, card.seen_as_stored, card.tested])))
    if not len(places):
        raise RsfastError("Every one of these tiles has a label already. Give unlabelled ones.")
    confidences, guesses = card.task.answers(_outputs(model, pool, places, runtime), 2)
    doubts = (1 + confidences.diff()[:, 0]).numpy()
    chosen = list(range(len(places)))
    if len(places) > count:
        chosen = _central(_outputs(model.without_heads(), pool, places, runtime), doubts, count)
    return [
        Suggestion(
            pool.tiles[places[each]],
            pool.pixels[places[each]],
            card.classes[guesses[each, 0]],
            float(doubts[each]),
        )
        for each in sorted(chosen, key=lambda each: -doubts[each])
    ]


def labels_to_check(model: Classifier, data: Dataset, count: int, runtime: Runtime) -> list[Suggestion]:
    """Each label is judged by a frozen teacher's probe on all the others.

    A trained model would not do, since it has learnt the wrong labels too.
    """
    every = np.arange(len(data))
    split, card = Split(every, every[:0], every[:0]), model.card
    setup = Setup(data, runtime, fixed_split=split, fixed_scaling=card.scaling)
    network = next((each for each in model.networks if each.probe), None) or start_frozen(setup, FOUNDATION)
    assert network.probe
    targets = setup.task.targets(torch.from_numpy(data.labels))
    scores = scores_by_the_others(network.probe, setup.features(network)(every), targets)
    rivals, guesses = scores.masked_fill(targets > 0, -torch.inf).max(1)
    doubts = ((1 + rivals - (scores * targets).sum(1)) / 2).numpy()
    tiles = stored_tiles(data)
    return [
        Suggestion(
            tiles.at(each)._replace(path=data.paths[each]),
            data[each][0],
            data.classes[guesses[each]],
            float(doubts[each].clip(0, 1)),
            data.classes[data.labels[each]],
        )
        for each in np.argsort(-doubts, kind="stable")[:count]
    ]


def _outputs(model: Classifier, pool: Pool, places: np.ndarray, runtime: Runtime) -> Tensor:
    engine, outputs = Engine(model, runtime), []
    route = engine.route(len(places))
    with progress("Looking at the tiles", len(places)) as advance:
        for start in range(0, len(places), engine.batch_size):
            batch = engine.batch_of(pool.pixels[places[start : start + engine.batch_size]], len(places))
            outputs.append(route(batch).cpu())
            advance(len(batch))
    return torch.cat(outputs)


def _central(features: Tensor, weights: np.ndarray, count: int) -> list[int]:
    """The one nearest to the middle of each of `count` clusters."""
    points = functional.normalize(features - features.mean(0)).numpy()
    distances = KMeans(count, random_state=0).fit_transform(points, sample_weight=weights + 1e-6)
    chosen: list[int] = []
    for to_centre in distances.T:
        to_centre[chosen] = np.inf
        chosen.append(int(to_centre.argmin()))
    return chosen
