"""Tells an overflow that the mathematics demands from one that only the device has."""

from collections import Counter
from enum import Enum
from pathlib import Path

from probe_proto.command_line import Exit
from probe_server.dumps.dump import Dump
from probe_server.report import tables
from probe_server.report.answer import Answer
from probe_server.report.folder import DirectWriter
from probe_server.report.tables import printable
from probe_server.report.wording import several
from probe_server.run_ut.results import gaps
from probe_server.run_ut.tasks import Part, Plan, Setup, TaskAnswer
from probe_server.verdict.outcome import Row, Status

COLUMNS = ("API Name", "Origin", "Found", "Cause", "Status", "Message", "Step", "Module", "Source")
_MOST_LINES = 10


class Cause(str, Enum):
    """The cause of a NaN or infinity, from the most to the least telling."""

    DEVICE = "device"
    UNKNOWN = "unknown"
    INTERMEDIATE = "intermediate"
    MATHEMATICS = "mathematics"
    INHERITED = "inherited"
    MASK = "mask"


_MEANINGS = {
    Cause.DEVICE: (Status.ERROR, "the device and the reference differ in a NaN or infinity"),
    Cause.UNKNOWN: (Status.SKIP, "could not be checked"),
    Cause.INTERMEDIATE: (
        Status.WARNING,
        "the result fits its dtype, but a step on the way does not",
    ),
    Cause.MATHEMATICS: (Status.PASS, "the exact result is undefined, or does not fit its dtype"),
    Cause.INHERITED: (Status.PASS, "an input held a NaN or infinity already"),
    Cause.MASK: (Status.PASS, "the call was given it as a constant, as for a mask"),
}


def classify(part: Part) -> tuple[Cause, str] | None:
    """Return None for outputs that were judged, and that are rightly finite."""
    telling = [row for row in part.rows if row.status is Status.SKIP or _overflows(row)]
    first = {row.status: row for row in reversed(telling)}
    if row := first.get(Status.ERROR):
        return Cause.DEVICE, row.message
    if row := first.get(Status.SKIP):
        return Cause.UNKNOWN, row.message
    if not part.made:
        return None
    if part.given:
        return Cause.INHERITED if part.given == "tensor" else Cause.MASK, ""
    if row := first.get(Status.WARNING):
        return Cause.INTERMEDIATE if row.metrics else Cause.UNKNOWN, row.message
    if not part.rows:
        return Cause.UNKNOWN, "statistics cannot show its cause; dump with the task overflow_check"
    return Cause.MATHEMATICS, ""


def _overflows(row: Row) -> bool:
    named = any(word in row.message for word in ("NaN", "infinity", "overflows"))
    return named or (row.metrics is not None and row.metrics.non_finite_failing > 0)


class Overflows:
    """The account of `overflow-check`. It writes each call's rows as they come."""

    def __init__(self, dump: Dump, plan: Plan, setup: Setup) -> None:
        self._path = Path(setup.folder, f"overflow_check_result_{setup.stamp}.csv")
        self._writer = DirectWriter(self._path.parent)
        self._writer.append(self._path.name, tables.header(COLUMNS))
        self._dump, self._places, self._step = dump, plan.places, setup.step
        self._causes: Counter[Cause] = Counter()
        self._firsts: dict[Cause, str] = {}
        self._skips: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._finite = 0
        self._unexplained = 0

    def add(self, call: str, answers: list[TaskAnswer]) -> None:
        for answer in answers:
            name = f"{call}.{'backward' if answer.backward else 'forward'}"
            found = [(part, *verdict) for part in answer.parts if (verdict := classify(part))]
            self._finite += bool(answer.parts and not found)
            if failure := next((row.message for row in answer.rows if row.failed), None):
                self._failures[failure] += 1
            where = self._places.of(call) if found else ()
            for part, cause, message in found:
                status, meaning = _MEANINGS[cause]
                row = (name, part.origin, part.made, cause.value, status.value, message or meaning)
                self._writer.append(self._path.name, tables.encode([(*row, self._step, *where)]))
            if found:
                part, cause, message = min(found, key=lambda each: list(Cause).index(each[1]))
                self._causes[cause] += 1
                self._firsts.setdefault(cause, ", ".join(filter(None, [name, *where])))
                if cause is Cause.UNKNOWN:
                    self._skips[message] += 1
                    self._unexplained += bool(part.made)

    @property
    def answer(self) -> Answer:
        found = gaps(self._dump)
        for commonest, _ in self._failures.most_common(1):
            calls = several(self._failures.total(), "call")
            found.append(printable(f"{calls} could not be judged, most often because {commonest}"))
        if self._unexplained:
            found.append(f"the cause of {several(self._unexplained, 'overflow')} is not known")
        wrong, unknown = self._causes[Cause.DEVICE], self._causes[Cause.UNKNOWN]
        right = self._finite + self._causes.total() - wrong - unknown
        return Answer({"pass": right, "error": wrong, "skip": unknown}, {}, found)

    def summary(self, devices: set[str]) -> str:
        outcome = self.answer
        scope = " in what was checked" if self._causes[Cause.UNKNOWN] else ""
        headline = {
            Exit.FAULT: "An overflow is the device's own",
            Exit.NO_FAULT: f"No overflow{scope} is the device's own",
        }.get(outcome.status, "No overflow was traced to the device, but the check is incomplete")
        lines = ["", f"{headline} (run again on {', '.join(sorted(devices)) or 'no device'})"]
        lines.append(f"{self._finite:>10,} calls are rightly finite")
        for cause in (cause for cause in Cause if self._causes[cause]):
            lines.append(f"{self._causes[cause]:>10,} {cause.value}: {_MEANINGS[cause][1]}")
            reasons = self._skips.most_common(_MOST_LINES) if cause is Cause.UNKNOWN else []
            notes = [f"{n:,}: {why}" for why, n in reasons] or [f"first at {self._firsts[cause]}"]
            lines += [f"{'':>13}{printable(note)}" for note in notes]
        lines += [f"Incomplete: {gap}" for gap in outcome.gaps]
        return "\n".join([*lines, f"Results are in {self._path}"])
