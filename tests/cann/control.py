"""What a job on the stand-in can ask of it. Import it after torch_npu."""

import ctypes
import os
from contextlib import contextmanager

import torch


class Counters(ctypes.Structure):
    """Kernels launched, the host's waits, tasks that have not run yet, and copies to the host."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("kernels", "waits", "pending"),
            *("downloads", "pinned_downloads", "longest_download", "download_target"),
            *("blocking_copies", "pinned_allocations", "queries"),
        )
    )


def _runtime():
    """Return it once the task queue is empty. No stream is waited for."""
    torch.npu.current_stream().npu_stream  # noqa: B018
    return ctypes.CDLL("libascendcl.so")


def counters():
    """Return a copy of the counters as they are now."""
    return Counters.from_buffer_copy(Counters.in_dll(_runtime(), "cann_counters"))


@contextmanager
def planted(*faults):
    """Plant faults in the kernels that this block launches, in place of those in `CANN_FAULT`."""
    _runtime().cann_plant(",".join(faults).encode())
    try:
        yield
    finally:
        _runtime().cann_plant(os.environ.get("CANN_FAULT", "").encode())


def stall(stalled=True):
    """Have the streams stand still however often they are polled. A wait still runs them."""
    _runtime().cann_stall(stalled)
