"""The account of one job: what became of every call, and which operators are suspect."""

from bisect import insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from probe_proto import indices
from probe_proto.call import Fate, Site
from probe_server.report.answer import (
    NOTHING_CHECKED,
    UNFINISHED,
    Answer,
    LeftOut,
    absences,
    is_accepted,
    losses,
)
from probe_server.report.gradient_checks import GradientChecks
from probe_server.report.history import History
from probe_server.report.rank_starts import Extent, Start, total
from probe_server.report.summary import ChipUse, Failures, Finding, RankSteps, Summary
from probe_server.report.tables import printable
from probe_server.report.wording import named
from probe_server.verdict.outcome import HABIT, Insight, Row, Status, worst

_NOT_SAMPLED = {
    Fate.REPEAT: "the same signature was checked before, and it was not this call's turn",
    Fate.OVER_BUDGET: "a new signature, which the budget left for a later step",
    Fate.SERVER_BEHIND: "too many of the rank's calls were still waiting for the server",
    Fate.OUT_OF_SCOPE: "outside the agent's scope or list",
    Fate.ON_HOST: "ran on the CPU of a job that has an accelerator",
    Fate.COMPILED: "compiled functions, once a step; their generated kernels are not seen",
    Fate.RING_FULL: "the agent's ring was full",
}
# What an agent is told of a finding.
_BRIEF_KEYS = (
    "operator", "status", "count", "ranks", "first_step", "module", "source", "api", "message",
    "diagnosis", "reproducer", "accepted",
)  # fmt: skip
# Names come from the wire, so what is kept by name needs a bound.
_MAX_REASONS = 1000
_MAX_FINDINGS = 10_000
_MAX_CHIPS = 32
_LONGEST_CHIP_TEXT = 60


@dataclass
class _FailureCount:
    """The running count of one operator's errors, or its warnings. Its fields' names are stored."""

    operator: str
    status: Status
    site: Site
    message: str
    first_step: int
    count: int = 0
    ranks: set[int] = field(default_factory=set)

    @property
    def order(self) -> tuple[bool, int]:
        """The example is the first failure, but a device's habit only if there is no other."""
        return HABIT in self.message, self.site.step

    def note(self, rank: int, site: Site, message: str) -> None:
        if (HABIT in message, site.step) < self.order:
            self.site, self.message = site, message
        self.count += 1
        self.ranks.add(rank)
        self.first_step = min(self.first_step, site.step)

    def snapshot(self) -> Failures:
        site = self.site
        return Failures(
            *(self.operator, self.status.value, self.count, sorted(self.ranks), self.first_step),
            *(site.module, site.source, f"{site.api}.{site.direction}", self.message, site.step),
        )


class Ledger:
    """The running counts of one job. The server's event loop, or run-ut, is its only caller."""

    def __init__(self, prefix: str = "", accepted: tuple[str, ...] = ()) -> None:
        """`prefix` leads from `-o` to the job's folder."""
        self.prefix = prefix
        self._accepted = accepted
        self.histories: dict[str, History] = {}
        self.bytes_received = 0
        self.outputs = 0  # Each has a row in a details file.
        self.starts: dict[str, Start] = {}
        self.server_gaps: list[str] = []  # Damage to the job's files, and the server's failures.
        self.awaited_ranks: list[int] = []  # Finished, but their command may start them again.
        self.expected_ranks: frozenset[int] = frozenset()  # The server's --rank-list.
        self.verdicts: Counter[Status] = Counter()
        self.provisional: Counter[str] = Counter()  # By reason. It is not stored.
        self.gradients = GradientChecks()
        self._loss = ""  # The last that a start was told of. Looking for one would take too long.
        self._filtered = 0
        self._filtered_operators: set[str] = set()
        self._skips: Counter[str] = Counter()
        self._partial: Counter[str] = Counter()
        self._checked: Counter[str] = Counter()  # By operator.
        self._findings: dict[str, _FailureCount] = {}
        self._warnings: dict[str, _FailureCount] = {}  # Of the operators that have errors too.
        self._chips: list[ChipUse] = []

    def totals(self) -> dict[str, Any]:
        """Return what a restarted server needs beside `starts`."""
        return {
            "bytes_received": self.bytes_received,
            "outputs": self.outputs,
            "verdicts": self.verdicts,
            "filtered": self._filtered,
            "skips": self._skips,
            "partial": self._partial,
            "checked": self._checked,
            "findings": self._findings,
            "warnings": self._warnings,
            "filtered_operators": sorted(self._filtered_operators),
            "chips": self._chips,
            "gradient_checks": self.gradients.counts,
        }

    def resume(self, totals: Mapping[str, Any], starts: Mapping[str, Any]) -> None:
        """Take up `totals` and `starts` again, as they come back from JSON."""
        self.starts = {start: Start(**saved) for start, saved in starts.items()}
        self.bytes_received, self._filtered = totals["bytes_received"], totals["filtered"]
        self.verdicts = Counter({Status(word): n for word, n in totals["verdicts"].items()})
        self._skips, self.outputs = Counter(totals["skips"]), totals.get("outputs", 0)
        self._partial = Counter(totals.get("partial", {}))
        self._checked = Counter(totals.get("checked", {}))
        self._chips = [ChipUse(**saved) for saved in totals.get("chips", [])]
        self.gradients = GradientChecks(totals.get("gradient_checks"))
        self._filtered_operators = set(totals.get("filtered_operators", ()))
        for key, known in ("findings", self._findings), ("warnings", self._warnings):
            for operator, saved in totals.get(key, {}).items():
                failures = known[operator] = _FailureCount(**saved)
                failures.status, failures.site = Status(saved["status"]), Site(**saved["site"])
                failures.ranks = set(saved["ranks"])

    def add_filtered(self, start: Start, operator: str = "") -> None:
        start.received += 1
        self._filtered += 1
        if operator and len(self._filtered_operators) < _MAX_REASONS:
            self._filtered_operators.add(printable(operator))

    def passes_over(self, start: Start, operator: str, rows: list[Row] | None) -> bool:
        """Take in a rerun, but leave the first error of an operator in a start to `add`.

        A rerun is no call of the job's, but a wrong result must not go unreported.
        """
        if rows and worst(row.status for row in rows) is Status.ERROR:
            on_own_inputs = "seeded" not in (rows[0].insight or {})
            if on_own_inputs and start.suspects.get(printable(operator)) != Status.ERROR:
                return False
        start.received += 1
        return True

    def add(self, start: Start, operator: str, site: Site, rows: list[Row]) -> Failures | None:
        """Count a call. Return its operator's errors if this is the first of them."""
        start.received += 1
        start.note_step(site.step)
        return self.add_verdict(start, operator, site, rows)

    def add_provisional(self, operator: str, reason: str) -> None:
        """Count a part that waits for other ranks as skipped, until `provisional` is cleared."""
        _count_skip(self.provisional, printable(operator), reason)

    def add_verdict(
        self, start: Start, operator: str, site: Site, rows: list[Row]
    ) -> Failures | None:
        """Do as `add` does, for a call that `start` has counted as received."""
        operator = printable(operator)
        if (insight := rows[0].insight) and "chip" in insight:
            self._note_chip(start.rank, insight)
        status = worst(row.status for row in rows)
        self.verdicts[status] += 1
        self.outputs += len(rows)
        message = next(row.message for row in rows if row.status is status)
        start.note_verdict(operator, status)
        if failure := next((row.message for row in rows if row.failed), None):
            start.failed += 1
            start.first_failure = start.first_failure or printable(f"{operator}: {failure}")
        room = operator in self.histories or len(self.histories) < _MAX_FINDINGS
        if room and status is not Status.SKIP:
            history = self.histories.setdefault(operator, History())
            history.note_rows(start.rank, site, rows)
            self._checked[operator] += 1
        if any(row.checked < 1 for row in rows):
            room = operator in self._partial or len(self._partial) < _MAX_REASONS
            self._partial[operator if room else "other operators"] += 1
        if status is Status.SKIP:
            _count_skip(self._skips, operator, message)
        if not status.is_fault:
            return None
        if operator not in self._findings and len(self._findings) >= _MAX_FINDINGS:
            operator = "other operators; see the details file"
        fresh, known = _FailureCount(operator, status, site, message, site.step), self._findings
        if operator in known and known[operator].status is not status:
            if status is Status.ERROR:
                self._warnings[operator] = known.pop(operator)
            else:
                known = self._warnings
        finding = known.setdefault(operator, fresh)
        finding.note(start.rank, site, message)
        return finding.snapshot() if finding is fresh and status is Status.ERROR else None

    @property
    def reasons(self) -> dict[str, dict[str, int]]:
        starts = self.starts.values()
        not_sampled = {text: total(starts, fate) for fate, text in _NOT_SAMPLED.items()}
        not_sampled["left out by the server's white_list or black_list"] = self._filtered
        dropped = total(starts, Fate.SPOOL_FULL)
        missing = sum(start.lost for start in starts)
        lost = {
            "the agent's spool was full": dropped,
            "captured, but never reached this server": missing - dropped,
        }
        skips = dict((self._skips + self.provisional).most_common())
        groups = {"skip": skips, "not_sampled": not_sampled, "lost": lost}
        return {key: {k: n for k, n in group.items() if n} for key, group in groups.items()}

    @property
    def counts(self) -> dict[str, int]:
        reasons = self.reasons
        return {
            "pass": self.verdicts[Status.PASS],
            "warning": self.verdicts[Status.WARNING],
            "error": self.verdicts[Status.ERROR],
            "skip": self.verdicts[Status.SKIP] + self.provisional.total(),
            "not_sampled": sum(reasons["not_sampled"].values()),
            "not_computing": total(self.starts.values(), Fate.NOT_COMPUTING),
            "lost": sum(reasons["lost"].values()),
        }

    @property
    def checked(self) -> int:
        return self.verdicts.total() - self.verdicts[Status.SKIP]

    @property
    def partly_checked(self) -> dict[str, int]:
        """The large calls of which the time budget left a part unchecked, by operator."""
        return dict(self._partial.most_common())

    @property
    def answer(self) -> Answer:
        extent = Extent(self.starts.values(), self.expected_ranks)
        errors = {f.operator: f.count for f in self._by_urgency() if f.status is Status.ERROR}
        counts = self.counts
        coverage = extent.coverage(self.checked, sum(counts.values()) - counts["not_computing"])
        calls = LeftOut.of_calls(self.reasons, self.partly_checked)
        left_out = extent.left_out(calls, sorted(self._filtered_operators))
        gaps, absent = self._gaps(extent), extent.absent_ranks
        return Answer(counts, errors, gaps, coverage, left_out, self._accepted, absent)

    def gaps_for(self, start: Start) -> list[str]:
        """Return what a start is told as it ends: its own gaps, and a gap of the others.

        A rank that is still running, or yet to come, may leave none.
        """
        if gaps := [*start.gaps, *losses(start.lost), *self.server_gaps]:
            if start.lost:
                self._loss = f"rank {start.rank}: {losses(start.lost)[0]}"
            return gaps
        for other in self.starts.values():
            if other.unseen or other.failed or other.problem:
                return [f"rank {other.rank}: {next(g for g in other.gaps if g != UNFINISHED)}"]
        return [self._loss] if self._loss else []

    def summary(self, job: str, stamp: str = "") -> Summary:
        starts = sorted(self.starts.values(), key=lambda start: start.rank)
        return Summary(
            job=job,
            answer=self.answer,
            bytes_received=self.bytes_received,
            outputs=self.outputs + self.provisional.total(),
            findings=[self._finding(failures) for failures in self._by_urgency()],
            reasons=self.reasons,
            partly_checked=self.partly_checked,
            checked_by_operator=dict(sorted(self._checked.items())),
            gradient_checks={key: dict(counts) for key, counts in self.gradients.counts.items()},
            ranks=[RankSteps(start.rank, start.framework, start.listed_steps) for start in starts],
            chips=[replace(use, ranks=list(use.ranks)) for use in self._chips],
            stamp=stamp,
        )

    def accepts(self, operator: str) -> bool:
        return is_accepted(operator, self._accepted)

    def brief(self, operator: str) -> dict[str, Any] | None:
        """Return a finding as it is told to an agent."""
        failures = self._findings.get(operator)
        return _brief(self._finding(failures)) if failures else None

    def brief_for(self, start: Start, operator: str) -> dict[str, Any] | None:
        """Return `brief`, but spare a start that has only warnings the others' errors."""
        if start.suspects.get(operator) == Status.WARNING and operator in self._warnings:
            return _brief(Finding(**vars(self._warnings[operator].snapshot())))
        return self.brief(operator)

    def _gaps(self, extent: Extent) -> list[str]:
        gaps = absences(extent.absent_ranks)
        for start in self.starts.values():
            gaps += [f"rank {start.rank}: {gap}" for gap in start.gaps]
        if self.checked:
            seen = indices.spans_of(s.rank for s in extent.starts if _is_accounted_for(s))
            if idle := indices.without(extent.came, seen):
                gaps.append(f"{named('rank', idle)}: {NOTHING_CHECKED}")
        gaps += [f"rank {rank}: {UNFINISHED}" for rank in self.awaited_ranks]
        return [*gaps, *self.server_gaps]

    def _finding(self, failures: _FailureCount) -> Finding:
        warnings = self._warnings.get(failures.operator)
        finding = Finding(
            **vars(failures.snapshot()),
            accepted=self._is_accepted(failures),
            warnings=warnings.snapshot() if warnings else None,
        )
        return self.histories.get(failures.operator, History()).explained(finding, self.prefix)

    def _is_accepted(self, failures: _FailureCount) -> bool:
        return failures.status is Status.ERROR and self.accepts(failures.operator)

    def _by_urgency(self) -> list[_FailureCount]:
        """Errors first, and then the earliest, since a fault spreads from its first appearance."""
        return sorted(
            self._findings.values(),
            key=lambda f: (f.status != "error", self._is_accepted(f), f.first_step),
        )

    def _note_chip(self, rank: int, insight: Insight) -> None:
        chip = insight["chip"][:_LONGEST_CHIP_TEXT] or None
        switches = {key: value[:_LONGEST_CHIP_TEXT] for key, value in insight["switches"].items()}
        same = (use for use in self._chips if (use.chip, use.switches) == (chip, switches))
        if (use := next(same, None)) is None:
            if len(self._chips) >= _MAX_CHIPS:
                return
            self._chips.append(use := ChipUse(chip, switches))
        use.calls += 1
        if rank not in use.ranks:
            insort(use.ranks, rank)


def _count_skip(skips: Counter[str], operator: str, message: str) -> None:
    reason = printable(f"{operator}: {message}")
    room = reason in skips or len(skips) < _MAX_REASONS
    skips[reason if room else "other reasons; see the details file"] += 1


def _is_accounted_for(start: Start) -> bool:
    """Whether it had calls to check or to leave out, or has a gap that says why it had none."""
    calls = start.received or any(start.tally.get(fate) for fate in _NOT_SAMPLED)
    return bool(calls or start.lost or start.gaps)


def _brief(finding: Finding) -> dict[str, Any]:
    return {key: getattr(finding, key) for key in _BRIEF_KEYS}
