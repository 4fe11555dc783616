"""What the job learns of its verdicts."""

import json
import uuid

from tests.support.processes import run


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


def test_a_test_suite_can_assert_on_the_findings(shared_server, tls, job, tmp_path):
    path = job(
        "import json, probe_agent",
        "library = torch.library.Library('aten', 'IMPL')",
        "library.impl('silu', lambda x: x * x.sigmoid() * 1.01, 'CPU')",
        "model = torch.nn.ModuleDict({'<script>': model})",
        "type(model).forward = lambda self, x: self['<script>'](x)",
        "for fallback in ((), 'silu'):",
        "    options = {'coverage': 'all', 'fallback': fallback, 'job_id': sys.argv[3]}",
        "    with probe_agent.Agent(*sys.argv[1:3], **options) as agent:",
        "        train(2)",
        "    print(json.dumps([agent.complete, agent.findings]))",
    )
    process = run("python", path, shared_server.address, tls, name := uuid.uuid4().hex)
    (complete, (finding,)), mended = map(json.loads, process.stdout.splitlines())
    assert complete and mended == [True, []]
    results = shared_server.job(name)
    assert finding.items() <= results.summary["findings"][0].items()
    assert (finding["count"], finding["module"]) == (2, "<script>.2")
    page = (results.folder / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>.2" not in page
