"""The tasks that need no server, on the simulated device."""

import json

from tests.npu.jobs import perturbed
from tests.processes import run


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
