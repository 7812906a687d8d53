"""From scenes and labels to the chips that are worth storing, each in its spatial block."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import shapely

from rsfast.data.chipping.blocks import FEWEST_BLOCKS, draw_blocks
from rsfast.data.chipping.labels import Layer
from rsfast.data.chipping.overlaps import relate
from rsfast.data.chipping.placing import contradicted, place_chips
from rsfast.data.chipping.scenes import ChipScene
from rsfast.data.chipping.shapes import bounds_of, crs_name
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import Listing, Sample
from rsfast.data.survey import choose_layout
from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError


def list_chips(
    scenes: Sequence[ChipScene], layers: Sequence[Layer], size: int, stride: int, bands: Sequence[str]
) -> Listing:
    names, labels = np.unique(np.concatenate([layer.labels for layer in layers]), return_inverse=True)
    chips, conflicts = _place(scenes, layers, labels, stride / size)
    selection = _Selection(scenes, names, chips)
    selection.drop(conflicts, "are claimed by another class too", "Mend the labels, or give a smaller --size")
    selection.drop(selection.beyond_edge(), "reach beyond their scene", "Give a smaller --size")
    selection.drop(selection.mostly_missing(size, bands), "are mostly nodata", "Check the nodata value")

    chips = selection.chips
    places, overlaps = relate(scenes, chips)
    blocks = draw_blocks(places, chips["label"], chips["shape"], overlaps)
    selection.drop(blocks < 0, "overlap a chip in another spatial block", "Give a larger --stride")
    sites = np.concatenate([layer.sites for layer in layers])
    blocks = _with_whole_fields(blocks[blocks >= 0], selection.chips, sites, names)
    _note_scarce_classes(names, selection.chips["label"], blocks)

    samples = [
        sample._replace(group=str(block)) for sample, block in zip(selection.samples(), blocks, strict=True)
    ]
    return Listing(samples, _numeric_order({sample.label for sample in samples}), tuple(selection.skipped))


class _Selection:
    """The chips that are still in the running, and the paths of those that are not."""

    def __init__(self, scenes: Sequence[ChipScene], names: np.ndarray, chips: np.ndarray) -> None:
        self._scenes, self._names = scenes, names
        self.chips = chips
        self.skipped: list[str] = []

    def samples(self) -> list[Sample]:
        return [self._sample(*chip) for chip in self.chips.tolist()]

    def drop(self, unwanted: np.ndarray, reason: str, remedy: str) -> None:
        paths = [self._sample(*chip).path for chip in self.chips[unwanted].tolist()]
        if unwanted.all():
            raise RsfastError(f"No chip is left: the last {len(paths):,} {reason}. {remedy}.")
        if paths:
            note(f"Left out {len(paths):,} chip(s) that {reason}, such as {paths[0]}.")
        self.chips = self.chips[~unwanted]
        self.skipped += paths

    def beyond_edge(self) -> np.ndarray:
        limits = np.array(
            [(each.grid.width - each.side, each.grid.height - each.side) for each in self._scenes]
        )
        corners = np.column_stack([self.chips["column"], self.chips["row"]])
        return ((corners < 0) | (corners > limits[self.chips["scene"]])).any(axis=1)

    def mostly_missing(self, size: int, bands: Sequence[str]) -> np.ndarray:
        layout = choose_layout(self.samples(), size, bands, None)

        def check(chip: tuple[int, ...]) -> bool:
            number, row, column, *_ = chip
            scene = self._scenes[number]
            return bool(scene.open().fitted(scene.window(column, row), layout).has_data.mean() < 0.5)

        missing = []
        with progress("Looking for nodata", len(self.chips)) as advance:
            for result in try_each(check, self.chips.tolist(), result_bytes=1):
                if isinstance(result, RsfastError):
                    raise result
                missing.append(result)
                advance(1)
        return np.array(missing)

    def _sample(self, number: int, row: int, column: int, label: int, shape: int) -> Sample:
        scene = self._scenes[number]
        return Sample(f"{scene.name}/x{column}_y{row}", partial(scene.chip, column, row), self._names[label])


def _place(
    scenes: Sequence[ChipScene], layers: Sequence[Layer], labels: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """The chips, `step` of their side apart, in the order that reads fastest; and which are contradicted."""
    firsts = np.cumsum([0, *(len(layer.labels) for layer in layers[:-1])])
    placed, conflicts = [], []
    reached = np.zeros(len(labels), bool)
    for number, scene in enumerate(scenes):
        indices, parts = zip(*(layer.shapes.on(scene.grid) for layer in layers), strict=True)
        shapes = np.concatenate([first + each for first, each in zip(firsts, indices, strict=True)])
        if not len(shapes):
            continue
        geometries, stride = np.concatenate(parts), max(1, round(step * scene.side))
        chips = place_chips(geometries, scene.side, stride, scene.grid.width, scene.grid.height)
        chips["scene"], chips["label"] = number, labels[shapes][chips["shape"]]
        chips = chips[np.unique(chips[["row", "column", "label"]], return_index=True)[1]]
        conflicts.append(contradicted(chips, geometries, labels[shapes], scene.side))
        chips["shape"] = shapes[chips["shape"]]
        placed.append(chips)
        reached[shapes] = True

    if not placed:
        raise RsfastError(_apart(scenes[0], layers[0]))
    if not reached.all():
        note(f"Left out {(~reached).sum():,} polygon(s) or point(s) that lie on no scene.")
    if bare := len(scenes) - len(placed):
        note(f"{bare:,} of the scenes have no label on them.")
    return np.concatenate(placed), np.concatenate(conflicts)


def _apart(scene: ChipScene, layer: Layer) -> str:
    theirs, ours = (
        ", ".join(f"{edge:.7g}" for edge in bounds)
        for bounds in (shapely.total_bounds(layer.shapes.geometries), bounds_of(scene.grid))
    )
    return (
        f"No label lies on a scene. The labels span {theirs} in {crs_name(layer.shapes.crs)}, and "
        f"{scene.name} spans {ours} in {crs_name(scene.grid.crs)}. Check their CRS, and that x is first."
    )


def _with_whole_fields(
    blocks: np.ndarray, chips: np.ndarray, sites: np.ndarray, names: np.ndarray
) -> np.ndarray:
    """A stated site is a group of its own, and so is a polygon that lies in several blocks.

    Only a class with too few polygons for training, validation and testing stays cut.
    """
    shapes, labels = chips["shape"], chips["label"]
    is_cut = np.bincount(np.unique([shapes, blocks], axis=1)[0], minlength=len(sites))[shapes] > 1
    fields = np.bincount(np.unique([labels, shapes], axis=1)[0])
    has_enough, is_stated = fields[labels] >= FEWEST_BLOCKS, (sites[shapes] != "") & (len(set(sites)) > 1)
    if (scarce := np.unique(labels[is_cut & ~has_enough & ~is_stated])).size:
        note(
            f"These classes have fewer than {FEWEST_BLOCKS} polygons, so they are tested on other parts of "
            f"those that they train on, which flatters: {', '.join(names[scarce])}."
        )
    site_numbers = np.unique([site.casefold() for site in sites], return_inverse=True)[1][shapes]
    own = np.where(is_stated, len(sites) + site_numbers, np.where(is_cut & has_enough, shapes, -1))
    return np.where(own < 0, blocks, blocks.max() + 1 + own)


def _note_scarce_classes(names: np.ndarray, labels: np.ndarray, blocks: np.ndarray) -> None:
    counts = np.bincount(np.unique([labels, blocks], axis=1)[0], minlength=len(names))
    if (counts == 0).any():
        note(f"These classes have no chip, and are not in the dataset: {', '.join(names[counts == 0])}.")
    if (counts == 1).any():
        note(f"These classes lie in one spot, so cannot be tested on: {', '.join(names[counts == 1])}.")


def _numeric_order(names: set[str]) -> tuple[str, ...]:
    """Class 2 before class 10. Empty unless all are whole numbers."""
    numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return tuple(sorted(sorted(names), key=int)) if numbers else ()
