"""The account of one job: what became of every call, and which operators are suspect."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from probe_proto.call import Fate, Gauge, Site
from probe_proto.command_line import Exit
from probe_server.report import left_out, spans
from probe_server.report.accepted import is_accepted
from probe_server.report.answer import NOTHING_CHECKED, UNFINISHED, Answer, losses
from probe_server.report.chips import Chips
from probe_server.report.coverage import Coverage, Extent
from probe_server.report.history import History
from probe_server.report.left_out import LeftOut
from probe_server.report.spans import Span
from probe_server.report.tables import printable
from probe_server.report.wording import named, several
from probe_server.verdict.outcome import HABIT, Row, Status, worst

SUMMARY_FORMAT = 1

_NOT_SAMPLED = {
    Fate.REPEAT: "the same signature was checked before, and it was not this call's turn",
    Fate.OVER_BUDGET: "a new signature, which the budget left for a later step",
    Fate.SERVER_BEHIND: "too many of the rank's calls were still waiting for the server",
    Fate.OUT_OF_SCOPE: "outside the agent's scope or list",
    Fate.ON_HOST: "ran on the CPU of a job that has an accelerator",
    Fate.COMPILED: "compiled functions, once a step; their generated kernels are not seen",
    Fate.RING_FULL: "the agent's ring was full",
}
# What an agent is told of a finding beside its first call, and the values if there is nothing.
_TOLD_TOO = {"diagnosis": None, "reproducer": None, "accepted": False}
# Names come from the wire, so what is kept by name needs a bound.
_MAX_REASONS = 1000
_MAX_FINDINGS = 10_000
_MAX_SUSPECTS_TOLD = 100
_MAX_UNSEEN = 20
_MAX_SPANS_LEFT_OUT = 100
# Of a start's runs of sampled steps, the first and the latest this many are listed.
_STEP_RUNS_AT_EACH_END = 50


@dataclass
class Finding:
    """All the errors of one operator, or all its warnings. The example is the first of them."""

    operator: str
    status: Status
    site: Site
    message: str
    first_step: int
    count: int = 0
    ranks: set[int] = field(default_factory=set)

    @property
    def order(self) -> tuple[bool, int]:
        """A device's habit is the example only while there is nothing else to tell."""
        return HABIT in self.message, self.site.step

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "Finding":
        finding = cls(**saved)
        finding.status, finding.site = Status(saved["status"]), Site(**saved["site"])
        finding.ranks = set(saved["ranks"])
        return finding

    def note(self, rank: int, site: Site, message: str) -> None:
        if (HABIT in message, site.step) < self.order:
            self.site, self.message = site, message
        self.count += 1
        self.ranks.add(rank)
        self.first_step = min(self.first_step, site.step)


@dataclass
class Start:
    """One start of one rank."""

    rank: int
    framework: str
    received: int = 0
    tally: dict[str, int] = field(default_factory=dict)
    steps: list[list[int]] = field(default_factory=list)  # Inclusive ranges.
    steps_unlisted: int = 0  # Sampled too.
    offset: int = 0  # Where the records that are in this account end.
    finished: bool = False  # It has ended, or was given up on.
    finished_at: float = 0.0  # By the wall clock, which outlasts a restart.
    ended: bool = False
    withdrawn: bool = False
    may_return: bool = False
    problem: str = ""
    counts: dict[str, int] = field(default_factory=lambda: {s.value.lower(): 0 for s in Status})
    suspects: dict[str, str] = field(default_factory=dict)  # Each one's worst, for the agent.
    # What the agent was told to check. An agent of the first release does not say.
    world_size: int = 0
    chosen_ranks: str = ""
    chosen_steps: str = ""
    coverage: str = ""
    budget: float = 0.0
    unseen: list[str] = field(default_factory=list)  # What computed out of the agent's sight.
    failed: int = 0  # Of its skipped calls, those that we failed to judge.
    first_failure: str = ""

    @property
    def gaps(self) -> list[str]:
        gaps = [*self.unseen]
        if self.problem or not self.finished:
            gaps.append(self.problem or UNFINISHED)
        if self.failed:
            calls = several(self.failed, "call")
            gaps.append(f"{calls} could not be judged, first {self.first_failure}")
        return gaps

    @property
    def lost(self) -> int:
        return max(
            self.tally.get(Fate.TAKEN, 0) - self.received, self.tally.get(Fate.SPOOL_FULL, 0)
        )

    def note_unseen(self, reason: str) -> None:
        reason = printable(reason[:500])
        if reason not in self.unseen and len(self.unseen) < _MAX_UNSEEN:
            self.unseen.append(reason)

    def note_verdict(self, operator: str, status: Status) -> None:
        self.counts[status.value.lower()] += 1
        room = operator in self.suspects or len(self.suspects) < _MAX_SUSPECTS_TOLD
        if room and status in (Status.WARNING, Status.ERROR):
            so_far = Status(self.suspects.get(operator, status))
            self.suspects[operator] = worst([so_far, status]).value

    def note_step(self, step: int) -> None:
        if self.steps and self.steps[-1][0] <= step <= self.steps[-1][1] + 1:
            self.steps[-1][1] = max(step, self.steps[-1][1])
        else:
            self.steps.append([step, step])
        if len(self.steps) > 2 * _STEP_RUNS_AT_EACH_END:
            first, last = self.steps.pop(_STEP_RUNS_AT_EACH_END)
            self.steps_unlisted += last - first + 1

    @property
    def steps_sampled(self) -> int:
        return self.steps_unlisted + sum(last - first + 1 for first, last in self.steps)

    @property
    def steps_run(self) -> int:
        return max(self.tally.get(Gauge.STEPS, 0), self.steps[-1][1] + 1 if self.steps else 0)

    @property
    def unlisted_span(self) -> Span:
        """The steps among which `steps_unlisted` lie."""
        if not self.steps_unlisted:
            return 0, -1
        return self.steps[_STEP_RUNS_AT_EACH_END - 1][1], self.steps[_STEP_RUNS_AT_EACH_END][0]

    @property
    def unsampled_steps(self) -> list[Span]:
        listed = [(first, last) for first, last in self.steps]
        return spans.without([(0, self.steps_run - 1)], [*listed, self.unlisted_span])

    def note_tally(self, tally: Mapping[str, int]) -> None:
        self.tally = {key.value: tally.get(key.value, 0) for keys in (Fate, Gauge) for key in keys}


class Ledger:
    def __init__(self, prefix: str = "", accepted: tuple[str, ...] = ()) -> None:
        """`prefix` leads from `-o` to the job's folder."""
        self.prefix = prefix
        self.accepted = accepted
        self.histories: dict[str, History] = {}
        self.bytes_received = 0
        self.outputs = 0  # Each has a row in a details file.
        self.starts: dict[str, Start] = {}
        self.file_gaps: list[str] = []  # What someone did to the job's files while it ran.
        self.awaited_ranks: list[int] = []  # Finished, but their command may start them again.
        self.expected_ranks: frozenset[int] = frozenset()  # The server's --rank-list.
        self.verdicts: Counter[Status] = Counter()
        self._loss = ""  # The last that a start was told of. Looking for one would take too long.
        self._filtered = 0
        self._filtered_operators: set[str] = set()
        self._skips: Counter[str] = Counter()
        self._partial: Counter[str] = Counter()
        self._findings: dict[str, Finding] = {}
        self._warnings: dict[str, Finding] = {}  # Of the operators that have errors too.
        self.chips = Chips()

    def totals(self) -> dict[str, Any]:
        """Return what a restarted server needs beside `starts`."""
        return {
            "bytes_received": self.bytes_received,
            "outputs": self.outputs,
            "verdicts": self.verdicts,
            "filtered": self._filtered,
            "skips": self._skips,
            "partial": self._partial,
            "findings": self._findings,
            "warnings": self._warnings,
            "filtered_operators": sorted(self._filtered_operators),
            "chips": self.chips.entries,
        }

    def resume(self, totals: Mapping[str, Any], starts: Mapping[str, Any]) -> None:
        """Take up `totals` and `starts` again, as they come back from JSON."""
        self.starts = {start: Start(**saved) for start, saved in starts.items()}
        self.bytes_received, self._filtered = totals["bytes_received"], totals["filtered"]
        self.verdicts = Counter({Status(word): n for word, n in totals["verdicts"].items()})
        self._skips, self.outputs = Counter(totals["skips"]), totals.get("outputs", 0)
        self._partial = Counter(totals.get("partial", {}))
        self.chips = Chips(totals.get("chips", []))
        self._filtered_operators = set(totals.get("filtered_operators", ()))
        self._findings, self._warnings = (
            {operator: Finding.restored(saved) for operator, saved in totals.get(key, {}).items()}
            for key in ("findings", "warnings")
        )

    def add_filtered(self, start: Start, operator: str = "") -> None:
        start.received += 1
        self._filtered += 1
        if operator and len(self._filtered_operators) < _MAX_REASONS:
            self._filtered_operators.add(printable(operator))

    def add(self, start: Start, operator: str, site: Site, rows: list[Row]) -> Finding | None:
        """Count a call. Return its operator's finding if this is the operator's first error."""
        operator = printable(operator)
        start.received += 1
        start.note_step(site.step)
        self.chips.note(start.rank, rows)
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
        if any(row.checked < 1 for row in rows):
            room = operator in self._partial or len(self._partial) < _MAX_REASONS
            self._partial[operator if room else "other operators"] += 1
        if status is Status.SKIP:
            reason = printable(f"{operator}: {message}")
            room = reason in self._skips or len(self._skips) < _MAX_REASONS
            self._skips[reason if room else "other reasons; see the details file"] += 1
        if status not in (Status.WARNING, Status.ERROR):
            return None
        if operator not in self._findings and len(self._findings) >= _MAX_FINDINGS:
            operator = "other operators; see the details file"
        fresh, known = Finding(operator, status, site, message, site.step), self._findings
        if operator in known and known[operator].status is not status:
            if status is Status.ERROR:
                self._warnings[operator] = known.pop(operator)
            else:
                known = self._warnings
        finding = known.setdefault(operator, fresh)
        finding.note(start.rank, site, message)
        return finding if finding is fresh and status is Status.ERROR else None

    @property
    def findings(self) -> list[Finding]:
        """Errors first, and then the earliest, since a fault spreads from its first appearance."""
        return sorted(
            self._findings.values(),
            key=lambda f: (f.status != "error", self.is_accepted(f), f.first_step),
        )

    def is_accepted(self, finding: Finding) -> bool:
        return finding.status is Status.ERROR and is_accepted(finding.operator, self.accepted)

    @property
    def reasons(self) -> dict[str, dict[str, int]]:
        not_sampled = {text: self._total(fate) for fate, text in _NOT_SAMPLED.items()}
        not_sampled["left out by the server's white_list or black_list"] = self._filtered
        dropped = self._total(Fate.SPOOL_FULL)
        missing = sum(start.lost for start in self.starts.values())
        lost = {
            "the agent's spool was full": dropped,
            "captured, but never reached this server": missing - dropped,
        }
        groups = {"skip": dict(self._skips.most_common()), "not_sampled": not_sampled, "lost": lost}
        return {key: {k: n for k, n in group.items() if n} for key, group in groups.items()}

    @property
    def counts(self) -> dict[str, int]:
        reasons = self.reasons
        return {
            "pass": self.verdicts[Status.PASS],
            "warning": self.verdicts[Status.WARNING],
            "error": self.verdicts[Status.ERROR],
            "skip": self.verdicts[Status.SKIP],
            "not_sampled": sum(reasons["not_sampled"].values()),
            "not_computing": self._total(Fate.NOT_COMPUTING),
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
        errors = {f.operator: f.count for f in self.findings if f.status is Status.ERROR}
        counts, gaps = self.counts, self._gaps(extent)
        coverage = self._coverage(extent, seen=sum(counts.values()) - counts["not_computing"])
        return Answer(counts, errors, gaps, coverage, self._left_out(extent), self.accepted)

    @property
    def gaps(self) -> list[str]:
        return self.answer.gaps

    @property
    def exit_status(self) -> Exit:
        return self.answer.status

    def gaps_for(self, start: Start) -> list[str]:
        """Return what a start is told as it ends: its own gaps, and a gap of the others.

        A rank that is still running, or yet to come, may leave none.
        """
        if gaps := [*start.gaps, *losses(start.lost), *self.file_gaps]:
            if start.lost:
                self._loss = f"rank {start.rank}: {losses(start.lost)[0]}"
            return gaps
        for other in self.starts.values():
            if other.unseen or other.failed or other.problem:
                return [f"rank {other.rank}: {next(g for g in other.gaps if g != UNFINISHED)}"]
        return [self._loss] if self._loss else []

    def summary(self, job: str) -> dict[str, Any]:
        answer = self.answer
        return {
            "format": SUMMARY_FORMAT,
            "job": job,
            "answer": answer.entry(),
            "counts": answer.counts,
            "bytes_received": self.bytes_received,
            "outputs": self.outputs,
            "findings": [self.entry(finding) for finding in self.findings],
            "reasons": self.reasons,
            "coverage": answer.coverage._asdict(),
            "partly_checked": self.partly_checked,
            "ranks": [
                {"rank": s.rank, "framework": s.framework, "steps_sampled": s.steps}
                for s in sorted(self.starts.values(), key=lambda start: start.rank)
            ],
            "gaps": answer.gaps,
            "chips": self.chips.entries,
        }

    def entry(self, finding: Finding) -> dict[str, Any]:
        history = self.histories.get(finding.operator, History())
        warnings = self._warnings.get(finding.operator)
        return {
            **_entry(finding),
            **history.entry(self.prefix),
            "accepted": self.is_accepted(finding),
            "warnings": warnings and _entry(warnings),
        }

    def brief(self, operator: str) -> dict[str, Any] | None:
        """Return a finding as it is told to an agent."""
        if (finding := self._findings.get(operator)) is None:
            return None
        entry = self.entry(finding)
        return {key: entry[key] for key in (*_entry(finding), *_TOLD_TOO)}

    def brief_for(self, start: Start, operator: str) -> dict[str, Any] | None:
        """A start that has only warnings of an operator is not told of the others' errors."""
        if start.suspects.get(operator) == Status.WARNING and operator in self._warnings:
            return {**_entry(self._warnings[operator]), **_TOLD_TOO}
        return self.brief(operator)

    def _gaps(self, extent: Extent) -> list[str]:
        absent = extent.absent_ranks
        gaps = [f"{named('rank', absent)} never connected"] if absent else []
        for start in self.starts.values():
            gaps += [f"rank {start.rank}: {gap}" for gap in start.gaps]
        if self.checked:
            seen = spans.of(start.rank for start in extent.starts if _is_accounted_for(start))
            if idle := spans.without(extent.came, seen):
                gaps.append(f"{named('rank', idle)}: {NOTHING_CHECKED}")
        gaps += [f"rank {rank}: {UNFINISHED}" for rank in self.awaited_ranks]
        return [*gaps, *self.file_gaps]

    def _coverage(self, extent: Extent, seen: int) -> Coverage:
        share = extent.share_seen
        coverage = Coverage(
            share=None if share is None else float(f"{share * self.checked / max(seen, 1):.4g}"),
            uncounted=extent.uncounted,
            ranks=extent.ranks,
            ranks_sampled=spans.size(extent.came),
            steps_known=extent.steps_known,
            steps=sum(start.steps_run for start in extent.starts),
            steps_sampled=sum(start.steps_sampled for start in extent.starts),
            operators=self._total(Gauge.OPERATORS),
            operators_sampled=self._total(Gauge.OPERATORS_TAKEN),
            signatures=self._total(Gauge.SIGNATURES),
            signatures_sampled=self._total(Gauge.SIGNATURES_TAKEN),
            agent_seconds=self._total(Gauge.AGENT_MICROSECONDS) / 1e6,
            job_seconds=self._total(Gauge.JOB_MICROSECONDS) / 1e6,
        )
        return coverage._replace(steps=coverage.steps_sampled) if extent.is_dump else coverage

    def _left_out(self, extent: Extent) -> LeftOut:
        calls = left_out.of_calls(self.reasons, self.partly_checked)
        reasons = [*extent.left_out(), *calls.reasons]
        if filtered := sorted(self._filtered_operators):
            reasons.append(f"the lists leave out {left_out.listed(filtered)}")
        missed = (
            s.tally.get(Gauge.OPERATORS, 0) - s.tally.get(Gauge.OPERATORS_TAKEN, 0)
            for s in extent.starts
        )
        if (most := max(missed, default=0)) > 0:  # The agent tells only how many they are.
            reasons.append(f"{several(most, 'operator')} that a rank ran, and never sampled")
        steps: list[list[int | None]] = [[*span] for span in extent.unsampled_steps]
        del steps[_MAX_SPANS_LEFT_OUT:]
        if (first := extent.first_step_after_the_end) is not None:
            steps.append([first, None])
        operators, ranks = sorted({*calls.operators, *filtered}), extent.unchosen_ranks
        return LeftOut(reasons, extent.advice(), operators, [[*span] for span in ranks], steps)

    def _total(self, key: Fate | Gauge) -> int:
        name = key.value  # An enum is slow to hash.
        return sum(start.tally.get(name, 0) for start in self.starts.values())


def _is_accounted_for(start: Start) -> bool:
    """Whether it had calls to check or to leave out, or has a gap that says why it had none."""
    calls = start.received or any(start.tally.get(fate) for fate in _NOT_SAMPLED)
    return bool(calls or start.lost or start.gaps)


def _entry(finding: Finding) -> dict[str, Any]:
    return {
        "operator": finding.operator,
        "status": finding.status.value,
        "count": finding.count,
        "ranks": sorted(finding.ranks),
        "first_step": finding.first_step,
        "module": finding.site.module,
        "source": finding.site.source,
        "api": f"{finding.site.api}.{finding.site.direction}",
        "message": finding.message,
    }
