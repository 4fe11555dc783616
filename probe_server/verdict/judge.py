"""From a call to its rows."""

from collections.abc import Callable

from probe_proto.call import Call
from probe_server.replay import blocks, templates
from probe_server.replay.replay import Replay
from probe_server.verdict import large
from probe_server.verdict.examination import Examination, reason_of
from probe_server.verdict.fault import Judgement, OnFault
from probe_server.verdict.outcome import Method, Row, Status, skipped
from probe_server.verdict.overwriting import overwritten_inputs


def judge(
    call: Call,
    method: Method,
    on_progress: Callable[[], None] = lambda: None,
    on_fault: OnFault = lambda fault: None,
) -> list[Row]:
    """Return at least one row. A call that cannot be checked gets SKIP, with the reason."""
    rows: list[Row] = []

    def add(judgements: list[Judgement]) -> None:
        for row, _, fault in judgements:
            rows.append(row)
            if fault is not None:
                on_fault(fault)

    try:
        for replay in templates.replays(call):
            try:
                add(_examined(replay, method, on_progress, call.site.step))
            except Exception as error:
                rows += skipped(reason_of(error))
            add(overwritten_inputs(replay))
    except Exception as error:
        rows += skipped(reason_of(error))
    rows = rows or skipped("it has no output that can be judged")
    if call.stray_bytes:
        first = rows[0]
        cause = f"wrote outside its output: {call.stray_bytes:,} bytes beside the view changed"
        first.status, first.error_to_allowed = Status.ERROR, float("inf")
        first.message = f"{cause}; {first.message}" if first.message else cause
    return rows


def _examined(
    replay: Replay, method: Method, on_progress: Callable[[], None], step: int
) -> list[Judgement]:
    if not (grids := blocks.grids(replay)):
        return list(Examination(replay.prepared(), method, on_progress).judgements().values())

    def examine(grid: blocks.Grid, block: blocks.Block) -> dict[int, Judgement]:
        prepared = block.replay.prepared()
        return Examination(prepared, method, on_progress, grid.cut.has_witness).judgements()

    return large.judgements(grids, examine, method.call_seconds, turn=step)
