"""Ranks that begin to count at different times, or sample at different rates.

Each scene takes what makes its `Agent`. The first must be the first agent of its process.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.collectives.choice import Choice
from tests.collectives import calls

CALLS, CALLS_PER_STEP, FIRST_FAULTY = 256, 32, 128
RATES = (1 / 16, 1 / 16, 1 / 4)


def late_start(agent):
    """gloo also counts messages. In one group they just make up for the last rank's late start."""
    rank, groups = dist.get_rank(), [dist.new_group() for _ in range(2)]
    x = calls.values(rank, torch.float32)
    if rank < 2:
        dist.recv(x.clone(), 0, groups[0]) if rank else dist.send(x, 1, groups[0])
    with contextlib.ExitStack() as stack:
        for step in range(5):
            if step == (2 if rank == 2 else 1):
                stack.enter_context(agent(coverage="all"))
            for number, group in enumerate(groups):
                x = calls.values(rank, torch.float32, step)[: number + 1]
                dist.all_reduce(x, group=group)
                dist.broadcast(x, 0, group)


def different_rates(agent):
    """Some way into the job, rank 1 begins to receive wrong sums."""
    rank, group, x = dist.get_rank(), dist.new_group(), calls.values(dist.get_rank(), torch.float32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Choice, "_rate", lambda *_: RATES[rank]))
        checker = stack.enter_context(agent())
        for count in range(CALLS):
            if count % CALLS_PER_STEP == 0:
                checker.step()
            if count == FIRST_FAULTY and rank == 1:
                stack.enter_context(calls.planted("allreduce_", calls.FAULTS["scaled"], x))
            with compat.hidden():
                y = x + count
            dist.all_reduce(y, group=group)


SCENES = (late_start, different_rates)
