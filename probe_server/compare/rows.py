"""A row for each element of a pair of entries, with its distance but not yet its verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from probe_server.compare import distance
from probe_server.compare.distance import Distance
from probe_server.dumps.dump import Dump, Entry
from probe_server.dumps.elements import BadEntry, Element, TensorRecord, walk
from probe_server.dumps.tensor_files import load_tensor
from probe_server.verdict.outcome import Status


class Finding(Enum):
    AGREES = "agrees"
    PARTS = "parts"  # The difference begins here.
    INHERITS = "inherits"
    TIE = "tie"  # Rounding may have turned a choice, which then changes everything after it.
    REMARK = "remark"  # The values agree, but not all that is said about them.
    UNPAIRED = "unpaired"
    UNJUDGED = "unjudged"
    DROWNED = "drowned"  # Rounding can explain it, but so large a difference could hide a fault.
    DAMAGED = "damaged"

    @property
    def status(self) -> Status:
        if self in (Finding.UNJUDGED, Finding.DROWNED, Finding.DAMAGED):
            return Status.SKIP
        return {Finding.AGREES: Status.PASS, Finding.PARTS: Status.ERROR}.get(self, Status.WARNING)


class Side(NamedTuple):
    name: str
    role: str  # `input`, `parameter` or `output`.
    value: Element


@dataclass(slots=True)
class Row:
    target: Side | None
    bench: Side | None
    distance: Distance | None = None
    damage: str = ""  # Why its tensor files could not be used.
    finding: Finding | None = None
    message: str = ""
    crossed: bool = False  # Whether the two are from different implementations of the model.

    @property
    def side(self) -> Side:
        side = self.target or self.bench
        assert side is not None
        return side

    @property
    def records(self) -> tuple[TensorRecord, TensorRecord] | None:
        one, other = self.target and self.target.value, self.bench and self.bench.value
        both = isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
        return (one, other) if both else None  # type: ignore[return-value]

    @property
    def shapes_agree(self) -> bool:
        assert self.records
        one, other = (plain_shape(r) if self.crossed else r.shape for r in self.records)
        return one == other

    def settle(self, finding: Finding, message: str = "") -> None:
        self.finding, self.message = finding, message


def plain_shape(record: TensorRecord) -> tuple[int, ...]:
    """Frameworks differ in where they keep an axis of one element, as in `Conv1d`'s weight."""
    return tuple(size for size in record.shape if size != 1)


def sides(name: str, entry: Entry) -> Iterator[tuple[str, Side]]:
    """Yield each element under msprobe's name, after what that name adds to the entry's."""
    gradients = ".parameters_grad" in name
    parts: list[tuple[str, str, Element]] = [
        ("input", ".input", entry.args or []),
        ("input", ".input", entry.kwargs),
    ]
    for key, value in entry.parameters.items():
        if gradients:
            only = value[0] if isinstance(value, list) and len(value) == 1 else value
            parts.append(("output", f".{key}", only))
        else:
            parts.append(("parameter", f".parameters.{key}", value))
    parts.append(("output", ".output", entry.output or []))
    for role, prefix, part in parts:
        for suffix, value in walk(part, prefix):
            yield suffix, Side(name + suffix, role, value)


def measure(row: Row, target: Dump, bench: Dump, by_elements: bool) -> None:
    if (records := row.records) is None or not row.shapes_agree:
        return
    one, other = records
    if by_elements and one.size and (one.file or other.file):
        try:
            loaded = load_tensor(target.tensor_folder, one), load_tensor(bench.tensor_folder, other)
            row.distance = distance.of_elements(*loaded, any_mask=row.crossed)
            return
        except BadEntry as problem:
            row.damage = str(problem)
        except (RuntimeError, TypeError):
            row.damage = f"PyTorch cannot compute with {one.dtype} and {other.dtype}"
    row.distance = distance.of_statistics(one, other, not (is_ours(target) and is_ours(bench)))


def is_ours(dump: Dump) -> bool:
    return "format" in dump.header
