import numpy as np
import pytest
import torch

from rsfast.api.data import convert
from rsfast.data.generated import write_scenes
from rsfast.data.loaders import native, open_loader
from rsfast.data.loaders.native import ResidentLoader, StreamingLoader
from rsfast.data.order import epoch_order, evaluation_order
from rsfast.runtime.errors import RsfastError
from tests.data.making import class_folders, needs, raster_folders

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)]
ROUTES = [("ffcv", "native"), ("ffcv", "ffcv"), ("ffcv", "dali"), ("dali", "native"), ("dali", "dali")]
SOURCES = {
    "jpeg": lambda root: write_scenes(root, 2, 10, size=50, suffix=".jpg"),
    "png": lambda root: class_folders(root, per_class=10, shape=(5, 7, 3)),
    "uint16": lambda root: raster_folders(root, 13, high=65536, per_class=10),
    "float32": lambda root: raster_folders(root, 2, "float32", per_class=10),
}


def assert_delivers(data, order, batches, tolerance=0):
    for row, batch in zip(order, batches, strict=True):
        expected = np.stack([data[index][0] for index in row])
        found = batch.gather().cpu().numpy()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert np.abs(found.astype(float) - expected).mean() <= tolerance


def loader_for(data, kind, device):
    if kind != "native":
        needs(kind)
    return open_loader(data, kind, device)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("format", "kind"), ROUTES)
def test_every_loader_follows_the_order(root, source, format, kind, device):
    SOURCES[source](root)
    data = convert(root, format=format)
    loader, indices = loader_for(data, kind, device), np.arange(1, len(data))
    nvjpeg = (source, format, kind, device.type) == ("jpeg", "dali", "dali", "cuda")  # it rounds differently
    orders = [
        epoch_order(indices, 3, (0,), 0),
        evaluation_order(indices, 32),
        epoch_order(indices, 3, (0,), 1),
    ]
    for order in orders:
        assert_delivers(data, order, loader.batches(order), tolerance=1 if nvjpeg else 0)


@pytest.mark.parametrize(("format", "kind"), ROUTES)
def test_epochs_may_overlap_or_be_abandoned(root, format, kind):
    SOURCES["png"](root)
    data = convert(root, format=format)
    loader = loader_for(data, kind, CPU)
    first, second = (epoch_order(np.arange(len(data)), 2, (0,), epoch) for epoch in (0, 1))
    next(loader.batches(second))
    paused = loader.batches(first)
    next(paused)
    assert_delivers(data, second, loader.batches(second))
    assert_delivers(data, first[1:], paused)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("source", ["png", "uint16"])
def test_streaming_and_uploading_in_parts(root, source, device, monkeypatch):
    SOURCES[source](root)
    data = convert(root)
    monkeypatch.setattr(native, "UPLOAD_BYTES", 3 * data.layout.image_bytes)
    streaming, order = StreamingLoader(data, device), epoch_order(np.arange(len(data)), 3, (0,), 0)
    for loader in (streaming, streaming.make_resident()):
        assert_delivers(data, order, loader.batches(order))


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_data_that_fits_is_one_buffer_for_every_batch(root, device):
    SOURCES["png"](root)
    loader, order = open_loader(convert(root), "native", device), np.arange(6).reshape(3, 2)
    assert isinstance(loader, ResidentLoader)
    first, *others = [*loader.batches(order), *loader.batches(order)]
    assert all(batch.buffer is first.buffer for batch in others)


@pytest.mark.gpu
def test_resident_batches_never_wait_for_the_gpu(root):
    SOURCES["png"](root)
    loader = open_loader(convert(root), "native", torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader.batches(np.arange(6).reshape(3, 2)))) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["native", "ffcv", "dali"])
def test_a_gpu_that_lags_behind_the_host_still_sees_each_batch(root, kind, monkeypatch):
    monkeypatch.setattr(native, "RESIDENT_SHARE", 0)
    SOURCES["png"](root)
    data = convert(root)
    order, seen = epoch_order(np.arange(len(data)), 1, (0,), 0), []
    for batch in loader_for(data, kind, torch.device("cuda")).batches(order):
        torch.cuda._sleep(20_000_000)
        seen.append(batch.of(batch.gather()))
    assert_delivers(data, order, seen)


def test_ffcv_leaves_pytorch_its_threads(root):
    SOURCES["png"](root)
    threads = torch.get_num_threads()
    list(loader_for(convert(root), "ffcv", CPU).batches(np.array([[0, 1]])))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("kind", "message"), [("ffcv", "--format ffcv"), ("other", "native, ffcv, dali")])
def test_a_loader_that_cannot_serve_says_so(root, kind, message):
    SOURCES["png"](root)
    with pytest.raises(RsfastError, match=message):
        open_loader(convert(root, format="dali"), kind, CPU)
