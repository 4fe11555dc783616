"""Inputs that a call changed. They need no reference, so a skipped call shows them too."""

import math
from dataclasses import replace

import torch

from probe_server.replay import blocks, formats
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.verdict import large
from probe_server.verdict.comparison import Comparison, Decision
from probe_server.verdict.examination import describe
from probe_server.verdict.fault import Fault, Judgement
from probe_server.verdict.outcome import Status
from probe_server.verdict.survey import survey


def overwritten_inputs(replay: Replay) -> list[Judgement]:
    found = [one for name, output in replay.overwritten for one in _judge(replay, name, output)]
    return [judgement for judgement in found if judgement.fault]


def _judge(replay: Replay, name: str, output: Output) -> list[Judgement]:
    assert output.actual is not None and output.before is not None
    given = Arguments({name: output.before})
    copy = replace(replay, rule=Rule(), arguments=given, outputs=[output], elementwise=True)
    if output.actual.shape != output.before.shape or not (grids := blocks.grids(copy)):
        return [_compare(replay, name, output)]
    return large.judgements(
        grids, lambda _, block: {0: _compare(replay, name, block.replay.outputs[0])}, math.inf, 0
    )


def _compare(replay: Replay, name: str, output: Output) -> Judgement:
    assert output.actual is not None
    cause, before = f"the input `{name}` was overwritten", formats.converted(output.before)
    decision, totals = Decision(Status.ERROR, torch.inf, cause), None
    if output.actual.shape == before.shape:
        comparison = Comparison(output.actual, before, output.actual.dtype)
        totals = survey(comparison).totals
        if comparison.right.all():  # Only the sign of a zero changed.
            return Judgement(describe(output.actual, before, Decision(Status.PASS)), totals, None)
        decision = comparison.failure(Status.ERROR, torch.inf, cause, ~comparison.right * 2.0)
    row = describe(output.actual, before, decision, totals)
    decision = decision._replace(pattern=f"it overwrites its input `{name}`")
    return Judgement(row, totals, Fault(row, decision, replay, output, before))
