"""The command line of the msprobe that is on PYTHONPATH, with the CPU standing in for its device.

python -m tests.support.msprobe_files.cpu_as_device COMMAND FLAG...
"""

import importlib

import numpy
import torch


def allow_old_releases():
    numpy.unicode_ = numpy.str_  # Releases up to 1.2.1 predate NumPy 2.


def main():
    allow_old_releases()
    torch.cuda.set_device = lambda device: None
    torch.cuda.amp.autocast = lambda dtype: torch.autocast("cpu", dtype, dtype != torch.float32)
    for name in ("acc_check.acc_check", "run_ut.run_ut"):
        try:
            for part in (name, f"{name}_utils"):
                module = importlib.import_module(f"msprobe.pytorch.api_accuracy_checker.{part}")
                module.current_device = "cpu"
        except ModuleNotFoundError as error:
            if not error.name.startswith("msprobe."):
                raise
    importlib.import_module("msprobe.msprobe").main()


if __name__ == "__main__":
    main()
