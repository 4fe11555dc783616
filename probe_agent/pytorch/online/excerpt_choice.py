"""Chooses the part of a large tensor to read, and whether that pays."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from probe_agent.pytorch.online.excerpt_reader import (
    ExcerptReader,
    Kept,
    Layout,
    can_be_cut,
    is_plain,
)
from probe_agent.pytorch.online.excerpt_rules import Indexed, Operands
from probe_agent.pytorch.online.row_gather import RowGather, can_gather, row_count
from probe_proto.torch_values import dtype_name, storage_key, stored_bytes, tensors_in

# On a device, a smaller table is cut only if the rows are few even with no index repeated.
_HUGE_TABLE_BYTES = 256 << 20
_SAMPLED_RUNS = _SAMPLED_RUN = 256  # Their number, and the elements of each.
_LARGEST_SHARE = 0.25  # Of the cost of the whole.
_LARGEST_SHARE_OF_BLOCKS = 0.75  # A paged cache's are few and long, and so cheap to put in order.
_BYTES_PER_INDEX = 128  # Renumbering one costs as much.
INDEX_TYPES = {"int64": "q", "int32": "i"}


class _Costly(Protocol):
    @property
    def cost(self) -> float: ...


_Reader = TypeVar("_Reader", bound=_Costly)
_Cut = TypeVar("_Cut")


def can_be_excerpted(args: Operands, indexed: Sequence[Indexed]) -> bool:
    """Tell whether the tables can be read in part, and their indices are few to renumber."""
    tables, first = {entry.table: args[entry.table] for entry in indexed}, args[indexed[0].table]
    indices = tensors_in([place.find(args) for entry in indexed for place in entry.indices])
    if not (all(map(can_be_cut, tables.values())) and all(map(is_plain, indices))):
        return False
    if any(dtype_name(index.dtype) not in INDEX_TYPES for index in indices):
        return False
    if args.written:  # An input in the same memory may rightly change, which the server is told.
        others = tensors_in([value for at, value in enumerate(args) if at not in tables])
        storages = {storage_key(t) for t in others if t.layout is torch.strided}
        if any(storage_key(table) in storages for table in tables.values()):
            return False
    count = sum(indexed[0].used) * len(tables) if indexed[0].used else _count(indices)
    return bool(count * _BYTES_PER_INDEX <= first.nbytes * _LARGEST_SHARE * len(tables))


def is_worth_reading(args: Operands, indexed: Sequence[Indexed]) -> bool:
    """Tell without the indices' values whether plain copies of the rows may be a small part."""
    first = args[indexed[0].table]
    hoped: dict[Indexed, Sequence[int]] = dict.fromkeys(indexed, (0,))
    if not first.is_cpu and (first.nbytes < _HUGE_TABLE_BYTES or indexed[0].used):
        for entry in indexed:
            count = _count(tensors_in(entry.index_values(args)))
            hoped[entry] = _evenly(args[entry.table].shape[entry.dimension], count)
    return bool(cheapest_readers(args, hoped))


def _count(indices: Sequence[torch.Tensor]) -> int:
    return sum(stored_bytes(index) // index.element_size() for index in indices)


def cheapest_readers(
    args: Sequence[Any], rows: Mapping[Indexed, Sequence[int]]
) -> dict[int, ExcerptReader]:
    return _cheapest(args, rows, ExcerptReader)


def cheapest_gathers(args: Operands, indexed: Sequence[Indexed]) -> dict[int, RowGather]:
    """Return nothing if the device cannot gather the rows, or that pays only if indices repeat."""
    first = indexed[0]
    indices = {entry: entry.index_values(args) for entry in indexed}
    device = args[first.table].device
    if not all(t.numel() and t.device == device for t in tensors_in(*indices.values())):
        return {}
    if not all(can_gather(args[entry.table]) for entry in indexed):
        return {}
    neighbours = first.has_neighbours(args.written)
    few = {
        entry: given
        for entry, given in indices.items()
        if row_count(given, neighbours) < args[entry.table].shape[entry.dimension]
    }
    if {entry.table for entry in few} != {entry.table for entry in indexed}:
        return {}
    return _cheapest(
        args, few, lambda at, layout, cuts: RowGather(layout, cuts, neighbours, first.per_row)
    )


def _cheapest(
    args: Sequence[Any],
    cuts: Mapping[Indexed, _Cut],
    reader: Callable[[int, Layout, dict[int, _Cut]], _Reader],
) -> dict[int, _Reader]:
    """Cut as many dimensions as pays, from the outermost. Return nothing if no cut pays."""
    by_table: dict[int, list[tuple[int, _Cut]]] = {}
    for entry in sorted(cuts, key=lambda entry: -args[entry.table].stride(entry.dimension)):
        by_table.setdefault(entry.table, []).append((entry.dimension, cuts[entry]))
    choices = (
        {at: reader(at, Layout.of(args[at]), dict(each[:depth])) for at, each in by_table.items()}
        for depth in range(1, max(map(len, by_table.values())) + 1)
    )
    best = min(choices, key=cost)
    share = _LARGEST_SHARE_OF_BLOCKS if any(entry.used for entry in cuts) else _LARGEST_SHARE
    return best if cost(best) <= sum(args[at].nbytes for at in best) * share else {}


def cost(readers: Mapping[int, _Costly]) -> float:
    return sum(reader.cost for reader in readers.values())


def spread(shape: Sequence[int], order: Sequence[int]) -> Kept:
    """Return a sample in runs of memory, which reaches both ends of each dimension.

    `order` has the dimensions from the outermost in memory.
    """
    kept: dict[int, Sequence[int]] = {at: range(size) for at, size in enumerate(shape)}
    outer, run = list(order), _SAMPLED_RUN
    while shape[outer[-1]] < run:
        run = -(-run // shape[outer.pop()])
    inner = outer.pop()
    runs = _SAMPLED_RUNS // math.prod(shape[at] for at in outer)
    starts = _evenly(shape[inner] - run + 1, min(max(runs, 4), -(-shape[inner] // run)))
    kept[inner] = sorted({start + at for start in starts for at in range(run)})
    room = _SAMPLED_RUNS / len(starts)
    for done, at in enumerate(sorted(outer, key=shape.__getitem__)):
        kept[at] = _evenly(shape[at], round(room ** (1 / (len(outer) - done))))
        room /= len(kept[at])
    return kept


def _evenly(size: int, count: int) -> list[int]:
    count = min(size, max(count, 2))
    return [at * (size - 1) // max(count - 1, 1) for at in range(count)]
