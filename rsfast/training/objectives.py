"""What training minimises. Logits are fp32, shaped (batch, classes)."""

import torch
from torch import Tensor, nn

from rsfast.models.tasks import Task
from rsfast.training.settings import Distillation, Stage


def supervised_loss(
    task: Task,
    logits: Tensor,
    targets: Tensor,
    network: nn.Module,
    stage: Stage,
    class_weights: Tensor | None = None,
) -> Tensor:
    """The task's loss and the stage's penalty."""
    loss = task.loss(logits, targets, class_weights, stage.label_smoothing)
    if not stage.dense_penalty:
        return loss
    dense = (layer.weight for layer in network.modules() if isinstance(layer, nn.Linear))
    return loss + stage.dense_penalty * sum(weight.square().sum() for weight in dense)


def distillation_loss(
    task: Task, student: Tensor, teacher: Tensor, settings: Distillation, progress: Tensor
) -> Tensor:
    """The teacher's terms in the SLT paper's Eq. 13 (DIST) or Eq. 8 (KL). `progress` runs from 0 to 1."""
    # A classifier that starts at zero gives constant probabilities, where Pearson's gradient explodes.
    ramp = (progress / settings.ramp).clamp(max=1) if settings.ramp else 1.0
    student, teacher = student / settings.temperature, teacher / settings.temperature
    if settings.loss == "kl":
        return ramp * settings.kl_weight * settings.temperature**2 * task.divergence(student, teacher)
    student, teacher = task.confidences(student), task.confidences(teacher)
    inter = pearson_distance(student, teacher, dim=1)
    intra = pearson_distance(student, teacher, dim=0)
    scale = settings.temperature**2 if settings.temperature_squared else 1.0
    return ramp * scale * (settings.inter_weight * inter + settings.intra_weight * intra)


def pearson_distance(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """One minus the correlation along `dim`, averaged over the other dimension."""
    first, second = first - first.mean(dim, keepdim=True), second - second.mean(dim, keepdim=True)
    norms = torch.linalg.vector_norm(first, dim=dim) * torch.linalg.vector_norm(second, dim=dim)
    return 1 - ((first * second).sum(dim) / (norms + 1e-8)).mean()
