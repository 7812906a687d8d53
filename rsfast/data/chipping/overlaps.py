"""How chips lie in relation to one another, across scenes."""

from collections.abc import Sequence

import numpy as np
import shapely
from rasterio import CRS

from rsfast.data.chipping.placing import squares
from rsfast.data.chipping.scenes import ChipScene
from rsfast.data.chipping.shapes import Shapes, moved

TOUCHING = 0.001  # pixels: chips that only share an edge do not overlap


def relate(scenes: Sequence[ChipScene], chips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each chip's place, and the pairs of chips that overlap, as two rows.

    No one CRS suits all scenes. So a place is the first scene that holds the chip's centre, then the
    centre's column and row there, counted in chips.
    """
    members = [np.flatnonzero(chips["scene"] == number) for number in range(len(scenes))]
    boxes, outlines = np.empty(len(chips), object), np.empty(len(chips), object)
    by_crs: dict[CRS, list[int]] = {}
    for number, (scene, own) in enumerate(zip(scenes, members, strict=True)):
        boxes[own] = squares(chips["column"][own], chips["row"][own], scene.side, TOUCHING)
        if len(own):
            outlines[own] = moved(boxes[own], scene.grid.transform)
            by_crs.setdefault(scene.grid.crs, []).append(number)
    sets = []
    for crs, numbers in by_crs.items():
        indices = np.concatenate([members[each] for each in numbers])
        sets.append(
            (indices, Shapes(outlines[indices], crs), Shapes(shapely.centroid(outlines[indices]), crs))
        )

    places, pairs = np.zeros((len(chips), 3)), []
    for number in reversed(range(len(scenes))):  # so that the first scene has the last word on a place
        scene, own = scenes[number], members[number]
        if not len(own):
            continue
        tree = shapely.STRtree(boxes[own])
        for indices, shapes, centres in sets:
            found, parts = shapes.on(scene.grid)
            other, chip = tree.query(parts)  # by bounding box, which errs on the safe side
            pair = np.array([own[chip], indices[found][other]], np.int32)
            pairs.append(pair[:, pair[0] < pair[1]])

            found, points = centres.on(scene.grid)
            places[indices[found], 0] = number
            places[indices[found], 1:] = shapely.get_coordinates(points).round(2) / scene.side
    return places, np.concatenate(pairs, axis=1)
