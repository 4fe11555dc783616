"""Judges a call and, if it fails, says how it is wrong and has a reproducer written."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from probe_proto.call import Call
from probe_proto.stale_buffers import STALE_BUFFER
from probe_server.diagnosis import (
    Destination,
    cache_slots,
    digests,
    excerpts,
    graphs,
    patterns,
    quantisation,
)
from probe_server.diagnosis.reproducer import reproducer_path, write_artifacts
from probe_server.replay.graphs import carries_graph
from probe_server.replay.habits import Chip
from probe_server.replay.skip_reasons import is_out_of_memory, log_first
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Insight, Method, Row, Status, worst
from probe_server.verdict.output_verdict import Fault

# A diagnosis costs several replays, and a faulty operator can fail a million times.
_CALLS_DIAGNOSED = 16
_MOST_OPERATORS = 100_000

# It keeps the files of a failing call, and returns what the report is to say of them.
ArtifactWriter = Callable[[Destination, Call, Row, Fault | None], Insight]


def judge_and_diagnose(
    call: Call,
    method: Method,
    destination: Destination,
    on_progress: Callable[[], None] = lambda: None,
    diagnosed: Counter[Path] | None = None,
    writer: ArtifactWriter | None = write_artifacts,
) -> list[Row]:
    """Return the verdict, with an `Insight` on its first row. No failure of that can change it.

    A caller that passes the same `diagnosed` each time gets a diagnosis only for an operator's
    first faults. With no `writer`, the insight names the reproducer that the caller is to write.
    """
    faults: dict[Status, Fault] = {}
    of_excerpts: list[Fault] = []

    def note(fault: Fault) -> None:
        faults.setdefault(fault.row.status, fault)
        if call.excerpts:
            of_excerpts.append(fault)

    rows = judge(call, method, on_progress, note)
    if call.excerpts:
        excerpts.restate(call, rows, of_excerpts)
    real = excerpts.real_call(call) if call.excerpts else call
    insight = rows[0].insight = Insight(case=patterns.case_of(real))
    if (chip := Chip.of(call)) and chip.is_surely_npu:
        insight["chip"], insight["switches"] = chip.name, chip.switches
    if call.seeded:  # Its inputs are not the job's, so there is nothing to explain or to keep.
        insight["seeded"] = f"{digests.of_signature(call)} {call.runs}"
        return rows
    if call.rerun:
        for wrong in (row for row in rows if row.status is Status.ERROR):
            wrong.message = f"when the agent ran it {call.runs} more times: {wrong.message}"
    else:
        insight["inputs"] = digests.of_inputs(call)
    status = worst(row.status for row in rows)
    row = next((row for row in rows if row.status is status and not row.habit), None)
    if row is None or not status.is_fault or call.operator == STALE_BUFFER:
        return rows
    script = reproducer_path(destination, call, row)
    is_early = diagnosed is None or _count(diagnosed, destination.folder / script)
    if (fault := None if call.stray_bytes else faults.get(status)) is None:
        insight["diagnosis"] = cache_slots.of_stray_write(call) or "it writes outside its output"
    elif is_early:
        try:
            in_part = excerpts.excerpt_of(call, fault.output.record) is not None
            if not in_part and (drawn := patterns.error_map(fault)):
                insight["map"] = drawn
            if carries_graph(call):
                insight["diagnosis"] = graphs.diagnose(call, fault)
            else:
                mistake = cache_slots.diagnose(call, fault) or quantisation.diagnose(fault)
                insight["diagnosis"] = mistake or patterns.diagnose(call, fault, in_part)
        except Exception as error:
            if not is_out_of_memory(error):
                log_first(error, "A fault could not be diagnosed, and its verdict stands")
    insight.update(writer(destination, call, row, fault) if writer else {"reproducer": str(script)})
    return rows


def _count(diagnosed: Counter[Path], key: Path) -> bool:
    """Count a fault. Return whether it is among the first of its kind."""
    if len(diagnosed) >= _MOST_OPERATORS:
        diagnosed.clear()
    diagnosed[key] += 1
    return diagnosed[key] <= _CALLS_DIAGNOSED
