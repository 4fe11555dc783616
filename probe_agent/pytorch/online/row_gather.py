"""Reads the rows of a table on a device, by indices that the host has not seen yet.

Kernels gather them, and those may be wrong too. So the call's own kernel is never used, and the
host checks their work: that each row that it needs was asked for, that the table's two ends came as
a plain copy gives them, and that gathering the first rows once more changes nothing.
"""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from probe_agent.pytorch.online.downloads import Download
from probe_agent.pytorch.online.excerpt_reader import ExcerptReader, Layout
from probe_proto.call import Buffer, memory_order, stored_shape
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import dtype_name

_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8")
_MOST_STRETCHES = 1 << 18  # The host puts them in order one by one.
_DEVICE_BYTES = 16 << 20  # That are gathered at a time.
_REPEATED_BYTES = 256 << 10
_KERNELS_TO_NUMBER = 8  # About, for each dimension.

Indices = Sequence[torch.Tensor | int]  # Of one dimension, with a tensor among them.


class WrongGather(RuntimeError):
    """The device's kernels did not gather what they were asked for."""


class Gathered(NamedTuple):
    """One reading of the rows, and what it is checked against."""

    chunks: list[Buffer]
    ends: list[Buffer]
    repeated: Buffer


def can_gather(table: torch.Tensor) -> bool:
    """An older NPU would compile each kernel first, or might set the job's overflow flag."""
    flags = precision_flags(table.device.type)
    is_old = "true" in (flags.get("jit_compile"), flags.get("saturation"))
    return not is_old and dtype_name(table.dtype) in _DTYPES


def row_count(indices: Indices, with_neighbours: bool) -> int:
    """Return how many rows are gathered for them."""
    sizes = (1 if isinstance(each, int) else _stored(each).numel() for each in indices)
    return sum(sizes) * (3 if with_neighbours else 1)


class RowGather:
    """The rows of one table that `can_be_cut`, whose memory it takes as equal stretches."""

    def __init__(
        self, layout: Layout, cuts: Mapping[int, Indices], with_neighbours: bool, per_row: int = 1
    ) -> None:
        """An index names one of `per_row` slots of a row."""
        self.layout, self._per_row = layout, per_row
        self.cut = frozenset(cuts)  # The dimensions.
        self._cuts, self._with_neighbours = cuts, with_neighbours
        shape, strides = layout.shape, layout.strides
        outer, dense = [at for at in memory_order(strides) if shape[at] > 1], 1
        while outer and outer[-1] not in cuts and strides[outer[-1]] == dense:
            dense *= shape[outer.pop()]
        self._outer = outer
        self._length = math.gcd(dense, *(strides[at] for at in outer))  # Of a stretch.
        self._in_a_run = dense // self._length
        self._bytes = self._length * layout.element_size
        self._last = layout.span // self._length - 1
        rows = (row_count(cuts[at], with_neighbours) if at in cuts else shape[at] for at in outer)
        self._count = math.prod(rows) * self._in_a_run
        self._numbers: torch.Tensor | None = None  # Of the stretches, on the device.
        self._asked: Buffer = b""  # Their copy.

    @property
    def cost(self) -> float:
        """How many bytes it copies."""
        return self._count * (self._bytes + 8) if self._count <= _MOST_STRETCHES else math.inf

    def read(self, live: torch.Tensor, download: Download, by_index_select: bool) -> Gathered:
        """Gather them before the kernel, and again after it. No tensor is kept after that."""
        numbers, self._numbers = self._numbers, None
        if numbers is None:
            kernels = _KERNELS_TO_NUMBER * len(self._outer)
            numbers = self._numbers = download.compute(partial(self._number, live), kernels)
            self._asked, self._cuts = download.read(numbers), {}
        shape = self._last + 1, self._length
        stretches = live.detach().as_strided(shape, (self._length, 1), self.layout.offset)
        gather = partial(_gather, by_index_select)
        chunks, repeated = list[Buffer](), None
        at_once = max(_DEVICE_BYTES // self._bytes, 1)
        for at in range(0, len(numbers), at_once):
            rows = download.compute(partial(gather, stretches, numbers[at : at + at_once]))
            chunks.append(download.read(rows))
            if repeated is None:
                first = rows[: max(_REPEATED_BYTES // self._bytes, 1)]
                repeated = download.read(download.compute(partial(_again, gather, first), 2))
                del first
            del rows  # The next chunk takes its memory.
        return Gathered(chunks, [download.read(stretches[at]) for at in (0, -1)], repeated or b"")

    def pieces(self, gathered: Gathered, reader: ExcerptReader) -> list[Buffer]:
        """Return what `reader` would have read, once the copies have arrived.

        Raises WrongGather.
        """
        size, length = self._bytes, self._length
        chunks = [memoryview(chunk) for chunk in gathered.chunks]
        rows = (chunk[at : at + size] for chunk in chunks for at in range(0, len(chunk), size))
        found = dict(zip(array("q", bytes(self._asked)), rows, strict=True))
        try:
            ends = b"".join([found[0], found[self._last]])
            pieces: list[Buffer] = [
                found[number]
                for at, count in reader.stretches()
                for number in range(at // length, (at + count) // length)
            ]
        except KeyError:
            raise WrongGather("the device's arithmetic on a table's indices is wrong") from None
        first = bytes(gathered.chunks[0][: len(gathered.repeated)])
        if ends != b"".join(gathered.ends) or first != bytes(gathered.repeated):
            raise WrongGather("the device's kernel that gathers a table's rows is wrong")
        return pieces

    def _number(self, live: torch.Tensor) -> torch.Tensor:
        """Return the numbers of the stretches. Whatever the indices hold, all are in the table."""
        count_to = partial(torch.arange, dtype=torch.int64, device=live.device)
        numbers = count_to(self._in_a_run) if self._in_a_run > 1 else None
        for at in reversed(self._outer):
            size, step = self.layout.shape[at], self.layout.strides[at] // self._length
            if at not in self._cuts:
                starts = count_to(0, size * step, step)
            else:
                rows = _rows(self._cuts[at], self._with_neighbours, self._per_row).remainder(size)
                starts = rows * step if step > 1 else rows
            numbers = starts if numbers is None else (starts[:, None] + numbers).reshape(-1)
        assert numbers is not None
        return torch.cat([numbers, count_to(0, self._last + 1, self._last)]).clamp(0, self._last)


def _stored(index: torch.Tensor) -> torch.Tensor:
    """Return a view with each broadcast dimension counted once."""
    return index.as_strided(stored_shape(index.shape, index.stride()), index.stride())


def _rows(indices: Indices, with_neighbours: bool, per_row: int) -> torch.Tensor:
    parts = [_stored(each).reshape(-1) for each in indices if not isinstance(each, int)]
    parts += [parts[0].new_full([1], each) for each in indices if isinstance(each, int)]
    rows = (torch.cat(parts) if len(parts) > 1 else parts[0]).long()
    rows = rows.div(per_row, rounding_mode="floor") if per_row > 1 else rows
    return torch.cat([rows, rows - 1, rows + 1]) if with_neighbours else rows


def _gather(by_index_select: bool, rows: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    return rows.index_select(0, numbers) if by_index_select else rows[numbers]


def _again(gather: Callable[..., torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    return gather(rows, torch.arange(len(rows), device=rows.device))
