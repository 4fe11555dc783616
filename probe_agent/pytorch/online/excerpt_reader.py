"""Reads a part of a large tensor as stretches of plain memory.

No kernel gathers them, so the one that is being checked cannot hide its own fault.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from probe_proto.call import Buffer, Excerpt, Tensor, memory_order
from probe_proto.torch_values import (
    PLAIN_TYPES,
    dtype_name,
    elements_in_place,
    has_plain_memory,
    is_swapped,
)

# By dimension, the rising indices that are kept. The other dimensions are whole.
Kept: TypeAlias = Mapping[int, Sequence[int]]

# Starting one more copy takes about as long as these many bytes take on their way to the server.
_STRETCH_BYTES_ON_HOST, _STRETCH_BYTES_ON_DEVICE = 256, 16 << 10


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor whose values are those in its memory, where its strides say."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
        and has_plain_memory(tensor)
        and not is_swapped(tensor)
    )


def can_be_cut(tensor: Any) -> bool:
    """Whether it is plain, and broadcast along no dimension."""
    return is_plain(tensor) and all(
        size == 1 or (size and stride)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


class Layout(NamedTuple):
    """All of a tensor but its values, which outlasts it."""

    dtype: str
    element_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: str
    requires_grad: bool

    @classmethod
    def of(cls, live: torch.Tensor) -> "Layout":
        memory = tuple(live.shape), live.stride(), int(live.storage_offset()), str(live.device)
        return cls(dtype_name(live.dtype), live.element_size(), *memory, live.requires_grad)

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last, with the gaps."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((count - 1) * stride for count, stride in steps)


class ExcerptReader:
    """The kept part of one tensor that `can_be_cut`."""

    def __init__(self, argument: int, layout: Layout, kept: Kept) -> None:
        shape, strides = layout.shape, layout.strides
        kept = {at: indices for at, indices in kept.items() if len(indices) < shape[at]}
        self.layout = layout
        self.excerpt = Excerpt(argument, shape, strides, layout.offset, kept)
        # The inner dimensions make stretches of memory, which the outer ones repeat.
        outer, length = [at for at in memory_order(strides) if shape[at] > 1], 1
        while outer and outer[-1] not in kept and strides[outer[-1]] == length:
            length *= shape[outer.pop()]
        self._inner = [(0, length)]
        if outer and strides[outer[-1]] == length:
            self._inner = [(at * length, n * length) for at, n in _runs(kept[outer.pop()])]
        self._outer = [(strides[at], kept.get(at, range(shape[at]))) for at in outer]
        self._bytes = math.prod(self.excerpt.kept_shape) * layout.element_size

    @property
    def cost(self) -> int:
        """How many bytes of one whole tensor could be read and sent in the same time."""
        stretches = len(self._inner) * math.prod(len(indices) for _, indices in self._outer)
        each = _STRETCH_BYTES_ON_HOST if self.layout.device == "cpu" else _STRETCH_BYTES_ON_DEVICE
        return self._bytes + stretches * each

    def read(self, live: torch.Tensor, fetch: Callable[[torch.Tensor], Buffer]) -> list[Buffer]:
        """Copy the part, in pieces. `fetch` copies one from a device, perhaps only later."""
        live, layout, size = live.detach(), self.layout, self.layout.element_size
        if (memory := elements_in_place(live.as_strided([layout.span], [1]))) is not None:
            return [b"".join([memory[at * size : (at + n) * size] for at, n in self.stretches()])]
        views = (live.as_strided([n], [1], layout.offset + at) for at, n in self.stretches())
        return list(map(fetch, views))

    def record(self, pieces: Sequence[Buffer], storage: int) -> Tensor:
        """Return for the wire what `read` gave, once that has arrived."""
        data = b"".join(pieces)
        shape, layout = self.excerpt.kept_shape, self.layout
        strides, step = [0] * len(shape), 1
        for at in reversed(memory_order(self.excerpt.strides)):
            strides[at], step = step, step * shape[at]
        memory = storage, 0, layout.device
        return Tensor(layout.dtype, shape, tuple(strides), data, *memory, layout.requires_grad)

    def stretches(self) -> Iterator[tuple[int, int]]:
        """Yield the first element of each, counted from the tensor's, and its length."""
        starts = [0]
        for stride, indices in self._outer:
            starts = [start + index * stride for start in starts for index in indices]
        return ((start + at, count) for start in starts for at, count in self._inner)


def _runs(indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first index and the length of each run of consecutive ones."""
    starts = [at for at, index in enumerate(indices) if not at or indices[at - 1] != index - 1]
    ends = [*starts[1:], len(indices)]
    return [(indices[start], end - start) for start, end in zip(starts, ends, strict=True)]
