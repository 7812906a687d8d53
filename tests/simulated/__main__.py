"""The real command line on a simulated card: `python -m tests.simulated --memory 4 distill --student b1`."""

import argparse
import sys

from rsfast.cli.main import main
from tests.simulated import GIB, simulated_card

parser = argparse.ArgumentParser(prog="python -m tests.simulated", description=__doc__)
parser.add_argument("--kind", choices=["cuda", "mps"], default="cuda")
parser.add_argument("--memory", type=float, default=8, help="in GiB")
parser.add_argument("--capability", default="8.6", help="7.5 is a T4")
parser.add_argument("command", nargs=argparse.REMAINDER, help="what would follow `rsfast`")
options = parser.parse_args()
sys.argv[1:] = options.command

capability = tuple(map(int, options.capability.split(".")))
with simulated_card(options.kind, int(options.memory * GIB), capability) as card:
    try:
        main()
    finally:
        print(
            f"Simulated card: {card.operations:,} operations, {card.captures} captures, "
            f"{card.replays:,} replays, {card.peak_reserved_bytes / GIB:.2f} GiB at the peak.",
            file=sys.stderr,
        )
