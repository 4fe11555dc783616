"""Restates a call on a large tensor as the same call on the part of it that matters.

The server judges that call as it stands, so one that knows nothing of excerpts does too. On a
device the job waits twice: for the indices, and for the rows. That is far less than it would take
to copy the whole tensor.
"""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.excerpt_reader import ExcerptReader, Kept, can_be_cut, is_plain
from probe_agent.pytorch.online.excerpt_rules import INDEXING, RANDOM_FILLS, Indexed, Place
from probe_agent.pytorch.operators import Operator
from probe_proto.call import RESULT, Buffer, Call, Tensor, Value, memory_order
from probe_proto.torch_values import (
    dtype_name,
    read_elements,
    storage_key,
    stored_bytes,
    tensors_in,
)

LARGE_TABLE_BYTES = 16 << 20
# For a smaller table, a device is waited for only if the rows are few even with no index repeated.
_HUGE_TABLE_BYTES = 256 << 20
# A replay of so many random numbers takes several GiB, and sorts them for many seconds.
LARGE_FILL_ELEMENTS = 1 << 25
_SAMPLED_RUNS = _SAMPLED_RUN = 256  # Their number, and the elements of each.
_LARGEST_SHARE = 0.25  # Of the cost of the whole.
_BYTES_PER_INDEX = 128  # Renumbering one costs as much.
_INDEX_TYPES = {torch.int64: "q", torch.int32: "i"}
_FIRST_STORAGE = 1 << 30  # Above the numbers that a snapshot gives.


class _Copier:
    """Copies from any device, in its stream's order. They have their contents after `wait`."""

    def __init__(self) -> None:
        self._download: Download | None = None
        self._places: set[torch.device] = set()

    def fetch(self, tensor: torch.Tensor) -> Buffer:
        if tensor.device.type not in DEVICE_TYPES:
            devices.wait_for([tensor.device])
            return read_elements(tensor)
        if tensor.device not in self._places:
            devices.before_copies(tensor.device.type)
            self._places.add(tensor.device)
        self._download = self._download or Download(lambda: None)
        return self._download.read(tensor)

    def mark(self) -> None:
        """Call it before the job launches anything more."""
        if self._download is not None:
            self._download.mark()

    @contextmanager
    def wait(self) -> Iterator[None]:
        """The copies last for the block."""
        self.mark()
        devices.wait_for(self._places)
        if download := self._download:
            download.has_arrived()  # It takes its events back.
            download.complete()
        yield
        if download:
            download.release()


class ExcerptedCall:
    """One call's excerpts and indices. Make it just before the kernel runs.

    The rest of the call is copied as any other is: `args` has None in place of what is read here.
    """

    def __init__(
        self, operator: Operator, args: Sequence[Any], tables: Sequence[ExcerptReader]
    ) -> None:
        self.args = list(args)
        self._written = operator.written
        self._copier = _Copier()
        self._tables = [(table, table.read(self._copier.fetch)) for table in tables]
        self._copier.mark()
        self._indices: dict[Place, tuple[torch.Tensor, Tensor]] = {}
        self._sent: dict[Place, Value] = {}
        self._originals: dict[Place, Value] = {}
        self._after: dict[Place, Tensor] = {}
        self._sample: tuple[tuple[int, ...], Kept] | None = None  # Of a new result of this shape.
        self._excerpts = [table.excerpt for table in tables]
        self._result: Tensor | None = None
        for table in tables:
            self.args[table.excerpt.argument] = None

    @classmethod
    def of(
        cls, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "ExcerptedCall | None":
        """Return None if the call is better sent whole. Raises what reading a tensor may."""
        if (position := RANDOM_FILLS.get(operator.name)) is not None:
            return cls._of_fill(operator, args, position)
        if args[0].numel() * args[0].element_size() < LARGE_TABLE_BYTES:
            return None
        indexed = list(INDEXING[operator.name](args))
        if devices.obstacle(args[0].device.type):
            return None
        if not indexed or not _is_worth_reading(operator, args, kwargs, indexed):
            return None
        given = _read_indices(args, {place for entry in indexed for place in entry.indices})
        numbers = {place: _numbers(value) for place, value in given.items()}
        kept = {entry: _indexed_rows(operator, args, entry, numbers) for entry in indexed}
        if not (tables := _cheapest(args, kept)):
            return None
        call = cls(operator, args, tables)
        cut = {(table.excerpt.argument, at) for table in tables for at in table.excerpt.kept}
        for entry in indexed:
            if (entry.table, entry.dimension) in cut:
                size = args[entry.table].shape[entry.dimension]
                for place in entry.indices:
                    new = _renumbered(numbers[place], kept[entry], size)
                    call._renumber(place, place.find(args), given[place], new)
        return call

    @classmethod
    def _of_fill(
        cls, operator: Operator, args: Sequence[Any], position: int
    ) -> "ExcerptedCall | None":
        source = args[position]
        is_tensor = isinstance(source, torch.Tensor)
        if (source.numel() if is_tensor else math.prod(source)) < LARGE_FILL_ELEMENTS:
            return None
        if not (can_be_cut(source) if is_tensor else min(source) > 0):
            return None
        shape = tuple(source.shape if is_tensor else source)
        kept = _spread(shape, memory_order(source.stride()) if is_tensor else range(len(shape)))
        if is_tensor and devices.obstacle(source.device.type):
            return None
        call = cls(operator, args, [ExcerptReader(position, source, kept)] if is_tensor else [])
        if not is_tensor:
            call._originals[Place(position)] = list(shape)
            call._sent[Place(position)] = [len(kept[at]) for at in range(len(shape))]
        if position not in operator.written:
            call._sample = shape, kept
        return call

    def finish(self, result: object) -> object:
        """Read again, just after the kernel. Return what is left of `result` to be copied."""
        sample = None
        if self._sample and isinstance(result, torch.Tensor) and result.shape == self._sample[0]:
            if not can_be_cut(result):
                raise Unreadable("its result is too large to send, and no part can be read alone")
            sample = ExcerptReader(RESULT, result, self._sample[1])
        fetch = self._copier.fetch
        again = [table.read(fetch) for table, _ in self._tables]
        indices = [fetch(live) for live, _ in self._indices.values()]
        sampled = sample.read(fetch) if sample else []
        with self._copier.wait():
            for (table, first), second in zip(self._tables, again, strict=True):
                self._note_table(table, first, second, result)
            for (place, (_, before)), data in zip(self._indices.items(), indices, strict=True):
                if bytes(data) != before.data:
                    self._after[place] = replace(before, data=bytes(data))
            if sample:
                self._excerpts.append(sample.excerpt)
                self._result = sample.record(sampled, 3 * _FIRST_STORAGE)
        self.args, self._tables, self._indices = [], [], {}  # The job may free its tensors now.
        return result if self._result is None else None

    def amend(self, call: Call) -> Call:
        """Put what was read here into the call that holds the rest."""
        if call.unreadable:
            return call
        args, real = list(call.args), list(call.args)
        for place, value in self._sent.items():
            place.put(args, value)
            place.put(real, self._originals.get(place))
        whole = replace(
            call,
            args=tuple(args),
            result=call.result if self._result is None else self._result,
            excerpts=self._excerpts,
            originals={place.position: real[place.position] for place in self._originals},
        )
        ours = {id(value): self._after.get(place) for place, value in self._sent.items()}
        theirs = (call.writes.get(at) for at in range(len(call.inputs)))
        after = [ours[id(t)] if id(t) in ours else next(theirs) for t in whole.inputs]
        whole.writes = {at: tensor for at, tensor in enumerate(after) if tensor is not None}
        return whole

    def _note_table(
        self, table: ExcerptReader, first: list[Buffer], second: list[Buffer], result: object
    ) -> None:
        place = Place(table.excerpt.argument)
        storage = 2 * _FIRST_STORAGE + place.position
        before, after = table.record(first, storage), table.record(second, storage)
        self._sent[place] = before
        if (is_written := place.position in self._written) or after.data != before.data:
            self._after[place] = after
        if is_written and _is_same(result, table.live):
            self._result = after

    def _renumber(self, place: Place, live: Any, given: Tensor | int, new: list[int]) -> None:
        self._originals[place] = given
        if isinstance(given, int):
            self._sent[place] = new[0]
            return
        self._sent[place] = replace(given, data=array(_INDEX_TYPES[live.dtype], new).tobytes())
        self._indices[place] = live, given
        place.put(self.args, None)


def _is_same(result: object, table: torch.Tensor) -> bool:
    return isinstance(result, torch.Tensor) and storage_key(result) == storage_key(table)


def _is_worth_reading(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], indexed: Sequence[Indexed]
) -> bool:
    """Tell without the indices' values whether the rows may be a small part."""
    tables = {entry.table: args[entry.table] for entry in indexed}
    indices = tensors_in([place.find(args) for entry in indexed for place in entry.indices])
    tensors = tensors_in(args, list(kwargs.values()))
    if not (all(map(can_be_cut, tables.values())) and all(map(is_plain, indices))):
        return False
    if any(index.dtype not in _INDEX_TYPES for index in indices):
        return False
    if (
        operator.written
    ):  # An input in the same memory may rightly change, which the server is told.
        storages = [storage_key(t) for t in tensors if t.layout is torch.strided]
        if any(storages.count(storage_key(table)) > 1 for table in tables.values()):
            return False
    if _count(indices) * _BYTES_PER_INDEX > args[0].nbytes * _LARGEST_SHARE:
        return False
    hoped: dict[Indexed, Sequence[int]] = dict.fromkeys(indexed, (0,))
    if not args[0].is_cpu and args[0].nbytes < _HUGE_TABLE_BYTES:
        for entry in indexed:
            count = _count(tensors_in([place.find(args) for place in entry.indices]))
            hoped[entry] = _evenly(args[entry.table].shape[entry.dimension], count)
    return bool(_cheapest(args, hoped))


def _count(indices: Sequence[torch.Tensor]) -> int:
    return sum(stored_bytes(index) // index.element_size() for index in indices)


def _read_indices(args: Sequence[Any], places: set[Place]) -> dict[Place, Tensor | int]:
    found = {place: place.find(args) for place in sorted(places)}
    tensors = {place: live for place, live in found.items() if isinstance(live, torch.Tensor)}
    if any(live.is_cpu for live in tensors.values()):  # A copy may still be filling it.
        devices.wait_for([args[0].device])
    copier = _Copier()
    copies = {place: copier.fetch(live) for place, live in tensors.items()}
    with copier.wait():
        for number, (place, live) in enumerate(tensors.items()):
            layout = dtype_name(live.dtype), tuple(live.shape), live.stride()
            memory = _FIRST_STORAGE + number, int(live.storage_offset()), str(live.device)
            found[place] = Tensor(*layout, bytes(copies[place]), *memory)
    return found


def _numbers(index: Tensor | int) -> Sequence[int]:
    if isinstance(index, int):
        return [index]
    return array(_INDEX_TYPES[getattr(torch, index.dtype)], bytes(index.data))


def _indexed_rows(
    operator: Operator, args: Sequence[Any], entry: Indexed, numbers: Mapping[Place, Sequence[int]]
) -> list[int]:
    """Return the rows to keep. With a write's come their neighbours, for a stray write."""
    size = args[entry.table].shape[entry.dimension]
    asked = {number for place in entry.indices for number in numbers[place]}
    rows = {number % size for number in asked if -size <= number < size}
    if operator.written:
        rows = {near for row in rows for near in (row - 1, row, row + 1) if 0 <= near < size}
    return sorted(rows) or [0]


def _cheapest(args: Sequence[Any], kept: Mapping[Indexed, Sequence[int]]) -> list[ExcerptReader]:
    """Cut as many dimensions as pays, from the outermost. Return nothing if no cut pays."""
    by_table: dict[int, list[tuple[int, Sequence[int]]]] = {}
    for entry in sorted(kept, key=lambda entry: -args[entry.table].stride(entry.dimension)):
        by_table.setdefault(entry.table, []).append((entry.dimension, kept[entry]))
    choices = (
        [ExcerptReader(at, args[at], dict(cuts[:depth])) for at, cuts in by_table.items()]
        for depth in range(1, max(map(len, by_table.values())) + 1)
    )
    best = min(choices, key=_cost)
    return best if _cost(best) <= sum(t.live.nbytes for t in best) * _LARGEST_SHARE else []


def _cost(tables: Sequence[ExcerptReader]) -> int:
    return sum(table.cost for table in tables)


def _renumbered(numbers: Sequence[int], rows: Sequence[int], size: int) -> list[int]:
    """A negative index stays negative, and one that is out of range stays so."""
    new = {row: at for at, row in enumerate(rows)}
    new.update({row - size: at - len(rows) for at, row in enumerate(rows)})
    return [new.get(number, number) for number in numbers]


def _spread(shape: Sequence[int], order: Sequence[int]) -> Kept:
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
