import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import CHAINS, UNITS
from rsfast.augment.parameters import draw
from rsfast.benchmarks import augment, peer_chains
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.kernels.raw_batch import RawBatch

CPU = torch.device("cpu")
NONE = CHAINS["none"]
PIXELS = torch.randint(60, 180, (24, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

PEERS = {
    "PIL": lambda chain: peer_chains.pil_chain(chain)(Image.fromarray(PIXELS.numpy())),
    "albumentations": lambda chain: peer_chains.albumentations_chain(chain)(PIXELS.numpy()) / 255,
    "v2": lambda chain: peer_chains.v2_chain(chain)(PIXELS.permute(2, 0, 1)) / 255,
    "device": lambda chain: peer_chains.device_chain(chain)(PIXELS.permute(2, 0, 1)[None])[0],
    "kornia": lambda chain: peer_chains.kornia_chain(chain)(PIXELS.permute(2, 0, 1)[None])[0],
}


def ours(chain):
    raw = RawBatch.of(PIXELS[None])
    table = torch.from_numpy(draw(chain, (0,), 1, 1, raw.shape)[0])
    return Augmenter(chain, raw.shape, RGB, Scaling.eight_bit(3), CPU, "reference")(raw, table)[0]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(augment, "SIDES", (16,))
    monkeypatch.setattr(augment, "BATCHES_PER_WORKER", 1)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize(
    "unit", ["cutmix", "horizontal_flip", "vertical_flip", "grayscale", "auto_contrast", "blur"]
)
def test_peers_do_the_same_work(peer, unit):
    chain = replace(NONE, blur_sigma=(0.8, 0.8), **{unit: 1})
    assert (PEERS[peer](chain) - ours(chain)).abs().max() < 2.5 / 255


@pytest.mark.parametrize("peer", PEERS)
def test_peers_jitter_rotate_and_crop(peer):
    for unit in ("jitter", "rotation"):
        assert (
            max((PEERS[peer](replace(NONE, **{unit: 1})) - ours(NONE)).abs().max() for _ in range(8)) > 0.02
        )
    assert PEERS[peer](replace(NONE, **dict.fromkeys(UNITS, 1), crop=0.5)).shape == (3, 12, 16)


def test_albumentations_differs_between_workers_and_does_not_look_for_updates():
    transform = peer_chains.albumentations_chain(replace(NONE, rotation=1))
    transform(PIXELS.numpy())
    first, second = DataLoader([PIXELS.numpy()] * 2, batch_size=None, collate_fn=transform, num_workers=2)
    assert not torch.equal(first, second)
    assert os.environ["NO_ALBUMENTATIONS_UPDATE"] == "1"


@pytest.mark.parametrize("threshold", [0, 1])
def test_stock_cutmix_gives_the_share_of_pixels_as_targets(threshold):
    torch.manual_seed(0)
    labels = torch.arange(3)
    painted = torch.eye(3)[labels, :, None, None].expand(-1, -1, 20, 20)
    images, targets = peer_chains.stock_cutmix(replace(NONE, cutmix=threshold), 3)(painted, labels)
    torch.testing.assert_close(targets, images.mean((2, 3)))
    assert bool(targets.max() < 1) == bool(threshold)


@pytest.mark.usefixtures("small")
def test_every_peer_is_timed_beside_a_checked_rsfast():
    rows = {row["implementation"]: row for row in augment.run(1, CPU, full=False)}
    assert list(rows) == ["rsfast", "albumentations", "torchvision v2", "PIL", "kornia"]
    assert all(np.isfinite(row["images_per_second"]) and row["seconds"] > 0 for row in rows.values())
    assert rows["rsfast"]["max_error"] < 1e-4


@pytest.mark.usefixtures("small")
def test_a_missing_peer_is_left_out_with_a_note(monkeypatch, capsys):
    monkeypatch.setattr(augment, "find_spec", lambda name: None)
    assert [row["implementation"] for row in augment.run(1, CPU, full=False)] == [
        "rsfast",
        "torchvision v2",
        "PIL",
    ]
    assert "Leaving out albumentations and kornia" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.usefixtures("small")
def test_a_gpu_adds_the_peers_that_run_on_it():
    rows = {row["implementation"]: row for row in augment.run(1, torch.device("cuda"), full=True)}
    assert {"torchvision v2, batched", "reference, compiled"} < set(rows)
    assert max(rows["rsfast"]["max_error"], rows["reference, compiled"]["max_error"]) < 1e-4
