"""What the job learns of its verdicts."""

import json


def test_the_sidecar_leaves_the_counts_and_each_operators_first_error(shared_server, job, tmp_path):
    path = job(
        "library = torch.library.Library('aten', 'IMPL')",
        "library.impl('silu', lambda x: x * x.sigmoid() * 1.01, 'CPU')",
        "train(2)",
    )
    file = tmp_path / "outcome.json"
    _, results = shared_server.check(path, env={"PROBE_AGENT_OUTCOME": str(file)})
    outcome, summary = json.loads(file.read_text()), results.summary
    assert outcome == {
        "counts": {key: summary["counts"][key] for key in ("pass", "warning", "error", "skip")},
        "errors": {"aten.silu.default": summary["findings"][0]["message"]},
        "complete": True,
    }
