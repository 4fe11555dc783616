"""The jobs of `collectives`, which know nothing of npu-probe: distributed_job.py JOB COUNT

It starts a second rank, and prints what a job of `long_job.py` does. Its CPU time is rank 0's.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from tests.support import decoder_job

LAYERS, WIDTH = 16, 512


def data_parallel():
    """A few large all-reduces in each step."""
    shape = decoder_job.SIZES["medium"]
    model = torch.nn.parallel.DistributedDataParallel(decoder_job.Decoder(shape, recomputes=False))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    torch.manual_seed(dist.get_rank())

    def step():
        (
            loss := model(torch.randint(decoder_job.WORDS, (shape.batch, shape.tokens + 1)))
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


class RowParallel(torch.nn.Sequential):
    def forward(self, x):
        dist.all_reduce(y := super().forward(x))
        return torch.tanh(x + y)


def tensor_parallel():
    """Decoding, with a small all-reduce after each layer."""
    torch.manual_seed(dist.get_rank())
    sizes = (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
    layers = [RowParallel(*(torch.nn.Linear(*each) for each in sizes)) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*layers)
    return torch.inference_mode()(lambda: model(torch.randn(1, WIDTH)).sum().item())


JOBS = {"ddp": data_parallel, "tensor-parallel": tensor_parallel}


def work(name, count, store, rank):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    step, digest, began = JOBS[name](), hashlib.sha256(), time.time()
    for _ in range(int(count)):
        digest.update(repr(step()).encode())
    times = {"began": began, "ended": time.time(), "cpu": time.process_time()}
    dist.destroy_process_group()
    return {"digest": digest.hexdigest(), **times}


def main(name, count, store=None):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if store:
        work(name, count, store, 1)
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, name, count, store := f"{folder}/store"]
        with subprocess.Popen(command, env={**os.environ, "RANK": "1"}) as other:
            print(json.dumps(work(name, count, store, 0)))
    sys.exit(other.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
