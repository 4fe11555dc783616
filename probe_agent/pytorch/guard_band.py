"""Sees a kernel write outside the view that it was given."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from probe_proto.torch_values import has_plain_memory, read_elements

# Watched on each side of a written view, within its storage.
BAND_BYTES = 4096
# The gaps inside a strided view are watched too, if they come to no more than this.
GAP_BYTES = 16 << 20


def storage_key(tensor: torch.Tensor) -> Hashable:
    """Return something that is equal for tensors that share memory."""
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return id(tensor)
    start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return start if tensor.is_cpu else (tensor.device, start)


class _Window(NamedTuple):
    owner: torch.Tensor
    start: int
    end: int
    before: bytes
    views: Sequence[torch.Tensor]  # Those that may be written, and lie wholly inside.


class GuardBand:
    """The bytes around a kernel's outputs, which it must leave alone.

    Make one just before the kernel runs, from the tensors that it may write.
    """

    def __init__(self, written: Sequence[torch.Tensor]) -> None:
        self._windows: list[_Window] = []
        if all(t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in written):
            return  # There is nothing beside them.
        self._layouts = [(tensor, _layout(tensor)) for tensor in written]
        groups = defaultdict(list)
        for tensor in written:
            if tensor.numel() and has_plain_memory(tensor):
                groups[storage_key(tensor)].append(tensor)
        for views in groups.values():
            first = min(_span(view)[0] for view in views)
            end = max(_span(view)[1] for view in views)
            self._watch(views[0], max(first - BAND_BYTES, 0), first)
            self._watch(views[0], end, min(end + BAND_BYTES, views[0].untyped_storage().nbytes()))
            if 0 < end - first - sum(view.nbytes for view in views) <= GAP_BYTES:
                self._watch(views[0], first, end, views)

    def changed_bytes(self) -> int:
        if not self._windows or any(_layout(tensor) != layout for tensor, layout in self._layouts):
            return 0  # An argument was resized or changed format, so its bounds are others now.
        total = 0
        for window in self._windows:
            if (after := _read(window.owner, window.start, window.end)) == window.before:
                continue
            changed = _as_tensor(after) != _as_tensor(window.before)
            for view in window.views:
                size = view.element_size()
                strides = [stride * size for stride in view.stride()]
                start = _span(view)[0] - window.start
                changed.as_strided([*view.shape, size], [*strides, 1], start).fill_(False)
            total += int(changed.count_nonzero())
        return total

    def _watch(
        self, owner: torch.Tensor, start: int, end: int, views: Sequence[torch.Tensor] = ()
    ) -> None:
        if start < end:
            self._windows.append(_Window(owner, start, end, _read(owner, start, end), views))


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), has_plain_memory(tensor)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the first byte of the view in its storage, and the byte after its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _read(owner: torch.Tensor, start: int, end: int) -> bytes:
    """Return bytes of its storage. An NPU's storage knows its dtype, so they are read in that."""
    size = owner.element_size()
    first, last = start // size, min(-(-end // size), owner.untyped_storage().nbytes() // size)
    elements = read_elements(owner.detach().as_strided([last - first], [1], first))
    return elements[start - first * size : end - first * size]


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
