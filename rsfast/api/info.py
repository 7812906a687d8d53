"""What is there: a dataset, a model, or the whole home folder."""

from pathlib import Path
from typing import Any

from rsfast.api.data import describe_dataset
from rsfast.data.dataset import Dataset, list_datasets, open_dataset
from rsfast.runtime.console import note
from rsfast.runtime.errors import DamagedFileError, RsfastError
from rsfast.runtime.files import home, read_json


def info(subject: Dataset | str | Path | None = None, *, sheet: str | Path | None = None) -> dict[str, Any]:
    """Describe a dataset or a model. `sheet` names a picture of a dataset's plain and augmented samples."""
    # The imports wait because they bring in PyTorch, which describing a dataset does not need.
    if _is_model(subject):
        from rsfast.api.models import describe_model

        if sheet:
            raise RsfastError("--sheet goes with a dataset, not with a model.")
        return {"kind": "model", **describe_model(str(subject))}
    if sheet:
        from rsfast.reporting.contact_sheet import save_contact_sheet

        save_contact_sheet(open_dataset(subject), Path(sheet))
    elif subject is None:
        return {"kind": "home", "path": str(home()), "datasets": list_datasets(), "runs": _test_scores()}
    return {"kind": "dataset", **describe_dataset(subject)}


def _test_scores() -> dict[str, Any]:
    scores = {}
    for path in sorted(home().glob("runs/*/metrics.json")):
        try:
            scores[str(path.parent)] = read_json(path)["test"]
        except DamagedFileError as error:
            note(str(error))
    return scores


def _is_model(subject: Dataset | str | Path | None) -> bool:
    if not isinstance(subject, str | Path) or str(subject) in list_datasets():
        return False
    return (
        Path(subject).suffix == ".safetensors"
        or Path(subject).is_file()
        or any(Path(subject).glob("*.safetensors"))
    )
