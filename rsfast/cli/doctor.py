"""The `doctor` command."""

from typing import Any

import rsfast
from rsfast.cli.options import DeviceOption
from rsfast.cli.output import JsonFlag, print_json, print_table
from rsfast.runtime.errors import RsfastError


def doctor(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Say which fast paths work here, and check their kernels."""
    result = rsfast.doctor(device)
    if as_json:
        print_json(result)
    else:
        machine = result["environment"]
        print("{hardware}, {threads} threads".format(**machine))
        print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()), end="\n\n")
        print_table(["fast path", "state", ""], map(_row, result["paths"]))
    if not result["ok"]:
        wrong = ", ".join(each["name"] for each in result["paths"] if each["wrong"])
        raise RsfastError(
            f"These do not work as they should here: {wrong}. Reinstall, or try another --device."
        )


def _row(path: dict[str, Any]) -> list[str]:
    state = "WRONG" if path["wrong"] else "active" if path["active"] else "off"
    checked = "" if path["error"] is None else f"differs from its reference by {path['error']:.0e}"
    return [path["name"], state, path["reason"] or checked]
