"""Models and budgets that train in a moment."""

import torch

from rsfast.models.model_file import read_model

NET, OTHER_NET = "test_efficientnet", "test_resnet"
FROZEN_NET = "frozen:test_vit"
QUICK = {"pretrained": False, "epochs": 1, "batch_size": 16, "device": "cpu"}


def same_weights(first_path, second_path):
    first, second = (read_model(path).state_dict() for path in (first_path, second_path))
    return all(torch.equal(first[name], second[name]) for name in first)
