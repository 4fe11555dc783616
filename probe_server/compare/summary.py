"""What a comparison found, for a script to read and for the terminal."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from probe_proto.command_line import Exit
from probe_server.compare.rows import Mode, RowOutcome
from probe_server.report.wording import several
from probe_server.verdict.outcome import Status

_REASONS_SHOWN = 5
_FIRSTS = {
    RowOutcome.TIE: "the first choice that differs is",
    RowOutcome.UNPAIRED: "the first row with no partner is",
    RowOutcome.REMARK: "the first row whose values alone agree is",
}


class RowLocation(NamedTuple):
    """A row, where in the model it is, and what was found there."""

    call: str
    row: str
    module: str
    source: str
    message: str

    def __str__(self) -> str:
        where = ", ".join(filter(None, (self.module and f"in {self.module}", self.source)))
        return f"{self.row}{f' ({where})' if where else ''}: {self.message}"


class First(NamedTuple):
    """The first row of a kind in one pair of dumps."""

    place: RowLocation
    role: str  # `input`, `parameter` or `output`.
    position: int  # Of its call, in the order of the run.

    @property
    def is_collective(self) -> bool:
        return self.place.call.startswith("Distributed.") and self.role == "output"


@dataclass
class PairResult:
    """What was found in one pair of dumps, and the table that was written for it."""

    path: Path
    label: str
    mode: Mode
    findings: Counter[RowOutcome] = field(default_factory=Counter)
    firsts: dict[RowOutcome, RowLocation] = field(default_factory=dict)  # In the order of the run.
    reasons: Counter[str] = field(default_factory=Counter)  # For each SKIP.
    mapping: Path | None = None  # The data mapping that was derived, if layers were paired.
    dump: Path = Path()  # Of the run under test.
    divergence: First | None = None
    non_finite: First | None = None
    has_unwritten_nans: bool = False  # A NaN that both runs share may then go unnoticed.

    @property
    def counts(self) -> dict[str, int]:
        """Rows by their `Result`."""
        counts = dict.fromkeys((status.value for status in Status), 0)
        for outcome, count in self.findings.items():
            counts[outcome.status.value] += count
        return counts

    @property
    def parting(self) -> RowLocation | None:
        """The first row that differs by more than rounding explains."""
        return self.firsts.get(RowOutcome.DIVERGES)

    @property
    def drowned(self) -> bool:
        """Whether too many rows are mostly rounding. In honest runs only a few gradients are."""
        return self.findings[RowOutcome.TOO_NOISY] > self.findings.total() / 50

    def lines(self) -> Iterator[str]:
        prefix = f"{self.label}: " if self.label else ""
        if self.parting:
            yield f"{prefix}the runs part at {self.parting}"
        elif self.findings[RowOutcome.INHERITS] and RowOutcome.TIE not in self.firsts:
            yield f"{prefix}the runs have parted in an earlier step"
        elif not self.findings[RowOutcome.AGREES] + self.findings[RowOutcome.REMARK]:
            yield f"{prefix}nothing could be compared"
        elif RowOutcome.TIE in self.firsts:
            yield f"{prefix}the runs part at a choice that rounding may have turned"
        elif self.drowned:
            first = self.firsts[RowOutcome.TOO_NOISY]
            yield f"{prefix}the runs drift too far apart to judge, from {first}"
        elif damaged := self.findings[RowOutcome.DAMAGED]:
            yield f"{prefix}the check is incomplete: a dump is damaged in {several(damaged, 'row')}"
        else:
            yield f"{prefix}no compared row differs by more than rounding explains"
        for outcome, place in self.firsts.items():
            if outcome is RowOutcome.DIVERGES:
                break
            if outcome in _FIRSTS:
                yield f"  {_FIRSTS[outcome]} {place}"
        counts = ", ".join(f"{count:,} {word}" for word, count in self.counts.items())
        yield f"  {self.findings.total():,} rows by {self.mode}: {counts}"
        if unpaired := self.findings[RowOutcome.UNPAIRED]:
            remedy = "-lm and -am" if self.mapping else "--fuzzy-match and -dm"
            yield f"  {unpaired:,} of the warnings have no partner; see {remedy}"
        for reason, count in self.reasons.most_common(_REASONS_SHOWN):
            yield f"  {count:,} SKIP: {reason}"
        yield from (f"  wrote {path}" for path in (self.path, self.mapping) if path)


@dataclass
class Comparison:
    """What `compare` found: a table for each pair of dumps."""

    tables: list[PairResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # What was not compared at all.

    @property
    def exit_status(self) -> Exit:
        if self._rows(RowOutcome.DIVERGES):
            return Exit.FAULT
        return Exit.INCOMPLETE if self._doubts() else Exit.NO_FAULT

    def lines(self) -> Iterator[str]:
        for table in self.tables:
            yield from table.lines()
        yield from (f"note: {note}" for note in dict.fromkeys(self.notes))
        yield from (f"not compared: {gap}" for gap in self.gaps)
        yield ""
        yield from self._answer()

    def _rows(self, *outcomes: RowOutcome) -> int:
        return sum(table.findings[outcome] for table in self.tables for outcome in outcomes)

    def _doubts(self) -> list[str]:
        """Return each reason why a divergence may have been missed, with its remedy."""
        ties, unpaired = self._rows(RowOutcome.TIE), self._rows(RowOutcome.UNPAIRED)
        damaged = self._rows(RowOutcome.DAMAGED)
        remedy = "-lm and -am" if any(t.mapping for t in self.tables) else "--fuzzy-match or -dm"
        doubts = {
            "nothing could be compared (see the SKIP reasons above)": not self._rows(
                RowOutcome.AGREES, RowOutcome.REMARK
            ),
            "rounding may have turned a choice, and all that follows (try another batch)": ties,
            "rows differ whose cause is not in these dumps (compare from step 0)": not ties
            and self._rows(RowOutcome.INHERITS),
            f"{several(unpaired, 'row')} found no partner (try {remedy})": unpaired,
            f"a dump is damaged in {several(damaged, 'row')} (dump it again)": damaged,
            "the runs drift too far apart to judge (compare step 0, or in float32)": any(
                table.drowned for table in self.tables
            ),
            "a part was not compared (see `not compared` above)": self.gaps,
        }
        return [doubt for doubt, holds in doubts.items() if holds]

    def _answer(self) -> Iterator[str]:
        """Yield what was found first in any rank, what to do, and at last the verdict."""
        parted = _in_order((table, table.divergence) for table in self.tables)
        broken = _in_order((table, table.non_finite) for table in self.tables)
        for table, first in broken[:1]:
            yield f"The first NaN or infinity is {_where(table, first)}."
            if not parted:
                yield (
                    "To find its cause, dump that step with the task overflow_check, and run "
                    "`probe overflow-check` on the dump."
                )
        if parted:
            yield from self._divergence(*parted[0], len(parted) - 1)
            return
        clean = not (broken or any(table.has_unwritten_nans for table in self.tables))
        none = f"no {'NaN, infinity or ' if clean else ''}divergence was found in what was compared"
        compared = self._rows(RowOutcome.AGREES, RowOutcome.REMARK)
        total = self._rows(*RowOutcome)
        if doubts := self._doubts():
            so_far = f", though {none}" if compared else ""
            yield f"Answer: the comparison is incomplete{so_far}: {'; '.join(doubts)}."
        else:
            pairs = several(len(self.tables), "pair")
            yield f"Answer: {none}: {compared:,} of {several(total, 'row')}, in {pairs} of dumps."

    def _divergence(self, table: PairResult, first: First, others: int) -> Iterator[str]:
        if others:
            yield f"The runs also part in {several(others, 'other pair')} of dumps, listed above."
        if self.gaps or self._rows(RowOutcome.DAMAGED):
            yield "Not everything could be compared, so the runs may part earlier than this says."
        yield f"Answer: the runs first part {_where(table, first)}."
        if first.is_collective:
            yield "A collective brought the difference, so compare the other ranks of that step."
        elif first.role == "output":
            command = shlex.join(["probe", "run-ut", "-api_info", str(table.dump)])
            yield f"To see whether that call is wrong, run this on the tested device: {command}"
        else:
            yield (
                "The difference is there before that call. Check that both runs have the same "
                "weights, data, seed and settings, and that the dumps hold the calls before it."
            )


def _in_order(found: Iterable[tuple[PairResult, First | None]]) -> list[tuple[PairResult, First]]:
    """Put the earliest first. Within a step, what a collective brings began on another rank."""

    def order(pair: tuple[PairResult, First]) -> tuple[int, bool, int]:
        step = re.match(r"step(\d+)_", pair[0].label)
        return int(step[1]) if step else 0, pair[1].is_collective, pair[1].position

    return sorted(((table, first) for table, first in found if first), key=order)


def _where(table: PairResult, first: First) -> str:
    return f"{f'in {table.label}, ' if table.label else ''}at {first.place}"
