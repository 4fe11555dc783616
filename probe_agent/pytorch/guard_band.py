"""Sees a kernel write outside the view that it was given."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from probe_proto.torch_values import read_elements

# Watched on each side of a written view, within its storage.
BAND_BYTES = 4096
# The gaps inside a strided view are watched too, if they come to no more than this.
GAP_BYTES = 16 << 20
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)


def storage_key(tensor: torch.Tensor) -> Hashable:
    """Return something that is equal for tensors that share memory."""
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return id(tensor)
    return tensor.device, tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


class _Window(NamedTuple):
    memory: torch.Tensor
    before: bytes
    start: int
    views: Sequence[torch.Tensor]  # Those that may be written, and lie wholly inside.


class GuardBand:
    """Make one just before the kernel runs, from the tensors that it may write."""

    def __init__(self, written: Sequence[torch.Tensor]) -> None:
        self._layouts = [(tensor, _layout(tensor)) for tensor in written]
        self._windows: list[_Window] = []
        groups = defaultdict(list)
        for tensor in written:
            if tensor.numel() and _has_plain_memory(tensor):
                groups[storage_key(tensor)].append(tensor)
        for views in groups.values():
            first = min(_span(view)[0] for view in views)
            end = max(_span(view)[1] for view in views)
            self._watch(views[0], max(first - BAND_BYTES, 0), first)
            self._watch(views[0], end, min(end + BAND_BYTES, views[0].untyped_storage().nbytes()))
            if 0 < end - first - sum(view.nbytes for view in views) <= GAP_BYTES:
                self._watch(views[0], first, end, views)

    def changed_bytes(self) -> int:
        if any(_layout(tensor) != layout for tensor, layout in self._layouts):
            return 0  # An `out=` argument was resized, so its bounds are no longer those.
        total = 0
        for window in self._windows:
            if (after := read_elements(window.memory)) == window.before:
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
            memory = torch.empty(0, dtype=torch.uint8, device=owner.device)
            memory.set_(owner.untyped_storage(), start, (end - start,), (1,))
            self._windows.append(_Window(memory, read_elements(memory), start, views))


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the first byte of the view in its storage, and the byte after its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "npu" or not hasattr(torch.ops.npu, "get_npu_format"):
        return True
    return torch.ops.npu.get_npu_format(tensor) in _PLAIN_NPU_FORMATS


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
