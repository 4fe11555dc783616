"""From a call to its rows."""

from collections.abc import Callable
from functools import partial

from probe_proto.call import Call
from probe_server.replay import blocks, habits, templates
from probe_server.replay.chip import Chip
from probe_server.replay.replay import Replay
from probe_server.verdict import cann_bar, large, readings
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
            if row.within_cann_bar:
                row.message += f"; {cann_bar.NOTE}"
            rows.append(row)
            if fault is not None:
                on_fault(fault)

    chip = Chip.of(call)
    examine = partial(
        _examined, method, on_progress, call.site.step, bool(chip and chip.is_surely_npu)
    )
    try:
        for replay in templates.replays(call):
            try:
                add(readings.best(habits.readings(call, replay), examine))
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
        first.habit, first.within_cann_bar = "", False
        first.message = f"{cause}; {first.message}" if first.message else cause
    return rows


def _examined(
    method: Method, on_progress: Callable[[], None], step: int, on_npu: bool, replay: Replay
) -> list[Judgement]:
    examination = partial(Examination, method=method, on_progress=on_progress, on_npu=on_npu)
    if not (grids := blocks.grids(replay)):
        return list(examination(replay.prepared()).judgements().values())

    def examine(grid: blocks.Grid, block: blocks.Block) -> dict[int, Judgement]:
        return examination(block.replay.prepared(), has_witness=grid.cut.has_witness).judgements()

    return large.judgements(grids, examine, method.call_seconds, turn=step)
