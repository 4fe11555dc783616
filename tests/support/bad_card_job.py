"""Trains under torchrun, on data that differs by rank, with faults planted in some ranks' kernels.

It ends once the file `--until` exists, or after `--seconds`. Rank 0 prints its times as JSON.
"""

import argparse
import contextlib
import json
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.support.faulty_kernels import Fault, planted

aten = torch.ops.aten
WIDTH = 32


def flipping(share, dice):
    """Return a kernel that flips one bit of an exponent, in this share of its calls."""

    def kernel(right, *args):
        result = right(*args)
        if dice.random() < share:
            result.numpy().reshape(-1).view("int32")[dice.randrange(result.numel())] ^= 1 << 25
        return result

    return kernel


def too_large(right, x):
    return right(x) * 1.01


def other_faults(rank):
    """Two wrong kernels, of which one needs rank 1's data, and a lasting fault of rank 0."""
    yield Fault(aten.silu.default, too_large)
    yield Fault(aten.atan.default, lambda right, x: right(x) * (1.01 if x.max() > 50 else 1))
    if rank == 0:
        yield Fault(aten.sin.default, too_large)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--until", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--share", type=float, default=0.01, help="of rank 1's products")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--other-faults", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(part for layer in layers for part in (layer, nn.SiLU())))
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(rank)
    faults = [*other_faults(rank)] if options.other_faults else []
    kernel = flipping(options.share * (rank == 1), random.Random(options.seed))
    with contextlib.ExitStack() as stack:
        for fault in [Fault(aten.mm.default, kernel), *faults]:
            stack.enter_context(planted(fault))
        began, steps, over = time.time(), 0, torch.zeros(())
        while not over:
            batch = (torch.randn(16, WIDTH) * 100**rank).atan().sin()
            (model(batch) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            over.fill_(options.until.exists() or time.time() - began > options.seconds)
            dist.all_reduce(over)
    if rank == 0:
        print(json.dumps({"began": began, "steps": steps, "seconds": time.time() - began}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
