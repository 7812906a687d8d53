"""Dividing chips into spatial blocks that share no ground, so that no split of whole blocks can leak.

The area is cut in two again and again, between labels where that can be done. Where a cut must pass through
overlapping chips, those on its far side that reach a chip on its near side are dropped.
"""

from typing import NamedTuple

import numpy as np

from rsfast.data.neighbours import linked_sets

LARGEST_SHARE = 1 / 20  # of a class in one block, so that a split of whole blocks comes near its ratio
LEAST_SPAN = 4  # chips; narrower blocks would make near neighbours of training and test chips
FEWEST_BLOCKS = 3  # for each class, whatever the span: for training, validation and testing


class Block(NamedTuple):
    chips: np.ndarray  # indices among all chips
    places: np.ndarray  # a scene, then column and row in chips
    labels: np.ndarray
    shapes: np.ndarray  # the polygon or point that each chip is from
    overlaps: np.ndarray  # two rows of indices into the above

    def part(self, kept: np.ndarray) -> "Block":
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        overlaps = renumbered[self.overlaps[:, kept[self.overlaps].all(axis=0)]]
        return Block(self.chips[kept], self.places[kept], self.labels[kept], self.shapes[kept], overlaps)


def draw_blocks(
    places: np.ndarray, labels: np.ndarray, shapes: np.ndarray, overlaps: np.ndarray
) -> np.ndarray:
    """Each chip's block, or -1 if it is dropped."""
    totals = np.bincount(labels)
    pending, blocks = [Block(np.arange(len(labels)), places, labels, shapes, overlaps)], []
    while pending:
        block = pending.pop()
        if halves := next(filter(None, (_cut(block, label) for label in _crowded(block, totals))), None):
            pending += halves
        else:
            blocks.append(block)
    for label in np.unique(labels):
        _spread(blocks, label)

    numbers = np.full(len(labels), -1)
    for number, block in enumerate(blocks):
        numbers[block.chips] = number
    for block in blocks:
        # With few labels, even a narrow block holds too many for a split to come near its shares.
        if len(block.chips) > LARGEST_SHARE * len(labels):
            numbers[block.chips] = numbers.max() + 1 + _patches(block)
    return numbers


def _patches(block: Block) -> np.ndarray:
    """Numbers the sets of chips that overlaps and shared polygons hold together."""
    _, first, shape = np.unique(block.shapes, return_index=True, return_inverse=True)
    return linked_sets(np.hstack([block.overlaps, [np.arange(len(shape)), first[shape]]]), len(shape))


def _crowded(block: Block, totals: np.ndarray) -> list[int]:
    """The classes of which the block holds too much, over enough ground to cut; the largest share first."""
    shares = np.bincount(block.labels, minlength=len(totals)) / np.maximum(totals, 1)
    crowded = []
    for label in np.argsort(-shares, kind="stable")[: (shares > LARGEST_SHARE).sum()].tolist():
        several_scenes, *spans = np.ptp(block.places[block.labels == label], axis=0)
        if several_scenes or max(spans) > LEAST_SPAN:
            crowded.append(label)
    return crowded


def _spread(blocks: list[Block], label: int) -> None:
    """Cut blocks until the class is in enough of them, or none can be cut."""
    while len(holding := [at for at, block in enumerate(blocks) if label in block.labels]) < FEWEST_BLOCKS:
        for at in sorted(holding, key=lambda at: -(blocks[at].labels == label).sum()):
            if halves := _cut(blocks[at], label):
                blocks[at : at + 1] = halves
                break
        else:
            return


def _cut(block: Block, label: int) -> list[Block] | None:
    """The two sides of the straight cut that divides the class most evenly for the least harm."""
    _, near, far = max((_best_cut(block, label, axis) for axis in (1, 2)), key=lambda cut: cut[0])
    return [block.part(near), block.part(far)] if near.any() else None


def _best_cut(block: Block, label: int, axis: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Its merit, and masks for its sides. Cut n has the first n chips along the axis on its near side."""
    count, in_class = len(block.chips), block.labels == label
    rank = np.argsort(np.lexsort((block.places[:, axis], block.places[:, 0])))
    reach = rank.copy()  # the lowest rank that a chip overlaps
    for one, other in (block.overlaps, block.overlaps[::-1]):
        np.minimum.at(reach, one, rank[other])

    def passing(after: np.ndarray, before: np.ndarray) -> np.ndarray:
        """For each cut, how many of these pairs of ranks it passes between."""
        starts, ends = (
            np.bincount(each[after < before] + 1, minlength=count + 1) for each in (after, before)
        )
        return np.cumsum(starts - ends)

    near = np.searchsorted(np.sort(rank[in_class]), np.arange(count + 1))
    far = in_class.sum() - np.searchsorted(np.sort(reach[in_class]), np.arange(count + 1))
    dropped = passing(reach, rank)
    cut_shapes = passing(_by(block.shapes, np.minimum, rank), _by(block.shapes, np.maximum, rank))
    lost_classes = passing(_by(block.labels, np.maximum, reach), _by(block.labels, np.minimum, rank))

    length = 1 + np.ptp(block.places[in_class, axis])  # cutting across the longer side keeps blocks square
    merits = length * np.minimum(near, far) * (lost_classes == 0) / (1 + dropped + cut_shapes)
    best = merits.argmax()  # 0, with nothing on its near side, if no cut has any merit
    return merits[best], rank < best, reach >= best


def _by(keys: np.ndarray, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
    order = np.argsort(keys, kind="stable")
    return reduction.reduceat(values[order], np.unique(keys[order], return_index=True)[1])
