"""Arguments that several functions of the API take in more than one form."""

import os
from collections.abc import Sequence
from pathlib import Path

from rsfast.data.dataset import Dataset
from rsfast.data.sources.tiles import Source

Data = Dataset | str | Path | None
Sources = Source | Sequence[Source] | None
Models = str | Path | Sequence[str | Path] | None


def model_list(models: Models) -> list[str] | None:
    """Models as a list, or as the command line's "a,b,c"."""
    if isinstance(models, os.PathLike):
        return [model_name(models)]
    if isinstance(models, str):
        return [name.strip() for name in models.split(",") if name.strip()]
    return None if models is None else [model_name(name) for name in models]


def model_name(model: str | Path) -> str:
    return model if isinstance(model, str) else str(Path(model).absolute())


def source_list(sources: Sources) -> list[Source]:
    return [sources] if isinstance(sources, Dataset | str | os.PathLike) else list(sources or ())
