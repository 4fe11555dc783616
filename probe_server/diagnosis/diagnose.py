"""Judges a call, and looks into it if it fails."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from probe_proto.call import Call
from probe_server.diagnosis import patterns
from probe_server.diagnosis.patterns import case_of, diagnose
from probe_server.diagnosis.reproducer import ArtifactWriter
from probe_server.diagnosis.saved_call import NotKept
from probe_server.replay.habits import Chip
from probe_server.verdict.fault import Fault
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Insight, Method, Row, Status, worst

# A diagnosis costs several replays, and a faulty operator can fail a million times.
_CALLS_DIAGNOSED = 16
_MOST_OPERATORS = 100_000


class Diagnoser:
    def __init__(self, method: Method, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._method = method
        self._diagnosed: Counter[Path] = Counter()

    def rows(self, call: Call, keeping: ArtifactWriter) -> list[Row]:
        """Return the verdict, which nothing that goes wrong in the inquiry can change."""
        faults: dict[Status, Fault] = {}

        def note(fault: Fault) -> None:
            faults.setdefault(fault.row.status, fault)

        rows = judge(call, self._method, self._on_progress, note)
        insight = rows[0].insight = Insight(case=case_of(call))
        if (chip := Chip.of(call)) and chip.is_surely_npu:
            insight["chip"], insight["switches"] = chip.name, chip.switches
        status = worst(row.status for row in rows)
        row = next((row for row in rows if row.status is status and not row.habit), None)
        if row is not None and status in (Status.WARNING, Status.ERROR):
            fault = None if call.stray_bytes else faults.get(status)
            self._explain(call, row, fault, keeping, insight)
            _keep(call, row, fault, keeping, insight)
        return rows

    def _explain(
        self, call: Call, row: Row, fault: Fault | None, keeping: ArtifactWriter, insight: Insight
    ) -> None:
        if len(self._diagnosed) >= _MOST_OPERATORS:
            self._diagnosed.clear()
        self._diagnosed[key := keeping.folder / keeping.reproducer_for(call, row)] += 1
        if fault is None:
            insight["diagnosis"] = "it writes outside its output"
        elif self._diagnosed[key] <= _CALLS_DIAGNOSED:
            with suppress(Exception):  # Such as a lack of memory. There is then none to give.
                if drawn := patterns.error_map(fault):
                    insight["map"] = drawn
                insight["diagnosis"] = diagnose(call, fault)


def _keep(
    call: Call, row: Row, fault: Fault | None, keeping: ArtifactWriter, insight: Insight
) -> None:
    script = keeping.reproducer_for(call, row)
    try:
        if not Path(keeping.folder, script).exists():
            keeping.write_reproducer(call, row, fault)
        insight["reproducer"] = str(script)
    except Exception as error:
        insight["no_reproducer"] = _reason(error)
    try:
        if keeping.error_data:
            keeping.write_error_data(call)
    except Exception as error:
        insight["unsaved"] = _reason(error)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotKept) else f"saving it failed: {error!r}"[:200]
