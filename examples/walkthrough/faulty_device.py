"""Plays a faulty device: `python faulty_device.py SCRIPT...` runs SCRIPT with one kernel wrong.

The float32 matrix product works in tiles of 16 columns. It fills a last, partial tile from the
wrong place.
"""

import runpy
import sys
import warnings

import torch


def product(left, right):
    result = torch.mm(left, right, out=left.new_empty(0))
    columns = result.shape[1]
    if result.dtype == torch.float32 and columns > 16 and (rest := columns % 16):
        result[:, -rest:] = result[:, :rest]
    return result


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is replaced.
        library.impl("mm", product, "CPU")
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
