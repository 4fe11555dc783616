"""Which rank this process is."""

import torch

from probe_agent.runtime import identity

_inherited_group: object = None  # The parent's, which a forked child still sees as initialised.


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def note_fork() -> None:
    global _inherited_group
    _inherited_group = torch.distributed.group.WORLD if has_group() else None


def find_rank() -> identity.Rank:
    if not has_group():
        return identity.rank_without_group()
    number, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if torch.distributed.group.WORLD is _inherited_group:
        return identity.Rank(number, certain=False)
    return identity.Rank(number, certain=True, world_size=size, in_group=True)
