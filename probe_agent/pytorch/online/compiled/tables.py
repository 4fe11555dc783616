"""Restates a graph on the rows that it uses of a large table, such as a paged cache.

The host works out the indices from the graph's small inputs, and renumbers them for those rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.traced_graph import Role, Slot, Step
from probe_agent.pytorch.online.excerpt_choice import INDEX_TYPES
from probe_agent.pytorch.online.excerpt_rules import INDEXING, Indexed, Operands, Place
from probe_agent.pytorch.online.excerpts import LARGE_TABLE_BYTES
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import Symbol, leaves, map_leaves
from probe_proto.graph import INPUT, ITEM
from probe_proto.torch_values import dtype_name, from_symbol

_MOST_INDEX_STEPS = 100
_WHOLE_NUMBERS = ("", "bool", "uint8", "int8", "int16", *INDEX_TYPES)


class Lookup(NamedTuple):
    """A step of an operator in `INDEXING`, with the fake tensors that it was given."""

    step: Step
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Table(NamedTuple):
    """A stretch of an argument, as rows that no lookup cuts across."""

    argument: int
    offset: int
    rows: int
    width: int


class _Index(NamedTuple):
    step: Step
    per_row: int
    used: tuple[int, ...] | None  # As `Indexed` has it.
    has_neighbours: bool


@dataclass
class Cut:
    """Tables that keep the same rows, since their lookups share indices."""

    tables: dict[Slot, Table] = field(default_factory=dict)
    indices: dict[Slot, _Index] = field(default_factory=dict)

    def rows(self, values: IndexValues) -> tuple[list[int], dict[Slot, torch.Tensor]]:
        """Return the rows that a run uses, and its indices as they are for those alone."""
        count, asked = next(iter(self.tables.values())).rows, [torch.zeros(1, dtype=torch.int64)]
        for index in self.indices.values():
            rows = values.of(index.step).long() // index.per_row
            if index.used is not None:
                rows = torch.cat([row[:used] for row, used in zip(rows, index.used, strict=False)])
            rows = rows[(rows >= -count) & (rows < count)] % count
            asked += [rows + near for near in (-1, 0, 1) if not near or index.has_neighbours]
        kept = torch.cat(asked).clamp(0, count - 1).unique()
        renumbered = {
            slot: _renumbered(values.of(index.step), index.per_row, kept, count)
            for slot, index in self.indices.items()
        }
        return kept.tolist(), renumbered


def _renumbered(index: torch.Tensor, per_row: int, kept: torch.Tensor, count: int) -> torch.Tensor:
    """A negative index stays negative, and one that is out of range stays so."""
    rows = index.long().contiguous() // per_row
    new = torch.searchsorted(kept, rows % count).clamp(max=len(kept) - 1) - (rows < 0) * len(kept)
    is_valid = (rows >= -count) & (rows < count)
    return torch.where(is_valid, new * per_row + index % per_row, index).to(index.dtype)


class IndexValues:
    """Runs on the host the steps that make one run's indices. `fetch` copies an argument there."""

    def __init__(self, fetch: Callable[[int], torch.Tensor]) -> None:
        self._fetch = fetch
        self._values: dict[Step, Any] = {}

    def of(self, step: Step) -> Any:
        if step not in self._values:
            args = map_leaves(self._argument, list(step.args))
            kwargs = {key: map_leaves(self._argument, v) for key, v in step.kwargs.items()}
            if step.slot is not None:
                self._values[step] = self._fetch(step.slot.number)
            elif step.operator == ITEM:
                self._values[step] = args[0][args[1]]
            else:
                try:
                    self._values[step] = compiler.find_operator(step.operator)(*args, **kwargs)
                except (IndexError, RuntimeError) as error:
                    pass_on_if_the_jobs(error)
                    reason = f"the host cannot work out its indices: {error!r}"
                    raise Unreadable(reason[:200]) from None
        return self._values[step]

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Step):
            return self.of(leaf)
        return from_symbol(leaf) if isinstance(leaf, Symbol) else leaf


class _Use(NamedTuple):
    """One table of a lookup."""

    lookup: Lookup
    entry: Indexed
    storage: int | None
    view: torch.Tensor  # With no values.
    per_index: int  # Elements.
    has_neighbours: bool

    @property
    def stretch(self) -> tuple[int | None, int, int]:
        return self.storage, int(self.view.storage_offset()), self.view.numel()

    @property
    def operands(self) -> Operands:
        return Operands(self.lookup.operator, self.lookup.step.args, self.lookup.step.kwargs)

    @property
    def places(self) -> list[Place]:
        """An embedding's padding index has no part in its result."""
        is_embedding = self.lookup.operator.name == "aten.embedding.default"
        return list(self.entry.indices[: 1 if is_embedding else None])


class Cutter:
    """Rewrites the steps of one trace. Use it outside the mode of fake tensors."""

    def __init__(self, steps: Sequence[Step], lookups: Sequence[Lookup], plain: Sequence[Step]):
        """`plain` are the arguments that lie in one piece of memory, which no other overlaps."""
        self.cuts: list[Cut] = []
        self.replaced: dict[int | None, set[int]] = defaultdict(set)  # The rows' storages.
        self._plain = {step.storage: step for step in plain}
        self._before: dict[Step, list[Step]] = defaultdict(list)
        self._order = {step: at for at, step in enumerate(steps)}
        self._first_writes: dict[int | None, int] = {}
        uses = [use for lookup in lookups for use in _uses(lookup)]
        covered = {(use.lookup.step, use.entry.table) for use in uses}
        self._read_whole: set[int | None] = set()
        for at, step in enumerate(steps):
            for storage in step.writes if step.operator != INPUT else ():
                self._first_writes.setdefault(storage, at)
            for position, value in enumerate([*step.args, *step.kwargs.values()]):
                read = {leaf.storage for leaf in leaves(value) if isinstance(leaf, Step)}
                is_view = not (step.computes or step.writes) and step.storage in (None, *read)
                if not is_view and (step, position) not in covered:
                    self._read_whole |= read
        for family in _families(uses):
            if tables := self._tables(family):
                self._cut(family, tables)

    def rewritten(self, steps: Sequence[Step]) -> list[Step]:
        return [each for step in steps for each in (*self._before.get(step, ()), step)]

    def _tables(self, family: Sequence[_Use]) -> dict[tuple[int | None, int, int], Table]:
        """Return one for each stretch of memory, or none if the family has to go whole."""
        storages = {use.storage for use in family}
        only_indexed = self._plain.keys() - self._read_whole
        if not (storages <= only_indexed and all(map(self._fits, family))):
            return {}
        if sum(self._plain[storage].size for storage in storages) < LARGE_TABLE_BYTES:
            return {}
        widths: dict[tuple[int | None, int, int], int] = defaultdict(lambda: 1)
        for use in family:
            widths[use.stretch] = math.lcm(widths[use.stretch], math.prod(use.view.shape[1:]))
        tables = {}
        for (storage, offset, size), width in widths.items():
            others = {(at, n) for each, at, n in widths if each == storage} - {(offset, size)}
            slot = self._plain[storage].slot
            if slot is None or any(at < offset + size and offset < at + n for at, n in others):
                return {}
            tables[storage, offset, size] = Table(slot.number, offset, size // width, width)
        return tables if len({table.rows for table in tables.values()}) == 1 else {}

    def _fits(self, use: _Use) -> bool:
        is_same = (dtype_name(use.view.dtype),) == self._plain[use.storage].dtypes
        indices, moment = [p.find(use.operands) for p in use.places], self._order[use.lookup.step]
        return bool(is_same and use.view.numel() and use.view.is_contiguous()) and all(
            isinstance(index, Step)
            and index.dtypes[0] in INDEX_TYPES
            and self._on_host(index, moment)
            for index in indices
        )

    def _on_host(self, index: Step, moment: int) -> bool:
        """Whether it comes of small arguments, by exact steps that change nothing."""
        needed = [index]
        for step in needed:  # The list grows as we go.
            if step.slot is not None:
                is_known = step.slot.role is Role.ARGUMENT and step.size < LARGE_TABLE_BYTES
            else:
                is_known = step.operator == ITEM or step.operator.startswith("aten.")
            is_written = self._first_writes.get(step.storage, moment) < moment
            if not is_known or is_written or not set(step.dtypes) <= set(_WHOLE_NUMBERS):
                return False
            needed += [operand for operand in step.operands if operand not in needed]
        return len(needed) <= _MOST_INDEX_STEPS

    def _cut(self, family: Sequence[_Use], tables: Mapping[Any, Table]) -> None:
        cut, number, inputs = Cut(), len(self.cuts), dict[Any, Step]()
        self.cuts.append(cut)
        for use in family:
            step, operands, table = use.lookup.step, use.operands, tables[use.stretch]
            added, dtypes = self._before[step], (dtype_name(use.view.dtype),)
            if (rows := inputs.get(use.stretch)) is None:
                cut.tables[slot := Slot(Role.ROWS, number, len(inputs))] = table
                added.append(rows := inputs.setdefault(use.stretch, _input(slot, dtypes)))
                self.replaced[use.storage] |= rows.writes
            sizes = [-1, *use.view.shape[1:]]
            view = Step("aten.view.default", [rows, sizes], {}, dtypes, step.spot, rows.storage)
            added.append(view)
            Place(use.entry.table).put(operands, view)
            if use.entry.table in operands.written:
                step.writes = step.writes - {use.storage} | rows.writes
            for place in use.places:
                index = place.find(operands)
                if index.slot not in cut.indices:  # Or another table of the lookup shares it.
                    slot = Slot(Role.INDEX, number, len(cut.indices))
                    per_row = table.width // use.per_index
                    cut.indices[slot] = _Index(index, per_row, use.entry.used, use.has_neighbours)
                    added.append(renumbered := _input(slot, index.dtypes, index.size))
                    place.put(operands, renumbered)
            count = len(step.args)
            step.args = operands[:count]
            step.kwargs = dict(zip(step.kwargs, operands[count:], strict=True))


def _input(slot: Slot, dtypes: tuple[str, ...], size: int = 0) -> Step:
    step = Step(INPUT, dtypes=dtypes, size=size, slot=slot)
    step.storage, step.writes = -id(step), {-id(step)}
    return step


def _uses(lookup: Lookup) -> Iterator[_Use]:
    """Yield the tables that it indexes along their first dimension."""
    kwargs = {key: map_leaves(_without_values, value) for key, value in lookup.kwargs.items()}
    operands = Operands(lookup.operator, map_leaves(_without_values, lookup.args), kwargs)
    views, steps = list(operands), [*lookup.step.args, *lookup.step.kwargs.values()]
    for entry in INDEXING[lookup.operator.name](operands):
        if not entry.dimension:
            per_index = math.prod(operands[entry.table].shape[1:]) // entry.per_row
            storage, near = steps[entry.table].storage, entry.has_neighbours(operands.written)
            yield _Use(lookup, entry, storage, views[entry.table], per_index, near)


def _without_values(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(value.untyped_storage().nbytes(), dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def _families(uses: Sequence[_Use]) -> list[list[_Use]]:
    """Group them so that those of one lookup, or of one argument, are together."""
    groups: dict[int | None, set[int | None]] = {}
    by_step: dict[Step, set[int | None]] = defaultdict(set)
    for use in uses:
        by_step[use.lookup.step].add(use.storage)
    for storages in by_step.values():
        joined = storages.union(*(groups.get(storage, ()) for storage in storages))
        groups.update(dict.fromkeys(joined, joined))
    families: dict[int, list[_Use]] = defaultdict(list)
    for use in uses:
        families[id(groups[use.storage])].append(use)
    return list(families.values())
