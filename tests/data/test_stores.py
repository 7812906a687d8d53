from functools import partial
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rsfast.data.conversion import convert_listing
from rsfast.data.sources.listing import PARTS, Listing, Sample
from rsfast.data.stores import beton, shards
from rsfast.imagery.bands import unnamed_bands
from rsfast.imagery.image import Image
from rsfast.runtime.errors import RsfastError

rows = st.tuples(st.sampled_from(["a", "é", "水"]), st.sampled_from(PARTS), st.booleans())


def broken():
    raise RsfastError("broken.")


@settings(max_examples=60)
@given(
    st.sampled_from(["ffcv", "dali"]),
    st.sampled_from(["uint8", "uint16", "int16", "float32"]),
    st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 4, 13])),
    st.lists(rows, min_size=1, max_size=20).filter(lambda rows: any(usable for *_, usable in rows)),
    st.integers(0, 99),
)
def test_every_bit_and_label_comes_back(tmp_path_factory, format, dtype, shape, rows, seed):
    random, size = np.random.default_rng(seed), np.prod(shape) * np.dtype(dtype).itemsize
    samples, expected = [], []
    for number, (label, part, usable) in enumerate(rows):
        pixels = np.frombuffer(random.bytes(size), dtype).reshape(shape)
        pixels = np.where((pixels > -1e20) & (pixels < 1e20), pixels, 1)  # the rest would be gaps
        decode = partial(Image, pixels, unnamed_bands(shape[2])) if usable else broken
        samples.append(Sample(str(number), decode, label, part))
        expected += [(str(number), pixels.tobytes(), label, part)] * usable

    # Small pages and shards, so that a few images fill several.
    with (
        patch.multiple(beton, SMALLEST_PAGE=64, IMAGES_PER_PAGE=2),
        patch.object(shards, "SHARD_BYTES", 9000),
    ):
        data = convert_listing(
            Listing(samples), tmp_path_factory.mktemp("store") / "x", format=format, skip_bad=True
        )
    assert {(image.shape, image.dtype.name) for image, _ in data} == {(shape, dtype)}
    assert expected == [
        (path, image.tobytes(), data.classes[label], PARTS[part])
        for path, (image, label), part in zip(data.paths, data, data.parts, strict=True)
    ]
    assert len(data.skipped) == len(rows) - len(expected)
