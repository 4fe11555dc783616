"""Restates a call on a large tensor as the same call on the part of it that matters.

The server judges that call as it stands, so one that knows nothing of excerpts does too. Where
the indices are on a device, that gathers the rows, and they are renumbered once they have arrived.
Only if it cannot does the job wait for the indices, which takes far less than a whole copy would.
"""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.downloads import Download
from probe_agent.pytorch.online.excerpt_choice import (
    INDEX_TYPES,
    can_be_excerpted,
    cheapest_gathers,
    cheapest_readers,
    cost,
    is_worth_reading,
    spread,
)
from probe_agent.pytorch.online.excerpt_reader import ExcerptReader, Kept, Layout, can_be_cut
from probe_agent.pytorch.online.excerpt_rules import (
    INDEXING,
    RANDOM_FILLS,
    SHARES_KERNEL_WITH_INDEX,
    Indexed,
    Operands,
    Place,
)
from probe_agent.pytorch.online.guard_band import same_bytes
from probe_agent.pytorch.online.row_gather import Gathered, RowGather
from probe_agent.pytorch.online.slot_watch import SlotWatch, can_watch
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import RESULT, Buffer, Call, Excerpt, Tensor, Value, memory_order
from probe_proto.torch_values import dtype_name, read_elements, storage_key, tensors_in

LARGE_TABLE_BYTES = 16 << 20
# A replay of so many random numbers takes several GiB, and sorts them for many seconds.
LARGE_FILL_ELEMENTS = 1 << 25
_FIRST_STORAGE = 1 << 30  # Above the numbers that a snapshot gives.


@dataclass
class _Table:
    """A large tensor, how its part is read, and what was read: before the kernel, and after it."""

    reader: ExcerptReader | RowGather
    pieces: list[list[Buffer]] = field(default_factory=list)
    gathered: list[Gathered] = field(default_factory=list)


class ExcerptedCall:
    """One call's excerpts and indices. Make it just before the kernel runs.

    The rest of the call is copied as any other is: `rest` has None in place of what is read here.
    With a `download`, that must be complete before `amend`.
    """

    def __init__(self, operator: Operator, args: Operands, download: Download | None) -> None:
        self.download = download
        self._rest = list(args)
        self._live: Sequence[Any] = args  # Until the kernel has run.
        self._operator, self._keywords, self._written = operator, list(args.keywords), args.written
        self._tables: dict[int, _Table] = {}  # By position, or RESULT.
        self._cuts: list[Indexed] = []
        self._rows: dict[Indexed, list[int]] = {}  # Those that are known so far.
        self._indices: dict[Place, Tensor | int] = {}
        self._indices_after: dict[Place, Buffer] = {}
        self._sizes: dict[Place, tuple[Value, Value]] = {}  # A fill's, real and as sent.
        self._sample: tuple[tuple[int, ...], Kept] | None = None  # Of a new result of this shape.
        self._returned: dict[Place, int] = {}  # The tables that are results, in a list of one.
        self._watches: dict[Indexed, SlotWatch] = {}

    @classmethod
    def of(
        cls,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        new_download: Callable[[], Download] | None = None,
        may_gather: bool = True,
        most_bytes: float = math.inf,
    ) -> "ExcerptedCall | None":
        """Return None if the call is better taken whole. Raises what reading a tensor may.

        `new_download` is for a device whose copies need no wait.
        """
        args = Operands(operator, args, kwargs)
        if (position := RANDOM_FILLS.get(operator.name)) is not None:
            return cls._of_fill(operator, args, position, new_download)
        if not (indexed := list(INDEXING[operator.name](args))):
            return None
        table = args[indexed[0].table]
        if table.numel() * table.element_size() < LARGE_TABLE_BYTES:
            return None
        if not can_be_excerpted(args, indexed):
            return None
        if new_download and may_gather and (gathers := cheapest_gathers(args, indexed)):
            if cost(gathers) > most_bytes:
                return None
            try:
                call = cls(operator, args, new_download())
                call._begin(gathers, [e for e in indexed if e.dimension in gathers[e.table].cut])
                return call
            except RuntimeError as error:  # Such as a lack of the device's memory.
                pass_on_if_the_jobs(error)
        if not is_worth_reading(args, indexed):
            return None
        given = _read_indices(args, table, {place for entry in indexed for place in entry.indices})
        sizes = {entry: args[entry.table].shape[entry.dimension] for entry in indexed}
        rows = {entry: _indexed_rows(entry, sizes[entry], given, args.written) for entry in indexed}
        if not (readers := cheapest_readers(args, rows)) or cost(readers) > most_bytes:
            return None
        call = cls(operator, args, new_download and new_download())
        call._rows = rows
        call._begin(readers, [e for e in indexed if e.dimension in readers[e.table].excerpt.kept])
        return call

    @classmethod
    def _of_fill(
        cls,
        operator: Operator,
        args: Operands,
        position: int,
        new_download: Callable[[], Download] | None,
    ) -> "ExcerptedCall | None":
        source = args[position]
        is_tensor = isinstance(source, torch.Tensor)
        if (source.numel() if is_tensor else math.prod(source)) < LARGE_FILL_ELEMENTS:
            return None
        if not (can_be_cut(source) if is_tensor else min(source) > 0):
            return None
        shape = tuple(source.shape if is_tensor else source)
        kept = spread(shape, memory_order(source.stride()) if is_tensor else range(len(shape)))
        call = cls(operator, args, new_download and new_download())
        if is_tensor:
            call._begin({position: ExcerptReader(position, Layout.of(source), kept)}, [])
        else:
            call._sizes[Place(position)] = list(shape), [len(kept[at]) for at in range(len(shape))]
        if position not in args.written:
            call._sample = shape, kept
        return call

    @property
    def rest(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that are left to be copied: the positional ones, and the others."""
        return self._split(self._rest)

    def finish(self, result: object) -> object:
        """Read again, just after the kernel. Return what is left of `result` to be copied."""
        args, self._live, self._rest = self._live, (), []  # The job may free its tensors now.
        lives = {at: args[at] for at in self._tables}
        if self._sample and isinstance(result, torch.Tensor) and result.shape == self._sample[0]:
            if not can_be_cut(result):
                raise Unreadable("its result is too large to send, and no part can be read alone")
            self._tables[RESULT] = _Table(ExcerptReader(RESULT, Layout.of(result), self._sample[1]))
            lives[RESULT] = result
        for at, live in lives.items():
            self._read(self._tables[at], live)
        for entry, watch in self._watches.items():
            watch.read_again(lives[entry.table], self._fetch_packed)
        for place, index in self._indices.items():
            if isinstance(index, Tensor):
                self._indices_after[place] = self._fetch(place.find(args))
        rest = [result]
        slots: Sequence[int | None] = range(len(result)) if isinstance(result, tuple) else [None]
        for place, (at, live) in product([Place(0, slot) for slot in slots], lives.items()):
            if (at == RESULT or at in self._written) and _is_same(place.find(rest), live):
                self._returned[place] = at
                place.put(rest, None)
        return rest[0]

    def amend(self, call: Call) -> Call:
        """Put what was read here into the call that holds the rest. Raises WrongGather."""
        if call.unreadable:
            return call
        originals = {place: real for place, (real, _) in self._sizes.items()}
        sent = {place: size for place, (_, size) in self._sizes.items()}
        changed: dict[Place, Tensor] = {}
        for entry in self._cuts:
            size = self._tables[entry.table].reader.layout.shape[entry.dimension]
            if entry not in self._rows:
                self._rows[entry] = _indexed_rows(entry, size, self._indices, self._written)
            for place in entry.indices:
                given = originals[place] = self._indices[place]
                sent[place] = _renumbered(entry, given, self._rows[entry], size)
                if isinstance(given, Tensor) and not same_bytes(
                    given.data, after := self._indices_after[place]
                ):
                    changed[place] = replace(given, data=after)
        excerpts, result = [], [call.result]
        for at in self._tables:
            excerpt, records = self._records(at)
            excerpts.append(excerpt)
            for place in (place for place, table in self._returned.items() if table == at):
                place.put(result, records[-1])
            if at != RESULT:
                sent[Place(at)] = records[0]
                if at in self._written or records[0].data != records[1].data:
                    changed[Place(at)] = records[1]
        args, real = call.arguments, call.arguments
        for place, value in sent.items():
            place.put(args, value)
            place.put(real, originals.get(place))
        positional, keywords = self._split(args)
        strays = (watch.stray_bytes(self._rows[entry]) for entry, watch in self._watches.items())
        whole = replace(
            call,
            args=positional,
            kwargs=keywords,
            result=result[0],
            stray_bytes=call.stray_bytes + sum(strays),
            excerpts=excerpts,
            originals={place.position: real[place.position] for place in originals},
        )
        ours = {id(value): changed.get(place) for place, value in sent.items()}
        theirs = (call.writes.get(at) for at in range(len(call.inputs)))
        afters = [ours[id(t)] if id(t) in ours else next(theirs) for t in whole.inputs]
        whole.writes = {at: tensor for at, tensor in enumerate(afters) if tensor is not None}
        return whole

    def _split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = len(values) - len(self._keywords)
        return tuple(values[:count]), dict(zip(self._keywords, values[count:], strict=True))

    def _begin(self, readers: Mapping[int, ExcerptReader | RowGather], cuts: list[Indexed]) -> None:
        self._cuts = cuts
        places = {place for entry in cuts for place in entry.indices}
        try:
            self._indices = _described(self._live, places, self._fetch)
            for at, reader in readers.items():
                self._tables[at] = _Table(reader)
                self._read(self._tables[at], self._live[at])
                self._rest[at] = None
            for entry in (entry for entry in cuts if entry.tokens is not None):
                watched = self._live[entry.table], self._live[entry.tokens or 0], entry.per_row
                if can_watch(*watched):
                    self._watches[entry] = SlotWatch(*watched, self._fetch_packed)
        finally:
            if self.download is not None:
                self.download.mark()
        for place, index in self._indices.items():
            if isinstance(index, Tensor):
                place.put(self._rest, None)

    def _read(self, table: _Table, live: torch.Tensor) -> None:
        if isinstance(table.reader, ExcerptReader):
            table.pieces.append(table.reader.read(live, self._fetch))
        else:
            assert self.download is not None
            by_index_select = self._operator.name in SHARES_KERNEL_WITH_INDEX
            table.gathered.append(table.reader.read(live, self.download, by_index_select))

    def _fetch(self, tensor: torch.Tensor) -> Buffer:
        if self.download is not None and not tensor.is_cpu:
            return self.download.read(tensor)
        devices.wait_for([tensor.device])
        return read_elements(tensor)

    def _fetch_packed(self, view: torch.Tensor) -> Buffer:
        """Have the device close a view's gaps, since a plain copy would take them along."""
        download = self.download
        return self._fetch(download.compute(view.contiguous) if download else view.contiguous())

    def _records(self, at: int) -> tuple[Excerpt, list[Tensor]]:
        """Return a table's excerpt, and what it held each time that it was read."""
        table = self._tables[at]
        reader, pieces = table.reader, table.pieces
        if isinstance(gather := reader, RowGather):
            kept = {entry.dimension: self._rows[entry] for entry in self._cuts if entry.table == at}
            reader = ExcerptReader(at, gather.layout, kept)
            pieces = [gather.pieces(gathered, reader) for gathered in table.gathered]
        assert isinstance(reader, ExcerptReader)
        storage = 3 * _FIRST_STORAGE if at == RESULT else 2 * _FIRST_STORAGE + at
        return reader.excerpt, [reader.record(each, storage) for each in pieces]


def _is_same(result: object, table: torch.Tensor) -> bool:
    """Two caches may lie in one storage."""
    return (
        isinstance(result, torch.Tensor)
        and storage_key(result) == storage_key(table)
        and result.storage_offset() == table.storage_offset()
    )


def _read_indices(
    args: Sequence[Any], table: torch.Tensor, places: set[Place]
) -> dict[Place, Tensor | int]:
    """Return their values now. Only those in pageable memory need no wait for a device."""
    tensors = tensors_in([place.find(args) for place in places])
    if not table.is_cpu and any(t.numel() and (not t.is_cpu or t.is_pinned()) for t in tensors):
        devices.wait_for([table.device])
    return _described(args, places, read_elements)


def _described(
    args: Sequence[Any], places: set[Place], fetch: Callable[[torch.Tensor], Buffer]
) -> dict[Place, Tensor | int]:
    found = {place: place.find(args) for place in sorted(places)}
    for number, (place, live) in enumerate(found.items()):
        if isinstance(live, torch.Tensor):
            layout = dtype_name(live.dtype), tuple(live.shape), live.stride()
            memory = _FIRST_STORAGE + number, int(live.storage_offset()), str(live.device)
            found[place] = Tensor(*layout, fetch(live), *memory)
    return found


def _numbers(index: Tensor | int) -> "array[int]":
    if isinstance(index, int):
        return array("q", [index])
    return array(INDEX_TYPES[index.dtype], bytes(index.data))


def _used(entry: Indexed, index: Tensor | int, count: int) -> Sequence[int]:
    """Return which of its `count` numbers are read. Most of a block table's are not."""
    if entry.used is None or isinstance(index, int):
        return range(count)
    width = index.shape[1]
    return [row * width + at for row, used in enumerate(entry.used) for at in range(used)]


def _indexed_rows(
    entry: Indexed, size: int, given: Mapping[Place, Tensor | int], written: Collection[int]
) -> list[int]:
    """Return the rows to keep."""
    asked: set[int] = set()
    for index in (given[place] for place in entry.indices):
        numbers = _numbers(index)
        asked.update(numbers[at] // entry.per_row for at in _used(entry, index, len(numbers)))
    rows = {number % size for number in asked if -size <= number < size}
    if entry.has_neighbours(written):
        rows = {near for row in rows for near in (row - 1, row, row + 1) if 0 <= near < size}
    return sorted(rows) or [min(asked, default=0) % size]  # A gather has that one too.


def _renumbered(
    entry: Indexed, index: Tensor | int, rows: Sequence[int], size: int
) -> Tensor | int:
    """A negative index stays negative, and one that is out of range stays so."""
    new = {row: at for at, row in enumerate(rows)}
    new.update({row - size: at - len(rows) for at, row in enumerate(rows)})
    numbers = _numbers(index)
    for at in _used(entry, index, len(numbers)):
        row, slot = divmod(numbers[at], entry.per_row)
        numbers[at] = new.get(row, row) * entry.per_row + slot
    return numbers[0] if isinstance(index, int) else replace(index, data=numbers.tobytes())
