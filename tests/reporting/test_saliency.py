from functools import cache

import pytest
import torch
from torch.nn import functional

from rsfast.models.network import build_network
from rsfast.reporting.activations import features_of
from rsfast.reporting.saliency import method_for, saliency


def planted(labels, corners, size):
    """Grey noise with a red, a green or a blue square in one of the four corners."""
    images, side = 0.4 + 0.2 * torch.rand(len(labels), 3, *size), size[0] // 4
    for image, label, corner in zip(images, labels, corners, strict=True):
        top, left = (half * (whole - side) for half, whole in zip(divmod(int(corner), 2), size, strict=True))
        image[:, top : top + side, left : left + side] = torch.eye(3)[label, :, None, None]
    return images


@cache
def trained(model, size, steps):
    torch.manual_seed(0)
    network = build_network(model, (*size, 3), classes=3, pretrained=False).train()
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(steps):
        labels = torch.arange(9) % 3
        optimiser.zero_grad()
        functional.cross_entropy(network(planted(labels, torch.randint(4, (9,)), size)), labels).backward()
        optimiser.step()
    return network.eval().requires_grad_(False)


def warmest_quarter(heat):
    return int(functional.adaptive_avg_pool2d(heat[None], 2).argmax())


@pytest.mark.parametrize(
    ("model", "size", "steps", "method"),
    [
        ("test_resnet", (64, 96), 40, "Grad-CAM"),
        ("test_efficientnet", (64, 64), 40, "Grad-CAM"),  # from a layer before the last
        ("test_convnext", (96, 96), 30, "Grad-CAM"),
        ("hscnn", (32, 32), 15, "Grad-CAM"),
        ("test_vit", (64, 64), 30, "attention"),
    ],
)
def test_a_map_points_at_a_planted_object(model, size, steps, method):
    network = trained(model, size, steps)
    assert method_for(network) == method
    labels, corners = [0, 1, 2, 0, 1, 2, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3]
    images = planted(labels, corners, size)
    heats, logits = zip(*map(saliency, [network] * 8, images, labels), strict=True)
    assert list(map(warmest_quarter, heats)) == corners
    torch.testing.assert_close(torch.cat(logits), network(images), atol=1e-4, rtol=1e-4)


def test_grad_cam_follows_the_class_that_is_asked_for():
    network = trained("hscnn", (32, 32), 15)
    red, green = planted([0, 1], [0, 3], (32, 32))
    both = torch.cat([red[:, :16], green[:, 16:]], dim=1)
    assert [warmest_quarter(saliency(network, both, label)[0]) for label in (0, 1)] == [0, 3]
    assert not saliency(network, both, 3)[0].any()  # a class that an older member does not know


@pytest.mark.parametrize(("model", "width"), [("googlenet", 1024), ("mobilenetv3_small_050", 1024)])
def test_layers_are_found_without_their_names(model, width):
    torch.manual_seed(0)
    network = build_network(model, (64, 64, 5), classes=2, pretrained=False)
    images = torch.rand(4, 5, 64, 64)
    with torch.no_grad():
        for _ in range(3):  # random weights under fresh statistics let the signal die
            network.train()(images)
    network.eval().requires_grad_(False)
    heats = torch.stack([saliency(network, image, label)[0] for image in images[:2] for label in (0, 1)])
    assert heats.shape == (4, 64, 64)
    assert (heats.min(), heats.max()) == (0, 1)
    assert features_of(network, images).shape == (4, width)
    assert not any(layer._forward_hooks for layer in network.modules())
