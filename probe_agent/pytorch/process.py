"""Which rank this process is."""

import torch

from probe_agent import identity


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def find_rank() -> identity.Rank:
    if has_group():
        number, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return identity.Rank(number, certain=True, world_size=size, in_group=True)
    return identity.rank_from_environment()
