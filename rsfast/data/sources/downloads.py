"""Fetching a catalogue dataset from its pinned mirror."""

import hashlib
from pathlib import Path

from rsfast.data.catalogue import CATALOGUE
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import home


def download(name: str) -> Path:
    """The dataset's archive, with its checksum verified. It is kept, so that it is fetched only once."""
    import huggingface_hub

    origin = CATALOGUE[name].origin
    then = f"then run: rsfast convert {name} --source PATH"
    if isinstance(origin, str):
        raise RsfastError(f"{name} cannot be downloaded automatically. Fetch {origin}, {then}")

    note(f"Fetching {origin.file} from the Hugging Face dataset {origin.repository}.")
    try:
        fetched = huggingface_hub.hf_hub_download(
            origin.repository,
            origin.file,
            repo_type="dataset",
            revision=origin.revision,
            local_dir=home() / "downloads",
        )
    except Exception as error:  # the hub, its HTTP client and its transfer agent share no base class
        cause = str(error).strip().partition("\n")[0]
        raise RsfastError(
            f"Cannot download {origin.file} ({cause}). Try again, or fetch it, {then}"
        ) from error

    path = Path(fetched)
    with path.open("rb") as file:
        found = hashlib.file_digest(file, origin.algorithm).hexdigest()
    if found != origin.checksum:
        path.unlink()
        raise RsfastError(
            f"{origin.file} failed its {origin.algorithm} checksum (expected {origin.checksum}, "
            f"found {found}) and was deleted. Run the command again."
        )
    return path
