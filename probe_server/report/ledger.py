"""The account of one job: what became of every call, and which operators are suspect."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from probe_proto.call import Fate, Gauge, Site
from probe_proto.command_line import Exit
from probe_server.report.chips import Chips
from probe_server.report.coverage import Coverage
from probe_server.report.history import History
from probe_server.report.tables import printable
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
# Names come from the wire, so what is kept by name needs a bound.
_MAX_REASONS = 1000
_MAX_FINDINGS = 10_000
_MAX_SUSPECTS_TOLD = 100
_MAX_UNSEEN = 20
# Of a start's runs of sampled steps, the first and the latest this many are listed.
_STEP_RUNS_AT_EACH_END = 50


@dataclass
class Finding:
    """All the warnings and errors of one operator. The example is the first of the worst kind."""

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
            gaps.append(self.problem or "it has not finished")
        if self.failed:
            calls = f"{self.failed:,} call{'' if self.failed == 1 else 's'}"
            gaps.append(f"{calls} could not be judged, first {self.first_failure}")
        return gaps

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

    def note_tally(self, tally: Mapping[str, int]) -> None:
        self.tally = {key.value: tally.get(key.value, 0) for keys in (Fate, Gauge) for key in keys}


class Ledger:
    def __init__(self, prefix: str = "", accepted: tuple[str, ...] = ()) -> None:
        """`prefix` leads from `-o` to the job's folder."""
        self.prefix = prefix
        self.accepted = accepted
        self.histories: dict[str, History] = {}
        self.bytes_received = 0
        self.starts: dict[str, Start] = {}
        self.absent_ranks: list[int] = []
        self.expected_ranks: frozenset[int] = frozenset()  # The server's --rank-list.
        self.verdicts: Counter[Status] = Counter()
        self._filtered = 0
        self._skips: Counter[str] = Counter()
        self._partial: Counter[str] = Counter()
        self._findings: dict[str, Finding] = {}
        self.chips = Chips()

    def totals(self) -> dict[str, Any]:
        """Return what a restarted server needs beside `starts`."""
        return {
            "bytes_received": self.bytes_received,
            "verdicts": self.verdicts,
            "filtered": self._filtered,
            "skips": self._skips,
            "partial": self._partial,
            "findings": self._findings,
            "chips": self.chips.entries,
        }

    def resume(self, totals: Mapping[str, Any], starts: Mapping[str, Any]) -> None:
        """Take up `totals` and `starts` again, as they come back from JSON."""
        self.starts = {start: Start(**saved) for start, saved in starts.items()}
        self.bytes_received, self._filtered = totals["bytes_received"], totals["filtered"]
        self.verdicts = Counter({Status(word): n for word, n in totals["verdicts"].items()})
        self._skips = Counter(totals["skips"])
        self._partial = Counter(totals.get("partial", {}))
        self.chips = Chips(totals.get("chips", []))
        for operator, saved in totals["findings"].items():
            finding = self._findings[operator] = Finding(**saved)
            finding.status, finding.site = Status(saved["status"]), Site(**saved["site"])
            finding.ranks = set(saved["ranks"])

    def add_filtered(self, start: Start) -> None:
        start.received += 1
        self._filtered += 1

    def add(self, start: Start, operator: str, site: Site, rows: list[Row]) -> Finding | None:
        """Count a call. Return its operator's finding if this is the operator's first error."""
        operator = printable(operator)
        start.received += 1
        start.note_step(site.step)
        self.chips.note(start.rank, rows)
        status = worst(row.status for row in rows)
        self.verdicts[status] += 1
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
            known = operator in self._partial or len(self._partial) < _MAX_REASONS
            self._partial[operator if known else "other operators"] += 1
        if status is Status.SKIP:
            reason = printable(f"{operator}: {message}")
            known = reason in self._skips or len(self._skips) < _MAX_REASONS
            self._skips[reason if known else "other reasons; see the details file"] += 1
        if status not in (Status.WARNING, Status.ERROR):
            return None
        if operator not in self._findings and len(self._findings) >= _MAX_FINDINGS:
            operator = "other operators; see the details file"
        fresh = Finding(operator, status, site, message, site.step)
        finding = self._findings.setdefault(operator, fresh)
        first_error = status is Status.ERROR and (finding is fresh or finding.status is not status)
        if first_error or (status is finding.status and fresh.order < finding.order):
            finding.status, finding.site, finding.message = status, site, message
        finding.count += 1
        finding.ranks.add(start.rank)
        finding.first_step = min(finding.first_step, site.step)
        return finding if first_error else None

    @property
    def findings(self) -> list[Finding]:
        """Errors first, and then the earliest, since a fault spreads from its first appearance."""
        return sorted(self._findings.values(), key=lambda f: (f.status != "error", f.first_step))

    @property
    def reasons(self) -> dict[str, dict[str, int]]:
        not_sampled = {text: self._total(fate) for fate, text in _NOT_SAMPLED.items()}
        not_sampled["left out by the server's white_list or black_list"] = self._filtered
        dropped = self._total(Fate.SPOOL_FULL)
        missing = sum(max(s.tally.get(Fate.TAKEN, 0) - s.received, 0) for s in self.starts.values())
        lost = {
            "the agent's spool was full": dropped,
            "captured, but never reached this server": max(missing - dropped, 0),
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
    def coverage(self) -> Coverage:
        seen = sum(self.counts.values()) - self._total(Fate.NOT_COMPUTING)
        starts = self.starts.values()
        steps, sampled = sum(s.steps_run for s in starts), sum(s.steps_sampled for s in starts)
        # The calls of a step that was not sampled are taken to be as many as in those that were.
        share = self.checked / max(seen, 1) * min(sampled / steps if steps else 1, 1)
        return Coverage(
            share=float(f"{share:.4g}"),
            steps=steps,
            steps_sampled=sampled,
            operators=self._total(Gauge.OPERATORS),
            operators_sampled=self._total(Gauge.OPERATORS_TAKEN),
            signatures=self._total(Gauge.SIGNATURES),
            signatures_sampled=self._total(Gauge.SIGNATURES_TAKEN),
            agent_seconds=self._total(Gauge.AGENT_MICROSECONDS) / 1e6,
            job_seconds=self._total(Gauge.JOB_MICROSECONDS) / 1e6,
        )

    @property
    def partly_checked(self) -> dict[str, int]:
        """The large calls of which the time budget left a part unchecked, by operator."""
        return dict(self._partial.most_common())

    @property
    def gaps(self) -> list[str]:
        """Why the check does not cover all that it was meant to."""
        came = {start.rank for start in self.starts.values() if not start.withdrawn}
        absent = sorted({*self.absent_ranks, *self.expected_ranks - came})
        gaps = [f"rank {rank} never connected" for rank in absent]
        for start in self.starts.values():
            gaps += [f"rank {start.rank}: {gap}" for gap in start.gaps]
        if lost := self.counts["lost"]:
            gaps.append(f"{lost:,} calls were lost")
        return gaps if self.checked else [*gaps, "no call was checked"]

    @property
    def exit_status(self) -> Exit:
        if self.verdicts[Status.ERROR]:
            return Exit.FAULT
        return Exit.INCOMPLETE if self.gaps else Exit.NO_FAULT

    def summary(self, job: str) -> dict[str, Any]:
        return {
            "format": SUMMARY_FORMAT,
            "job": job,
            "answer": {"status": int(self.exit_status), "gaps": self.gaps},
            "counts": self.counts,
            "bytes_received": self.bytes_received,
            "findings": [self.entry(finding) for finding in self.findings],
            "reasons": self.reasons,
            "coverage": self.coverage._asdict(),
            "partly_checked": self.partly_checked,
            "ranks": [
                {"rank": s.rank, "framework": s.framework, "steps_sampled": s.steps}
                for s in sorted(self.starts.values(), key=lambda start: start.rank)
            ],
            "gaps": self.gaps,
            "chips": self.chips.entries,
        }

    def entry(self, finding: Finding) -> dict[str, Any]:
        history = self.histories.get(finding.operator, History())
        return {**_entry(finding), **history.entry(self.prefix)}

    def brief(self, operator: str) -> dict[str, Any] | None:
        """Return a finding as it is told to an agent."""
        if (finding := self._findings.get(operator)) is None:
            return None
        entry = self.entry(finding)
        return {key: entry[key] for key in (*_entry(finding), "diagnosis", "reproducer")}

    def _total(self, key: Fate | Gauge) -> int:
        return sum(start.tally.get(key, 0) for start in self.starts.values())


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
