"""Two ranks, whose numbers go wrong on rank 1. Each case is a job of its own on the server.

Usage, under torchrun: poisoned_ranks.py SERVER TLS PREFIX
"""

import math
import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from probe_agent import Agent
from tests.support.poisoned import Network, at, nan, train

STEP = 5


def sharded(model):
    for module in (*model.layers, model.head, model):
        fully_shard(module)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "fsdp": sharded,
}


def in_data(model, wrapped, is_faulty):
    return lambda step, batch: is_faulty and step == STEP and batch[3, 3].fill_(math.nan)


def in_forward(model, wrapped, is_faulty):
    return at(STEP, model.layers[1], "in_forward", nan if is_faulty else None)


def in_backward(model, wrapped, is_faulty):
    return at(STEP, model.layers[1], "in_backward", nan if is_faulty else None)


def in_collective(model, wrapped, is_faulty):
    now = []

    def reduce(state, bucket):
        work = distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
        factor = math.nan if is_faulty and now[-1] == STEP else 1.0
        return work.get_future().then(lambda future: future.value()[0].mul_(factor))

    wrapped.register_comm_hook(None, reduce)
    return lambda step, batch: now.append(step)


CASES = [
    ("ddp", in_data),
    ("ddp", in_backward),
    ("ddp", in_collective),
    ("views", in_backward),
    ("fsdp", in_forward),
    ("fsdp", in_backward),
]


def main():
    server, tls, prefix = sys.argv[1:]
    distributed.init_process_group("gloo")
    for wrapper, fault in CASES:
        with Agent(server, tls, job_id=f"{prefix}-{wrapper}-{fault.__name__}"):
            wrapped = WRAPPERS[wrapper](model := Network())
            torch.manual_seed(distributed.get_rank())
            train(wrapped, STEP + 2, fault(model, wrapped, distributed.get_rank() == 1))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
