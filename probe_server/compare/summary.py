"""What a comparison found, for a script to read and for the terminal."""

from collections import Counter
from collections.abc import Iterator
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
        findings = sum((table.findings for table in self.tables), Counter[RowOutcome]())
        if findings[RowOutcome.DIVERGES]:
            return Exit.FAULT
        open_ = (RowOutcome.INHERITS, RowOutcome.TIE, RowOutcome.UNPAIRED, RowOutcome.DAMAGED)
        compared = findings[RowOutcome.AGREES] + findings[RowOutcome.REMARK]
        drowned = any(table.drowned for table in self.tables)
        if self.gaps or drowned or not compared or any(findings[outcome] for outcome in open_):
            return Exit.INCOMPLETE
        return Exit.NO_FAULT

    def lines(self) -> Iterator[str]:
        for table in self.tables:
            yield from table.lines()
        yield from (f"note: {note}" for note in dict.fromkeys(self.notes))
        yield from (f"not compared: {gap}" for gap in self.gaps)
