"""Folding BatchNorm into the convolution before it."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from rsfast.runtime.agreement import fp32_precision, same_logits


@torch.no_grad()
def fold_batch_norms(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy of `model` for inference, with BatchNorm folded wherever that keeps its result."""
    stock = copy.deepcopy(model).eval()
    folded = copy.deepcopy(stock)
    for convolution_name, norm_name in _pairs(stock, example).items():
        convolution, norm = folded.get_submodule(convolution_name), folded.get_submodule(norm_name)
        assert isinstance(convolution, nn.Conv2d)
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's BatchNormAct2d also applies the activation, which has to stay.
        folded.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    # Hooks cannot see a second reader of a convolution's output, or weights that are transformed on use.
    with fp32_precision("ieee"):
        return folded if same_logits(folded(example), stock(example)) else stock


def _pairs(model: nn.Module, example: Tensor) -> dict[str, str]:
    """Names of the convolutions whose output goes straight into a BatchNorm, and of that BatchNorm."""
    names = {module: name for name, module in model.named_modules()}
    made_by: dict[Tensor, str] = {}  # tensors hash by identity
    pairs = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            made_by[output] = names[module]
        elif inputs[0] in made_by and module.track_running_stats:
            pairs[made_by[inputs[0]]] = names[module]

    hooks = [
        each.register_forward_hook(watch) for each in names if isinstance(each, nn.Conv2d | nn.BatchNorm2d)
    ]
    model(example)
    for hook in hooks:
        hook.remove()
    return pairs
