"""Dataclasses on their way between a pool and its workers."""

import math

from probe_server.replay.skip_reasons import CpuFallback
from probe_server.run_ut.tasks import Part, TaskAnswer
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay
from probe_server.workers.protocol import from_json, to_json


def test_nested_results_come_back_with_their_types():
    row = Row(
        Status.ERROR,
        "two\nlines",
        metrics=Metrics(max_error=math.inf),
        three_way=ThreeWay(Status.WARNING, cells={"a": 1.0}),
        insight={"case": ["float32"]},
        cpu_fallbacks=[CpuFallback.NO_KERNEL],
    )
    answers = [TaskAnswer(True, [Part("cpu", [row, Row(Status.PASS)], "nan")]), TaskAnswer(False)]
    assert b"\n" not in (line := to_json(answers))
    assert repr(from_json(list[TaskAnswer], line)) == repr(answers)
