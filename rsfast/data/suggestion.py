"""A tile that a person is asked to look at."""

from typing import NamedTuple

import numpy as np

from rsfast.data.sources.tiles import Tile


class Suggestion(NamedTuple):
    tile: Tile
    pixels: np.ndarray  # as the model takes them
    guess: str
    score: float  # from 0 to 1; the higher, the more worth a look
    given: str = ""  # its label so far
