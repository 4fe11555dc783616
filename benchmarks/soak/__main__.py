"""python -m benchmarks.soak faults|losses|exits|memory [options]

Each prints what it measured, and fails if delivery broke a promise.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.soak import faults, memory, outages
from benchmarks.soak.rig import Rig


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=["faults", "losses", "exits", "memory"])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared-folder", action="store_true", help="in place of gRPC")
    parser.add_argument("--calls", type=int, default=120_000)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="a new folder for the files")
    flags = parser.parse_args()
    with ExitStack() as stack:
        folder = flags.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rig = Rig(folder, stack)
        match flags.run:
            case "faults":
                faults.run(rig, flags.faults, flags.seed, flags.shared_folder)
            case "losses":
                outages.losses(rig)
            case "exits":
                outages.exits(rig)
            case "memory":
                memory.run(rig, flags.calls)


if __name__ == "__main__":
    main()
