"""Which rank this process is, and whether it is one at all."""

import multiprocessing

import torch

from probe_agent import identity


def find_rank() -> identity.Rank:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return identity.Rank(distributed.get_rank(), certain=True)
    return identity.rank_from_environment()


def is_undecided(trains: bool) -> bool:
    """Whether this is a child of multiprocessing that may yet turn out to be a helper, or any rank.

    Such a child first imports the parent's script again, and learns its rank only later.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    return multiprocessing.parent_process() is not None and not trains and not find_rank().certain


def is_data_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
