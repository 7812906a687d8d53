"""Build machine code for the kernels at EfficientNet's sizes, without a GPU. Run as a module."""

import json
import sys
from functools import partial

import torch

from tests.augment.compile_for_gpus import compile_launches
from tests.kernels.gpu.making import depthwise, gate, pointwise


def launch(dtype):
    def features(side, channels):
        return torch.zeros(1, side, side, channels, dtype=dtype)

    expand, project = pointwise(16, 96).to(dtype), pointwise(96, 24, "none").to(dtype)
    expand(features(128, 16), expand.tiles()[0])
    project(features(64, 96), project.tiles()[0], features(1, 96), features(64, 24))
    gate(96, 4).to(dtype)(torch.zeros(1, 64, 96), 64 * 64)
    layer = depthwise(96, 3, 2, same=True).to(dtype)
    layer(features(128, 96), layer.tiles()[0], True)
    layer(features(128, 16), layer.expanding_tiles(expand)[1], True, expand)
    if dtype == torch.bfloat16:
        layer = depthwise(672, 5, 1).to(dtype)
        layer(features(15, 672), layer.tiles()[0], False)


if __name__ == "__main__":
    dtypes = torch.bfloat16, torch.float32
    built = [
        each for dtype in dtypes for sm in (80, 90) for each in compile_launches(partial(launch, dtype), sm)
    ]
    json.dump(built, sys.stdout)
