"""Whole APIs on a device that lags."""

import torch
from torch.nn import functional

from probe_agent.pytorch.online import pinned_pool
from tests.cann import control
from tests.npu.jobs.lagging import POOL_BYTES, deliver, first_copies, stalled, training
from tests.npu.jobs.stage import perform
from tests.npu.jobs.ways import randn


def backward_after_the_pool_was_reused():
    x, other = randn(30, 40).requires_grad_(), randn(1 << 14)
    loss = functional.silu(x.T).sum()
    deliver()
    other.cos()
    with stalled() as blocked:
        loss.backward()
    return blocked


def faults():
    x = randn(30, 40).requires_grad_()
    with stalled() as blocked, control.planted("aclnnSin", "aclnnSiluBackward"):
        functional.silu(torch.sin(x)).sum().backward()
    return blocked


if __name__ == "__main__":
    pinned_pool.BLOCK_BYTES = (POOL_BYTES,)
    scenes = first_copies, training, backward_after_the_pool_was_reused, faults
    perform({scene.__name__: scene for scene in scenes}, unit="api")
