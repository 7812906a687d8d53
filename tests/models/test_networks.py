import pytest
import torch
from torchvision import models

from rsfast import RsfastError
from rsfast.experiments.pipeline import read_pipeline
from rsfast.models.bodies import full_name
from rsfast.models.classifier import combine
from rsfast.models.names import SHORT_NAMES
from rsfast.models.network import build_network


def parameters(network):
    return sum(each.numel() for each in network.parameters())


def test_short_names_are_pinned_to_weights_that_timm_has():
    assert all(full_name(short) == pinned and "." in pinned for short, pinned in SHORT_NAMES.items())


@pytest.mark.parametrize("name", [row.model for row in read_pipeline("fst-models").rows])
def test_fsts_ten_architectures_train_on_crops_and_whole_images(name):
    network = build_network(name, (64, 64, 4), classes=7, pretrained=False).train()
    for side in 44, 64:
        logits = network(torch.rand(2, 4, side, side))
        assert logits.shape == (2, 7)
    assert torch.autograd.grad(logits.sum(), network.head_parameters())[0].any()


def test_a_new_classifier_starts_as_a_plain_linear_layer():
    weight, _ = build_network("mbv2", (32, 32, 3), 10, pretrained=False).head_parameters()
    assert weight.abs().max().item() == pytest.approx(1280**-0.5, rel=0.01)


def test_the_two_speed_members_have_the_papers_sizes():
    assert round(parameters(build_network("hscnn", (32, 32, 3), 17, pretrained=True)) / 1e6, 1) == 2.8
    with torch.device("meta"):
        vit = build_network("vit", (32, 32, 3), 17, pretrained=False, least_side=64)
    assert (round(parameters(vit) / 1e6, 1), vit.body.patch_embed.num_patches) == (85.7, 16)


@pytest.mark.parametrize(
    ("name", "shape"), [("hscnn", (50, 70, 13)), ("test_vit", (48, 32, 1)), ("inception_v3", (32, 32, 3))]
)
def test_other_sizes_and_bands_and_their_crops(name, shape):
    network = build_network(name, shape, classes=3, pretrained=False)
    assert network(torch.rand(2, shape[2], *shape[:2])).shape == (2, 3)
    assert network.accepts(22, 22)


def test_googlenet_computes_what_torchvisions_pretrained_one_does(monkeypatch):
    stock = models.GoogLeNet(transform_input=True, init_weights=False).eval()
    monkeypatch.setattr(models.GoogLeNet_Weights, "get_state_dict", lambda *_, **__: stock.state_dict())
    network = build_network("googlenet", (64, 64, 3), classes=3, pretrained=True)
    stock.fc = network.body.fc = torch.nn.Identity()
    images = torch.rand(2, 3, 64, 64)
    imagenet = models.GoogLeNet_Weights.IMAGENET1K_V1.transforms(crop_size=64, resize_size=64)
    torch.testing.assert_close(network(images), stock(imagenet(images)), atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet81", "Similar timm names: .*resnet18"),
        ("resnet18.best", "resnet18.tv_in1k"),
        ("hf-hub:some/model", "Unknown model"),
        ("efficientnet_b8", "no pretrained weights"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(RsfastError, match=message):
        build_network(name, (32, 32, 3), 3, pretrained=True)


def test_probabilities_are_averaged_and_a_member_abstains_on_classes_that_it_lacks():
    fast, slow = torch.tensor([[0.1, 0.1, 0.8]]), torch.tensor([[0.9, 0.1]])
    mixed = combine([fast.log(), slow.log()], [0.25, 0.75], "probabilities").exp()
    torch.testing.assert_close(mixed, torch.tensor([[0.16, 0.04, 0.8]]))


@pytest.mark.parametrize(("name", "side"), [("test_vit", 40), ("test_convnext", 50)])
def test_a_network_that_cuts_patches_sees_the_edges(name, side):
    images = torch.rand(1, 3, side, side, requires_grad=True)
    build_network(name, (side, side, 3), 2, pretrained=False).eval()(images)[0, 0].backward()
    assert images.grad.abs().sum(1).all()
