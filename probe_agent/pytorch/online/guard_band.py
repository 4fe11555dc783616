"""Watches the bytes around a kernel's outputs, which it must leave alone."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch.hooks.modes import unseen
from probe_proto.call import Buffer
from probe_proto.torch_values import has_plain_memory, storage_key

# Watched on each side of a written view, within its storage.
_BAND_BYTES = 4096
# The gaps inside a strided view are watched too, if they come to no more than this.
_GAP_BYTES = 16 << 20

Read = Callable[[torch.Tensor], Buffer]


class _View(NamedTuple):
    """The bytes of a view that may be written, within a band."""

    shape: Sequence[int]
    strides: Sequence[int]
    start: int


class _Band(NamedTuple):
    before: Buffer
    bounds: slice  # Of the band in `before`, which has whole elements.
    views: Sequence[_View]


class GuardBand:
    """Make one just before the kernel runs, and `read_again` just after."""

    @classmethod
    def around(cls, written: Sequence[torch.Tensor], read: Read) -> "GuardBand | None":
        """Return None if there is nothing beside the tensors that the kernel may write."""
        for tensor in written:
            if not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes():
                return cls(written, read)
        return None

    def __init__(self, written: Sequence[torch.Tensor], read: Read) -> None:
        self._layouts = [(tensor, _layout(tensor)) for tensor in written]
        self._stretches: list[tuple[torch.Tensor, int, int]] = []
        self._bands: list[_Band] = []
        self._afters: list[Buffer] = []
        groups = defaultdict(list)
        for tensor in written:
            if tensor.numel() and has_plain_memory(tensor):
                groups[storage_key(tensor)].append(tensor)
        for views in groups.values():
            first = min(_span(view)[0] for view in views)
            end = max(_span(view)[1] for view in views)
            last = min(end + _BAND_BYTES, views[0].untyped_storage().nbytes())
            self._watch(read, views[0], max(first - _BAND_BYTES, 0), first)
            self._watch(read, views[0], end, last)
            if 0 < end - first - sum(view.nbytes for view in views) <= _GAP_BYTES:
                self._watch(read, views[0], first, end, views)

    def read_again(self, read: Read) -> None:
        """No tensor of the job's is kept after this."""
        # An argument that was resized or changed format has other bounds now.
        if all(_layout(tensor) == layout for tensor, layout in self._layouts):
            self._afters = [read(_elements(*stretch)) for stretch in self._stretches]
        self._layouts, self._stretches = [], []

    def changed_bytes(self) -> int:
        total = 0
        for (before, bounds, views), after in zip(self._bands, self._afters, strict=False):
            if same_bytes(before, after):
                continue
            with unseen():
                changed = _as_tensor(after[bounds]) != _as_tensor(before[bounds])
                for view in views:
                    changed.as_strided(*view).fill_(False)
                total += int(changed.count_nonzero())
        return total

    def _watch(
        self,
        read: Read,
        owner: torch.Tensor,
        start: int,
        end: int,
        views: Sequence[torch.Tensor] = (),
    ) -> None:
        """An NPU's storage knows its dtype, so the bytes are read in that."""
        size = owner.element_size()
        first, last = start // size, min(-(-end // size), owner.untyped_storage().nbytes() // size)
        if start < end and first < last:
            bounds = slice(start - first * size, end - first * size)
            inside = [_bytes_of(view, start) for view in views]
            self._stretches.append((owner, first, last))
            self._bands.append(_Band(read(_elements(owner, first, last)), bounds, inside))


def same_bytes(first: Buffer, second: Buffer) -> bool:
    """Comparing two memoryviews would go byte by byte."""
    if len(first) != len(second):
        return False
    if not isinstance(first, memoryview):
        return first.startswith(second)
    if not isinstance(second, memoryview):
        return second.startswith(first)
    if first.readonly or second.readonly or not first:
        return bytes(first).startswith(second)
    starts = (ctypes.byref(ctypes.c_char.from_buffer(view)) for view in (first, second))
    return not _memcmp()(*starts, ctypes.c_size_t(len(first)))


@cache
def _memcmp() -> Any:
    return ctypes.CDLL(None).memcmp


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), has_plain_memory(tensor)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the first byte of the view in its storage, and the byte after its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _bytes_of(view: torch.Tensor, band_start: int) -> _View:
    size = view.element_size()
    strides = [stride * size for stride in view.stride()]
    return _View([*view.shape, size], [*strides, 1], _span(view)[0] - band_start)


def _elements(owner: torch.Tensor, first: int, last: int) -> torch.Tensor:
    return owner.detach().as_strided([last - first], [1], first)


def _as_tensor(data: Buffer) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
