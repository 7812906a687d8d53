"""Our files in the stock FFCV and DALI, and FFCV's files in rsfast."""

import tarfile

import numpy as np
import pytest
import torch

from rsfast.api.data import convert
from rsfast.data.generated import write_scenes
from rsfast.data.stores import beton, shards
from rsfast.runtime.errors import RsfastError
from tests.data.making import class_folders, needs, noise, raster_folders


@pytest.fixture
def ffcv():
    return needs("ffcv")


@pytest.mark.filterwarnings("ignore:Pytorch currently")
@pytest.mark.parametrize("deep", [False, True])
def test_stock_ffcv_reads_our_file(ffcv, root, deep, monkeypatch):
    monkeypatch.setattr(beton, "IMAGES_PER_PAGE", 1)  # so that these few images fill several pages
    raster_folders(root, 5, per_class=6) if deep else class_folders(root, per_class=6)
    data = convert(root, size=450)
    loader = ffcv.Loader(str(data.store.path), len(data), num_workers=torch.get_num_threads())
    ((images, labels),) = loader
    np.testing.assert_array_equal(images.numpy(), np.stack([image for image, _ in data]), strict=True)
    assert labels.ravel().tolist() == data.labels.tolist()


def write_beton(ffcv, path, field, images):
    fields = {"pixels": field, "target": ffcv.fields.IntField()}
    samples = list(zip(images, [10, 2, 2, 0], strict=True))
    ffcv.DatasetWriter(str(path), fields, num_workers=1).from_indexed_dataset(samples)
    return path


@pytest.mark.parametrize("kind", ["raw", "jpg", "bands last", "bands first"])
def test_a_file_that_ffcv_wrote_converts(ffcv, tmp_path, kind):
    if kind in ("raw", "jpg"):
        images = [np.full((16, 12, 3), noise(3), np.uint8) for _ in range(4)]
        field, written = ffcv.fields.RGBImageField(kind, jpeg_quality=100), images
    else:
        images = [noise((16, 12, 5), "int16", 9000) for _ in range(4)]
        written = [image.transpose(2, 0, 1).copy() for image in images] if kind == "bands first" else images
        field = ffcv.fields.NDArrayField(np.dtype("int16"), written[0].shape)
    data = convert(write_beton(ffcv, tmp_path / "theirs.beton", field, written))
    assert (data.classes, data.labels.tolist()) == (("0", "2", "10"), [2, 1, 1, 0])
    np.testing.assert_allclose([image for image, _ in data], images, atol=2 if kind == "jpg" else 0)


@pytest.mark.parametrize(
    "harm",
    [
        lambda old: old[:-30],
        lambda old: old[:3000],
        lambda old: old[:16] + bytes(8) + old[24:],
        lambda _: b"text",
    ],
    ids=["table cut", "pages cut", "writer killed", "no beton"],
)
def test_a_beton_that_is_not_whole_is_refused(root, tmp_path, harm):
    class_folders(root)
    (tmp_path / "x.beton").write_bytes(harm(convert(root).store.path.read_bytes()))
    with pytest.raises(RsfastError, match="Write it again"):
        convert(tmp_path / "x.beton", skip_bad=True)


def test_jpegs_go_into_shards_untouched_and_shuffled(root):
    data = convert(write_scenes(root, 2, 10, suffix=".jpg"), format="dali")
    with tarfile.open(data.path / "shard-00000.tar") as shard:
        held = {int(name[:-4]): shard.extractfile(name).read() for name in shard.getnames() if "jpg" in name}
    assert held == {index: (root / path).read_bytes() for index, path in enumerate(data.paths)}
    assert list(held) != sorted(held)


@pytest.mark.parametrize("deep", [False, True])
def test_stock_dali_reads_our_shards(root, deep, monkeypatch):
    dali = needs("dali")
    monkeypatch.setattr(shards, "SHARD_BYTES", 8000)
    if deep:
        raster_folders(root, 13, high=65536, per_class=6)
    else:
        class_folders(root, suffix=".jpg")
        class_folders(root, ("c", "d"))
    data = convert(root, format="dali")
    paths, indexes = (sorted(map(str, data.path.glob(pattern))) for pattern in ("*.tar", "*.idx"))
    assert len(paths) > 1

    with dali.Pipeline(len(data), 1, None) as pipeline:
        encoded, label = dali.fn.readers.webdataset(
            paths=paths,
            index_paths=indexes,
            ext=["jpg;png;npy", "cls"],
            dtypes=[dali.types.UINT8, dali.types.INT32],
            missing_component_behavior="error",
        )
        pipeline.set_outputs((dali.fn.decoders.numpy if deep else dali.fn.decoders.image)(encoded), label)
    images, labels = pipeline.run()
    found = {images.at(at).tobytes(): labels.at(at).item() for at in range(len(data))}
    assert found == {image.tobytes(): label for image, label in data}
