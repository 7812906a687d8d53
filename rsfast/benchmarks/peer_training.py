"""The same training step from stock parts: as the papers ran it, and as an expert would tune it."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.datasets import ImageFolder

from rsfast.benchmarks import peer_chains
from rsfast.benchmarks.inference import stock_forward
from rsfast.models.classifier import Classifier
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import Precision, Runtime
from rsfast.training.objectives import distillation_loss, supervised_loss

Batches = Iterator[tuple[Tensor, Tensor]]


def plain_steps(
    setup: Setup, recipe: Recipe, student: Classifier, teacher: Classifier | None, folder: Path
) -> Iterator[Tensor]:
    """ImageFolder on JPEG files, written to `folder`; PIL transforms in a DataLoader; eager fp32."""
    device = setup.runtime.device
    for index in setup.split.train:
        image, label = setup.data[index]
        (folder / f"{label:05}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{label:05}" / f"{index}.jpg", quality=95)
    files = ImageFolder(folder, peer_chains.pil_chain(recipe.stage.chain))
    batches = _loaded(files, recipe, torch.get_num_threads(), device)
    model = student.to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.stage.learning_rate, weight_decay=recipe.stage.weight_decay
    )
    teach = teacher and stock_forward(teacher, device, "fp32", torch.contiguous_format)
    return _steps(batches, model, teach, optimizer, recipe, Runtime(device), torch.contiguous_format)


def tuned_steps(
    setup: Setup,
    recipe: Recipe,
    student: Classifier,
    teacher: Classifier | None,
    teacher_precision: Precision,
    compiled: bool,
) -> Iterator[Tensor]:
    """Images in memory, channels_last, fused AdamW, and bf16 wherever it helps."""
    runtime, device = setup.runtime.for_stock_layers(student), setup.runtime.device
    model = student.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if compiled:
        model.compile(dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.stage.learning_rate, weight_decay=recipe.stage.weight_decay, fused=True
    )
    teach = teacher and stock_forward(teacher, device, teacher_precision, torch.channels_last, compiled)
    return _steps(
        _fastest_batches(setup, recipe), model, teach, optimizer, recipe, runtime, torch.channels_last
    )


def _steps(
    batches: Batches,
    model: Classifier,
    teacher: Callable[[Tensor], Tensor] | None,
    optimizer: torch.optim.Optimizer,
    recipe: Recipe,
    runtime: Runtime,
    layout: torch.memory_format,
) -> Iterator[Tensor]:
    cutmix = peer_chains.stock_cutmix(recipe.stage.chain, len(model.card.classes))
    task, finished_ramp = model.card.task, torch.ones((), device=runtime.device)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
    model.train()
    for images, labels in batches:
        torch.compiler.cudagraph_mark_step_begin()
        images, targets = cutmix(images, labels)
        images = peer_chains.to_float(images).contiguous(memory_format=layout)
        teacher_logits = teacher(images) if teacher else None
        with runtime.autocast():
            logits = model(images)
        loss = supervised_loss(task, logits, targets, model, recipe.stage)
        if teacher_logits is not None:
            loss = loss + distillation_loss(task, logits, teacher_logits, recipe.distillation, finished_ramp)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.detach()


def _fastest_batches(setup: Setup, recipe: Recipe) -> Batches:
    """albumentations on a CPU; batched torchvision on a GPU, or where albumentations is not installed."""
    device, chain = setup.runtime.device, recipe.stage.chain
    pixels = np.stack([setup.data[index][0] for index in setup.split.train])
    if device.type == "cpu" and find_spec("albumentations"):
        # Workers would take cores from the model, so a small machine is better off without.
        images = _InMemory(pixels, setup.labels("train"), peer_chains.albumentations_chain(chain))
        return _loaded(images, recipe, torch.get_num_threads() // 8, device)
    stored, labels = torch.from_numpy(pixels).to(device), torch.tensor(setup.labels("train"), device=device)
    transform = peer_chains.device_chain(chain)
    draws = (torch.randint(len(stored), (recipe.stage.batch_size,), device=device) for _ in count())
    return ((transform(stored[indices].permute(0, 3, 1, 2)), labels[indices]) for indices in draws)


def _loaded(images: Dataset, recipe: Recipe, workers: int, device: torch.device) -> Batches:
    endless = RandomSampler(images, num_samples=2**40)  # type: ignore[arg-type]
    loader = DataLoader(
        images,
        recipe.stage.batch_size,
        sampler=endless,
        num_workers=workers,
        pin_memory=device.type == "cuda",
    )
    return (
        (batch.to(device, non_blocking=True), labels.to(device, non_blocking=True))
        for batch, labels in loader
    )


class _InMemory(Dataset):
    def __init__(
        self, pixels: np.ndarray, labels: np.ndarray, transform: Callable[[np.ndarray], Tensor]
    ) -> None:
        self.pixels, self.labels, self.transform = pixels, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.pixels[index]), int(self.labels[index])
