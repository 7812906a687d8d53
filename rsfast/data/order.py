"""Which sample goes where in an epoch. Loaders only follow these tables."""

import math

import numpy as np


def epoch_order(
    indices: np.ndarray,
    batch_size: int,
    key: tuple[int, ...],
    epoch: int,
    labels_to_balance: np.ndarray | None = None,
) -> np.ndarray:
    """An epoch's batches as [steps, batch], the last one filled from the next epoch's permutation.

    With `labels_to_balance`, the whole dataset's labels, every class is drawn equally often.
    """
    indices = np.asarray(indices, np.int64)
    batch_size = min(batch_size, len(indices))
    steps = math.ceil(len(indices) / batch_size)

    def permutation(number: int) -> np.ndarray:
        random = np.random.default_rng([*key, number, len(key)])  # a seed's trailing zeros would not count
        if labels_to_balance is None:
            return random.permutation(indices)
        return random.permutation(_balanced(indices, labels_to_balance[indices], random))

    order = np.concatenate([permutation(epoch), permutation(epoch + 1)])
    return order[: steps * batch_size].reshape(steps, batch_size)


def evaluation_order(indices: np.ndarray, batch_size: int) -> np.ndarray:
    """The indices in order as [steps, batch], the last batch padded with the final one."""
    padding = -len(indices) % batch_size
    return np.pad(np.asarray(indices, np.int64), (0, padding), mode="edge").reshape(-1, batch_size)


def _balanced(indices: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many indices again, in equal shares by class; an image repeats only once its class is used up."""
    classes = random.permutation(np.unique(labels))
    shares = np.bincount(np.arange(len(indices)) % len(classes))
    return np.concatenate(
        [
            np.resize(random.permutation(indices[labels == label]), share)
            for label, share in zip(classes, shares, strict=True)
        ]
    )
