"""Fitting a probe to a few labelled tiles, and then to its own opinions of the unlabelled ones.

The probe is a ridge regression. A tile's next opinion comes from the fit to all other tiles, which has a
closed form, so no mistake can confirm itself. The work grows in proportion to the tiles.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rsfast.models.probe import COMPONENTS, Probe
from rsfast.models.tasks import Task
from rsfast.runtime.process import seeded
from rsfast.training.calibration import LEAST_IMAGES, best_gain

PENALTY = 0.1  # on the squared weights, for a thousand tiles or fewer
NOISY_PENALTY = 0.5  # the same, where some labels are thought to be wrong
LABEL_WEIGHT = 5.0  # of a labelled tile, where an unlabelled one has 1
ROUNDS, FOLDS = 10, 5
SHARPNESS, FIRST_SHARPNESS = 15.0, 20.0  # turn a regression's scores into logits
# The pool's class shares are estimated, with a pull towards even ones that keeps rare classes alive: 1 would
# force them. Cross-validation chooses among these, and None, which leaves the pool out.
PULLS = 0.6, 0.3, 0.8, None
SPECTRUM_SHARES = 0.2, 0.5, 0.05  # of the features' variance, which the statistics of many bands may have
MOST_TILES_FOR_COMPONENTS = 8000


@torch.no_grad()
def fit_probe(probe: Probe, task: Task, features: Tensor, labels: np.ndarray) -> None:
    """The first rows of `features` have `labels`, and the others none."""
    spectral = probe.spectral_features
    targets, trials = task.targets(torch.from_numpy(labels)), []
    for share in SPECTRUM_SHARES if spectral else [0.0]:
        _fit_projection(probe.projection, features, spectral, share)
        regression = _Regression(components_of(probe, features), targets)
        for pull in PULLS if len(features) > len(labels) else [None]:
            logits = SHARPNESS * regression.held_out_scores(pull)
            gain = best_gain(task, logits, labels)
            error = float((task.confidences(gain * logits) - targets).square().sum())
            trials.append((error, share, pull, gain))
    _, best_share, pull, gain = min(trials, key=lambda trial: trial[0])
    if best_share != share:
        _fit_projection(probe.projection, features, spectral, best_share)
        regression = _Regression(components_of(probe, features), targets)
    weights = regression.fit(torch.arange(len(labels)), pull)[0] * SHARPNESS
    weights *= gain if len(labels) >= LEAST_IMAGES else 1
    probe.head.load_state_dict({"weight": weights[:-1].T, "bias": weights[-1]})


@torch.no_grad()
def components_of(probe: Probe, features: Tensor) -> Tensor:
    """`features` may be fp16, and are never all copied."""
    return torch.cat([probe.components(part.float()) for part in features.split(4096)])


@torch.no_grad()
def probe_logits(probe: Probe, features: Tensor) -> Tensor:
    return probe.head(components_of(probe, features))


@torch.no_grad()
def scores_by_the_others(probe: Probe, features: Tensor, targets: Tensor) -> Tensor:
    """For each tile, what a fit to all other tiles makes of it: about 1 for its class, and 0 for the rest."""
    _fit_projection(probe.projection, features, probe.spectral_features, SPECTRUM_SHARES[0])
    return _Ridge(components_of(probe, features), torch.ones(len(targets)), NOISY_PENALTY).left_out(targets)


def _fit_projection(projection: nn.Linear, features: Tensor, spectral: int, share: float) -> None:
    """Standardise the features, and keep their principal components."""
    with seeded((0,), torch.device("cpu")):
        sample = features[torch.randperm(len(features))[:MOST_TILES_FOR_COMPONENTS]].float()
        mean, spread = sample.mean(0), sample.std(0, correction=0)
        scale = 1 / spread.clamp_min(1e-3 * float(spread.mean()) + 1e-12)
        if spectral:
            scale[-spectral:] *= (share / (1 - share) * (len(scale) - spectral) / spectral) ** 0.5
        standard = functional.normalize((sample - mean) * scale)
        _, _, axes = torch.svd_lowrank(standard, min(COMPONENTS, *standard.shape), niter=1)
    weight = functional.pad(axes, (0, COMPONENTS - axes.shape[1])).T * scale / len(scale) ** 0.5
    projection.load_state_dict({"weight": weight, "bias": -weight @ mean})


class _Ridge:
    """Solved once for all targets."""

    def __init__(self, components: Tensor, weights: Tensor, penalty: float = PENALTY) -> None:
        self.inputs = functional.pad(components, (0, 1), value=1.0)
        weighted = (self.inputs * weights[:, None]).T
        penalties = penalty * max(1, len(components) / 1000) ** 0.5 * torch.eye(len(weighted))
        self.solver = torch.linalg.solve(weighted @ self.inputs + penalties, weighted)
        self._leverage = (self.inputs * self.solver.T).sum(1, keepdim=True)

    def left_out(self, targets: Tensor) -> Tensor:
        return (self.inputs @ (self.solver @ targets) - self._leverage * targets) / (1 - self._leverage)


class _Regression:
    """The first tiles have `targets`."""

    def __init__(self, components: Tensor, targets: Tensor) -> None:
        self._components, self._targets = components, targets
        weights = torch.where(torch.arange(len(components)) < len(targets), LABEL_WEIGHT, 1.0)
        self._all = _Ridge(components, weights)

    def fit(self, known: Tensor, pull: float | None) -> tuple[Tensor, Tensor]:
        """From the labels of the `known` tiles: weights with the bias last, and the other tiles' scores."""
        targets = self._targets[known]
        weights = _Ridge(self._components[known], torch.ones(len(known))).solver @ targets
        scores = self._all.inputs @ weights
        if pull is None:
            return weights, scores
        for sharpness in FIRST_SHARPNESS, *[SHARPNESS] * ROUNDS:
            opinions = _pulled(sharpness * scores, pull)
            opinions[known] = targets
            scores = self._all.left_out(opinions)
        return self._all.solver @ opinions, scores

    def held_out_scores(self, pull: float | None) -> Tensor:
        """Of each labelled tile, from a fit that lacked its label."""
        by_class = self._targets.argmax(1).argsort(stable=True)
        folds, scores = torch.arange(len(by_class)) % FOLDS, torch.zeros_like(self._targets)
        for fold in folds.unique():
            held_out = by_class[folds == fold]
            scores[held_out] = self.fit(by_class[folds != fold], pull)[1][held_out]
        return scores


def _pulled(logits: Tensor, pull: float) -> Tensor:
    """Probabilities whose class shares lie between their own and even ones, by unbalanced Sinkhorn steps."""
    own, boost = logits.softmax(1), torch.ones(logits.shape[1])
    for _ in range(20):
        found = own.T @ (1 / (own @ boost)) / len(own)
        boost = (len(boost) * found + 1e-8) ** -pull
    return functional.normalize(own * boost, p=1)
