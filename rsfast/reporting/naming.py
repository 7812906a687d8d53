"""Names as a report shows them."""

import re

from rsfast.models.names import SHORT_NAMES
from rsfast.models.network import Network

LONGEST_LABEL = 26  # characters, in a figure
# From a root that starts a word, over each folder that has two more parts after it.
_FOLDERS = re.compile(r"(?<![^\s,(])(?:[A-Za-z]:)?[/\\](?=\S)(?:[^/\\,]+[/\\](?=[^/\\,]+[/\\]))*")


def network_name(network: Network) -> str:
    """Its short name if it has one, and otherwise timm's without the tag."""
    name = network.architecture.name
    return next((short for short, full in SHORT_NAMES.items() if full == name), name.partition(".")[0])


def without_folders(text: str) -> str:
    """`text` with each absolute path cut down to its last two parts, such as a run and its model file."""
    return _FOLDERS.sub("", text)


def label(name: str, longest: int = LONGEST_LABEL) -> str:
    """`name` for a figure: without what XML cannot hold, and cut in the middle, where names differ least."""
    name = re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", name)
    half = longest // 2
    return name if len(name) <= longest else f"{name[:half]}…{name[1 - half :]}"
