"""Which rank this process is."""

import torch

from probe_agent import identity


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def find_rank() -> identity.Rank:
    if has_group():
        return identity.Rank(torch.distributed.get_rank(), certain=True)
    return identity.rank_from_environment()
