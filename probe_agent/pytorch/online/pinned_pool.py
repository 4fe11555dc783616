"""Pinned host memory for copies from a device, which is bounded and reused."""

import ctypes
from collections import deque
from dataclasses import dataclass

import torch

from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto import host

# Allocating pinned memory can wait for the device, so it is done at most this often. PyTorch
# rounds each size up to a power of two.
BLOCK_BYTES = (64 << 20, 256 << 20, 512 << 20)
# Pinned pages cannot be swapped, and a host has many ranks. Only the first block may be more.
_MOST_OF_THE_HOST = 1 / 32
_ALIGNMENT = 64


@dataclass(slots=True)
class Lease:
    """A stretch of the pool, as a tensor of bytes and as a buffer. Any thread may set `free`."""

    start: int
    end: int
    tensor: torch.Tensor
    data: memoryview
    free: bool = False


class _Block:
    """One allocation, used as a ring, since leases end in about the order in which they began."""

    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):  # Or it could be written only in that mode.
            self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        array = (ctypes.c_ubyte * size).from_address(self._tensor.data_ptr())
        self._data = memoryview(array).cast("B")
        self._leases: deque[Lease] = deque()

    def reserve(self, size: int) -> Lease | None:
        leases, start, limit = self._leases, 0, len(self._data)
        while leases and leases[0].free:
            leases.popleft()
        while leases and leases[-1].free:
            leases.pop()
        if leases:
            start = leases[-1].end + -leases[-1].end % _ALIGNMENT
            if leases[-1].start < leases[0].start:
                limit = leases[0].start
            elif start + size > limit:
                start, limit = 0, leases[0].start
        if (end := start + size) > limit:
            return None
        leases.append(lease := Lease(start, end, self._tensor[start:end], self._data[start:end]))
        return lease


class PinnedPool:
    """The blocks, each allocated when those before it have no room. It has no lock of its own."""

    def __init__(self) -> None:
        most = max(host.usable_memory() * _MOST_OF_THE_HOST, BLOCK_BYTES[0])
        self._unallocated = [size for size in BLOCK_BYTES if size <= most]
        self._blocks: list[_Block] = []
        self.capacity = sum(self._unallocated)
        self.may_grow = True  # Not while a wait for the device would never end.

    def reserve(self, size: int) -> Lease | None:
        for block in self._blocks:
            if lease := block.reserve(size):
                return lease
        fitting = next((each for each in self._unallocated if each >= size), None)
        if fitting is None or not self.may_grow:
            return None
        self._unallocated.remove(fitting)
        try:
            self._blocks.append(block := _Block(fitting))
        except RuntimeError as error:  # There is a limit on pinned pages.
            pass_on_if_the_jobs(error)
            self.capacity -= fitting
            return None
        return block.reserve(size)
