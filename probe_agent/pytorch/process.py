"""Which rank this process is, and whether it is one at all."""

import multiprocessing

import torch

from probe_agent import identity


def find_rank() -> identity.Rank:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return identity.Rank(distributed.get_rank(), certain=True)
    return identity.rank_from_environment()


def is_being_spawned() -> bool:
    """Whether multiprocessing is still importing the parent's script, before any real work."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def is_data_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
