"""The tasks that need no server, on the simulated device."""

import json

from tests.npu.jobs import perturbed, training
from tests.processes import BIN, run


def test_the_free_benchmark_finds_only_the_faults_and_changes_nothing(with_npu, tmp_path):
    process = run("python", "-m", perturbed.__name__, tmp_path, env=with_npu)
    assert process.returncode == 0, process.stderr
    cases = json.loads(process.stdout)
    assert {name: case["names"] for name, case in cases.items() if case["names"]} == {
        "faulty": ["Functional.gelu.0.forward"],
        "faulty, backward": ["Functional.gelu.0.backward"],
    }
    for case in cases.values():
        assert case["unchanged"] and not case["problem"] and case["counts"]["consistent"] > 5


def test_a_dump_under_autocast_is_clean(with_npu, tmp_path):
    settings = {"task": "tensor", "level": "mix", "dump_path": str(tmp_path), "step": [1]}
    (config := tmp_path / "config.json").write_text(json.dumps(settings))
    job = BIN / "python", training.__file__, "llama:autocast", "--steps", 2
    assert run("probe-agent", "--config", config, "--", *job, env=with_npu).returncode == 0
    process = run("probe", "run-ut", "-api_info", tmp_path, "-o", tmp_path, env=with_npu)
    counts = json.loads((tmp_path / "summary.json").read_text())["counts"]
    assert counts["pass"] == sum(counts.values()) > 80, process.stdout
