"""A small data-parallel job. It trains as far as FOLDER/allowed says: `STEP` or `STEP last`.

Each of its kernels has one output, so a call has one row whether it is judged or skipped.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch


def main(folder, width):
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)
    model = torch.nn.Sequential(
        torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    )
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    step = 0
    while True:
        allowed, *last = (folder / "allowed").read_text().split()
        if step < int(allowed):
            inputs = torch.randn(8, width)
            (model(inputs) - inputs[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            (folder / f"step{rank}").write_text(str(step))
        elif last:
            break
        else:
            time.sleep(0.05)
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    if "RANK" in os.environ:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    (folder / f"weights{rank}").write_text(hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
