"""What the terminal, summary.json and the page say of a job's chips, habits and accuracy."""

import json

import torch

from probe_proto.call import Site
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.terminal import closing_summary
from probe_server.verdict import outcome
from probe_server.workers.protocol import from_json, to_json
from tests.server.page.results import written
from tests.server.replay.test_habits import A2, A5, call_on, scaled, tanh_gelu

GELU = torch.ops.aten.gelu.default


def account(folder, *calls):
    """Each call is a rank, its flags and its kernel, and has a step of its own."""
    torch.manual_seed(0)
    ledger = Ledger()
    for step, (rank, flags, kernel) in enumerate(calls):
        start = ledger.starts.setdefault(str(rank), Start(rank, "torch", finished=True))
        call = call_on(flags, GELU, kernel, torch.randn(500))
        rows = judge_and_diagnose(call, outcome.Method(), Destination(str(folder), "0"))
        ledger.add(start, call.operator, Site(step), from_json(list[outcome.Row], to_json(rows)))
    summary = ledger.summary("job")
    texts = [closing_summary(summary, folder), written(folder, summary).text]
    return ledger, json.loads(summary.to_json()), texts


def test_each_chip_is_listed_with_its_switches(tmp_path):
    switched, gelu = {**A2, "compatible_impl": "true"}, torch.nn.functional.gelu
    calls = [(1, switched, gelu), (0, switched, gelu), (2, A5, gelu), (3, {}, gelu)]
    ledger, summary, texts = account(tmp_path, *calls, (4, None, gelu))
    assert summary["chips"] == [
        {"chip": A2["chip"], "switches": {"compatible_impl": "true"}, "ranks": [0, 1], "calls": 2},
        {"chip": A5["chip"], "switches": {}, "ranks": [2], "calls": 1},
        {"chip": None, "switches": {}, "ranks": [3], "calls": 1},
    ]
    assert all("Ascend910B1, with compatible_impl=true" in text for text in texts)

    saved, restarted = json.loads(json.dumps(ledger.totals(), default=vars)), Ledger()
    restarted.resume(saved, {})
    assert restarted.summary("job").chips == ledger.summary("job").chips
    del saved["chips"]  # As an earlier release saved them.
    restarted.resume(saved, {})
    assert restarted.summary("job").chips == []


def test_a_habit_is_told_and_blames_no_device(tmp_path):
    calls = [(0, A2, tanh_gelu), (1, A5, torch.nn.functional.gelu)] * 3
    ledger, summary, texts = account(tmp_path, *calls)
    (finding,) = summary["findings"]
    assert (finding["status"], finding["habitual"], ledger.answer.status) == ("warning", 3, 0)
    assert finding["diagnosis"] is None and finding["reproducer"] is None
    assert all(finding["habit"] in text and "a healthy device does" in text for text in texts)


def test_a_finding_counts_the_calls_within_canns_bar(tmp_path):
    kernels = tanh_gelu, scaled(tanh_gelu, 1.0003), scaled(tanh_gelu, 1.03)
    _, summary, texts = account(tmp_path, *((0, A2, kernel) for kernel in kernels))
    (finding,) = summary["findings"]
    assert (finding["status"], finding["within_cann_bar"], finding["habitual"]) == ("error", 1, 1)
    assert "within CANN's published bar" in finding["message"] and finding["reproducer"]
    assert all("published bar: 1 of the 2 that fail" in text for text in texts)
