"""Fast training, distillation and inference for remote-sensing scene classification."""

import gc
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsfast.api.batches import batches
    from rsfast.api.bench import bench
    from rsfast.api.chips import chips
    from rsfast.api.data import convert
    from rsfast.api.demo import demo
    from rsfast.api.doctor import doctor
    from rsfast.api.export import export
    from rsfast.api.info import info
    from rsfast.api.map import map
    from rsfast.api.models import evaluate, load_model, predict
    from rsfast.api.report import report
    from rsfast.api.reproduce import reproduce
    from rsfast.api.suggest import suggest
    from rsfast.api.training import distill, teach, train, two_speed, update
    from rsfast.augment.chain import Chain
    from rsfast.data.dataset import open_dataset
    from rsfast.inference.predictor import UnreadableImagesError
    from rsfast.runtime.errors import RsfastError

# Imported on first use, because PyTorch takes seconds to load and `rsfast --help` needs none of it.
_MODULES = {
    "api.batches": ("batches",),
    "api.bench": ("bench",),
    "api.chips": ("chips",),
    "api.data": ("convert", "open_dataset"),
    "api.demo": ("demo",),
    "api.doctor": ("doctor",),
    "api.export": ("export",),
    "api.info": ("info",),
    "api.map": ("map",),
    "api.models": ("evaluate", "load_model", "predict"),
    "api.suggest": ("suggest",),
    "api.training": ("distill", "teach", "train", "two_speed", "update"),
    "api.report": ("report",),
    "api.reproduce": ("reproduce",),
    "augment.chain": ("Chain",),
    "inference.predictor": ("UnreadableImagesError",),
    "runtime.errors": ("RsfastError",),
}
__all__ = [
    "Chain",
    "RsfastError",
    "UnreadableImagesError",
    "batches",
    "bench",
    "chips",
    "convert",
    "demo",
    "distill",
    "doctor",
    "evaluate",
    "export",
    "info",
    "load_model",
    "map",
    "open_dataset",
    "predict",
    "report",
    "reproduce",
    "suggest",
    "teach",
    "train",
    "two_speed",
    "update",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_imported(f"rsfast.{module}"), name)
    raise AttributeError(f"module 'rsfast' has no attribute '{name}'")


def _imported(module: str) -> ModuleType:
    """Without the collector, which would visit all that PyTorch makes as it loads, again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return __all__
