"""The account of a dump's check, kept and written by the online report's own classes."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from probe_proto.call import Fate, Site
from probe_server.dumps.dump import Dump
from probe_server.dumps.names import operator_of
from probe_server.report import terminal
from probe_server.report.folder import DirectWriter, ResultsFolder
from probe_server.report.ledger import Ledger
from probe_server.report.page import Page
from probe_server.report.page.details import rows_of_call
from probe_server.report.rank_starts import DUMP, Start
from probe_server.report.summary import Failures
from probe_server.report.tables import printable
from probe_server.run_ut.tasks import RECORDED, Part, Plan, Setup, TaskAnswer
from probe_server.verdict.outcome import Metrics, Row, Status, worst

_START = "dump"
_MOST_REASONS = 100
_REASONS_SHOWN = 5


class Results:
    """The ledger and the results folder of one dump. run-ut's main thread calls it."""

    def __init__(
        self, dump: Dump, plan: Plan, setup: Setup, resumed: bool, accepted: tuple[str, ...] = ()
    ) -> None:
        self.ledger = Ledger("", accepted)
        self._dump, self._places, self._setup = dump, plan.places, setup
        self._folder = Path(setup.folder)
        self._start = self.ledger.starts[_START] = Start(setup.rank, dump.framework, coverage=DUMP)
        self._start.tally = {Fate.REPEAT: plan.repeats, Fate.NOT_COMPUTING: 0}
        for _ in range(plan.filtered):
            self.ledger.add_filtered(self._start)
        self._page = Page(self._folder, setup.stamp)
        self._files = ResultsFolder(DirectWriter(self._folder), setup.stamp)
        self._files.open(None, resumed)
        self._judged: Counter[str] = Counter()  # By origin.
        self._not_replayed: Counter[str] = Counter()
        self._not_recorded: Counter[str] = Counter()

    def add(self, call: str, answers: list[TaskAnswer]) -> None:
        """Write one call's rows, and show each operator's first error."""
        operator = operator_of(call)
        for answer in answers:
            if not answer.rows:
                self._start.tally[Fate.NOT_COMPUTING] += 1
                continue
            site = Site(self._setup.step, call, answer.backward, *self._places.of(call))
            rows = [row for part in answer.parts for row in _labelled(part)]
            named = self._files.add(None, _START, operator, site, rows)
            self._page.add(rows_of_call(None, operator, site, named))
            if errors := self.count(operator, site, rows):
                terminal.Terminal().say(terminal.first_error(errors, self._start.rank))
            self._note_origins(answer)
        self._files.end_step(None, _START)

    def count(self, operator: str, site: Site, rows: list[Row]) -> Failures | None:
        """Count a call whose rows are written already, as `Ledger.add` does."""
        return self.ledger.add(self._start, operator, site, _led_by_the_worst(rows))

    def close(self, finished: bool, devices: set[str]) -> str:
        """Write summary.json and the page, and return the closing summary."""
        stopped = [] if finished else ["the check was stopped before it finished"]
        self._start.finished, self._start.problem = True, "; ".join([*gaps(self._dump), *stopped])
        origins = {
            "devices": sorted(devices),
            "run_again": self._judged[""],
            "recorded": self._judged[RECORDED],
            "not_run_again": dict(self._not_replayed.most_common()),
            "recorded_not_judged": dict(self._not_recorded.most_common()),
        }
        summary = self.ledger.summary(str(self._dump.path), self._setup.stamp)
        summary = replace(summary, offline=origins)
        self._files.write_summary(summary)
        self._page.refresh(summary)
        *body, last = terminal.closing_summary(summary, self._folder).split("\n")
        return "\n".join([*body, *self._origin_lines(devices), last])

    def _note_origins(self, answer: TaskAnswer) -> None:
        judged = [
            p.origin for p in answer.parts if any(r.status is not Status.SKIP for r in p.rows)
        ]
        self._judged[""] += any(origin != RECORDED for origin in judged)
        self._judged[RECORDED] += RECORDED in judged and not answer.not_recorded
        for tally, reason in (
            (self._not_replayed, answer.not_replayed),
            (self._not_recorded, answer.not_recorded),
        ):
            if reason and judged:
                known = reason in tally or len(tally) < _MOST_REASONS
                tally[printable(reason) if known else "other reasons"] += 1

    def _origin_lines(self, devices: set[str]) -> list[str]:
        lines = []
        for title, count, tally in (
            (f"run again on {', '.join(sorted(devices))}", self._judged[""], self._not_replayed),
            ("judged as the job recorded them", self._judged[RECORDED], self._not_recorded),
        ):
            if devices:
                lines.append(f"Calls {title}: {count:,}")
            lines += [
                f"{'':>10}   {n:,} not: {why}" for why, n in tally.most_common(_REASONS_SHOWN)
            ]
        return lines


def gaps(dump: Dump) -> list[str]:
    """Return why no check of this dump can be complete."""
    return [printable(f"the dump is incomplete: {cause}") for cause in dump.gaps]


def _led_by_the_worst(rows: list[Row]) -> list[Row]:
    """The ledger reads the first row's insight, and here each kernel and origin has its own."""
    status = worst(row.status for row in rows)
    end = next(at for at, row in enumerate(rows) if row.status is status) + 1
    insight = next((row.insight for row in reversed(rows[:end]) if row.insight), None)
    return [replace(rows[0], insight=insight), *rows[1:]]


def _labelled(part: Part) -> list[Row]:
    """A row says whose output it is about, unless it is a plain pass of the device."""

    def message(row: Row) -> str:
        if part.origin == RECORDED:
            return f"as recorded in the dump{': ' if row.message else ''}{row.message}"
        failed = row.status.is_fault
        return f"run again on {part.origin}: {row.message}" if failed else row.message

    return [replace(row, message=message(row), metrics=_figures(row)) for row in part.rows]


def _figures(row: Row) -> Metrics | None:
    """msprobe 26 takes a figure under `相对误差错误率` to mean that the inputs had eight bits.

    And where no cell of that column is blank, its `api_precision_compare` skips every row.
    """
    return row.metrics and row.metrics._replace(relative_failing=None)  # type: ignore[arg-type]
