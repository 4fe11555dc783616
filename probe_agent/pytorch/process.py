"""Which rank this process is."""

import torch

from probe_agent import identity


def find_rank() -> identity.Rank:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return identity.Rank(distributed.get_rank(), certain=True)
    return identity.rank_from_environment()
