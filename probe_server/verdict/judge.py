"""Judges a call: each replay, in each of its documented forms, and any input that changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_server.replay import formats, habits, templates
from probe_server.replay.api.backward import BackwardReplay
from probe_server.replay.habits import Chip, Reading
from probe_server.replay.replay import GpuUse, Output, Replay
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import reason_of
from probe_server.verdict import gradients, graphs, large_calls, magnitudes, standards
from probe_server.verdict.error_scan import scan
from probe_server.verdict.outcome import HABIT, Method, Row, Status, skipped
from probe_server.verdict.output_checker import OutputChecker, describe
from probe_server.verdict.output_pair import Decision, OutputPair
from probe_server.verdict.output_verdict import Fault, OnFault, OutputVerdict


def judge(
    call: Call,
    method: Method,
    on_progress: Callable[[], None] = lambda: None,
    on_fault: OnFault = lambda fault: None,
) -> list[Row]:
    """Return at least one row. A call that cannot be checked gets SKIP, with the reason."""
    rows: list[Row] = []

    def add(verdicts: list[OutputVerdict]) -> None:
        for row, _, fault in verdicts:
            if row.within_cann_bar:
                row.message += f"; {standards.CANN_BAR_NOTE}"
            rows.append(row)
            if fault is not None:
                on_fault(fault)

    chip = Chip.of(call)
    on_npu = bool(chip and chip.is_surely_npu)
    gpu = None if method.device == "cpu" else GpuUse(torch.device(method.device))

    def check_part(part: Replay) -> dict[int, OutputVerdict]:
        return OutputChecker(part.prepared(), method, gpu, on_progress, on_npu).verdicts()

    def check(replay: Replay) -> list[OutputVerdict]:
        return large_calls.verdicts(replay, check_part, method.call_seconds, seed=call.site.step)

    def check_readings(replay: Replay) -> list[OutputVerdict]:
        def by_reference() -> list[OutputVerdict]:
            return _best_reading(habits.readings(call, replay), check)

        # A fused operator's forward is our own reference, whose derivative is not in doubt.
        if not isinstance(replay, BackwardReplay) or call.schema or call.framework:
            return by_reference()
        decide = gradients.beside_kernels if call.gradient_check else gradients.of_whole_call
        return decide(replay, by_reference)

    try:
        if is_apart := graphs.is_judged_here(call):
            add(graphs.verdicts(call, method, on_progress))
        for replay in () if is_apart else templates.replays(call):
            try:
                add(check_readings(replay))
            except Exception as error:
                rows += skipped(reason_of(error))
            add(_overwritten_inputs(replay))
    except Exception as error:
        rows += skipped(reason_of(error))
    rows = rows or skipped("it has no output that can be judged")
    rows[0].device, rows[0].rerun = _device_of(call), call.rerun
    rows[0].values = magnitudes.of_call(call, rows)
    if gpu:
        rows[0].cpu_fallbacks = gpu.cpu_fallbacks
    if call.stray_bytes:
        first = rows[0]
        cause = f"wrote outside its output: {call.stray_bytes:,} bytes beside the view changed"
        first.status, first.error_to_allowed = Status.ERROR, float("inf")
        first.habit, first.within_cann_bar = "", False
        first.message = f"{cause}; {first.message}" if first.message else cause
    return rows


def _device_of(call: Call) -> str:
    """Return the first device among the call's tensors, and the host only if all are there."""
    values = leaves([call.result, call.args, list(call.kwargs.values())])
    devices = [value.device[:40] for value in values if isinstance(value, Tensor)]
    return next((name for name in devices if name != "cpu"), "cpu" if devices else "")


def _best_reading(
    readings: Sequence[Reading], check: Callable[[Replay], list[OutputVerdict]]
) -> list[OutputVerdict]:
    """Return the verdicts of the first reading that passes, or else of the nearest one."""
    failed: list[list[OutputVerdict]] = []
    for reading in readings:
        verdicts = check(reading.replay)
        if not _failing(verdicts):
            return _warned(verdicts, failed[0], reading.warning) if reading.warning else verdicts
        failed.append(verdicts)
    return min(failed[::-1], key=_distance)


def _failing(verdicts: list[OutputVerdict]) -> list[OutputVerdict]:
    return [verdict for verdict in verdicts if verdict.row.status.is_fault]


def _distance(verdicts: list[OutputVerdict]) -> tuple[int, int, float]:
    rows = [verdict.row for verdict in _failing(verdicts)]
    severity = max(row.status.severity for row in rows)
    return severity, len(rows), max(row.error_to_allowed or 0.0 for row in rows)


def _warned(
    habitual: list[OutputVerdict], asked: list[OutputVerdict], warning: str
) -> list[OutputVerdict]:
    """An output that the habit changes keeps its figures against what the user asked for."""
    if any(verdict.row.status is Status.SKIP for verdict in habitual):
        return habitual
    changed = {fault.position: row for row, _, fault in _failing(asked) if fault}
    rows = [verdict.row for verdict in habitual]
    for position, row in changed.items():
        same = rows[position] if position is not None and position < len(rows) else None
        warned = replace(
            row,
            status=Status.WARNING,
            message=HABIT + warning,
            three_way=same.three_way if same else None,
            habit=warning,
            within_cann_bar=False,
        )
        rows = [*rows, warned] if same is None else [warned if r is same else r for r in rows]
    return [OutputVerdict(row, None, None) for row in rows]


def _overwritten_inputs(replay: Replay) -> list[OutputVerdict]:
    """Judge the inputs that changed. That needs no reference, so a skipped call shows them too."""
    found = (_check_input(replay, name, output) for name, output in replay.overwritten)
    return [verdict for verdicts in found for verdict in verdicts if verdict.fault]


def _check_input(replay: Replay, name: str, output: Output) -> list[OutputVerdict]:
    assert output.actual is not None and output.before is not None
    given = Arguments({name: output.before})
    same_shape = output.actual.shape == output.before.shape  # Or it cannot be tiled.
    copy = replace(replay, rule=Rule(), arguments=given, outputs=[output], elementwise=same_shape)
    return large_calls.verdicts(
        copy, lambda part: {0: _compare_input(replay, name, part.outputs[0])}, math.inf, seed=0
    )


def _compare_input(replay: Replay, name: str, output: Output) -> OutputVerdict:
    assert output.actual is not None
    cause, before = f"the input `{name}` was overwritten", formats.converted(output.before)
    decision, totals = Decision(Status.ERROR, torch.inf, cause), None
    if output.actual.shape == before.shape:
        pair = OutputPair(output.actual, before, output.actual.dtype)
        totals = scan(pair).totals
        if pair.right.all():  # Only the sign of a zero changed.
            row = describe(output.actual, before, Decision(Status.PASS))
            return OutputVerdict(row, totals, None)
        decision = pair.failure(Status.ERROR, torch.inf, cause, ~pair.right * 2.0)
    row = describe(output.actual, before, decision, totals)
    decision = decision._replace(pattern=f"it overwrites its input `{name}`")
    return OutputVerdict(row, totals, Fault(row, decision, replay, output, before))
