"""Which rank this process is."""

from dataclasses import dataclass

import torch

from probe_agent.runtime import identity


@dataclass
class _Inherited:
    group: object = None  # The parent's, which a forked child still sees as initialised.


_inherited = _Inherited()


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def note_fork() -> None:
    _inherited.group = torch.distributed.group.WORLD if has_group() else None


def find_rank() -> identity.Rank:
    if not has_group():
        return identity.rank_without_group()
    number, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if torch.distributed.group.WORLD is _inherited.group:
        return identity.Rank(number, certain=False)
    return identity.Rank(number, certain=True, world_size=size, in_group=True)
