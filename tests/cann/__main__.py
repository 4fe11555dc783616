"""Runs a command on the stand-in."""

import argparse
import os

from tests.cann import build

parser = argparse.ArgumentParser("python -m tests.cann", description=__doc__)
parser.add_argument(
    "--torch-npu",
    metavar="FOLDER",
    default=build.TORCH_NPU,
    help="where scripts/setup-npu has installed it",
)
parser.add_argument("--chip", choices=build.CHIPS, default="910B")
parser.add_argument("--fault", default="", metavar="KERNEL[:KIND][@OUTPUT]")
parser.add_argument("command", nargs="+")

if __name__ == "__main__":
    options = parser.parse_args()
    if not os.path.isdir(os.path.join(options.torch_npu, "torch_npu")):
        parser.error(f"{options.torch_npu} has no torch_npu; run scripts/setup-npu")
    os.environ.update(build.environment(options.torch_npu, options.chip), CANN_FAULT=options.fault)
    os.execvp(options.command[0], options.command)
