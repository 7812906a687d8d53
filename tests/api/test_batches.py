import numpy as np
import pytest
import torch

import rsfast
from rsfast import RsfastError
from rsfast.data.splits import make_split


def epoch(data, **options):
    images, targets = zip(*rsfast.batches(data, batch_size=16, device="cpu", **options), strict=True)
    return torch.cat(images), torch.cat(targets)


def test_a_batch_is_a_function_of_seed_and_epoch(data):
    images, targets = epoch(data, augment="uniform")
    assert images.shape == (80, 3, 32, 32)
    assert 0 <= images.min() < images.max() <= 1
    torch.testing.assert_close(targets.sum(1), torch.ones(80))
    assert ((targets > 0) & (targets < 1)).any()
    assert torch.equal(images, epoch(data, augment="uniform")[0])
    assert not torch.equal(images[:16], images[16:32])
    for other in {"seed": 1}, {"epoch": 1}, {"augment": "slt"}:
        assert not torch.equal(images, epoch(data, **{"augment": "uniform"} | other)[0])


def test_held_out_images_come_once_each_as_stored(data):
    images, targets = epoch(data, split="test")
    stored, labels = zip(*(data[index] for index in make_split(data, None, 0, 0.1).test), strict=True)
    torch.testing.assert_close(images, torch.tensor(np.stack(stored)).permute(0, 3, 1, 2) / 255)
    assert targets.argmax(1).tolist() == list(labels)


@pytest.mark.parametrize("options", [{"split": "all"}, {"augment": "strong"}, {"batch_size": 0}])
def test_bad_options_fail_at_the_call(data, options):
    with pytest.raises(RsfastError):
        rsfast.batches(data, **options)
