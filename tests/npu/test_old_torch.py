"""An agent under the oldest releases that it supports, and a server under this one's."""

import json
import os
import uuid
from pathlib import Path

import pytest

from tests.npu.jobs import training
from tests.processes import run

OLD = os.environ.get("PROBE_TEST_OLD_TORCH")
pytestmark = pytest.mark.skipif(not OLD, reason="scripts/test-old-torch makes its environment")


@pytest.fixture
def run_old(tmp_path):
    """Return a function that runs a program of the old environment, away from the checkout."""

    def start(program, *arguments):
        process = run(Path(OLD) / "bin" / program, *arguments, env={"PYTHONPATH": ""}, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return start


@pytest.fixture
def check(shared_server, run_old):
    """Return a function that trains with and without the agent, and compares the weights."""

    def start(*arguments):
        name, job = uuid.uuid4().hex, [training.__file__, "--device", "cpu", *arguments]
        flags = [*shared_server.agent_flags(), "--job-id", name, "--coverage", "all"]
        checked = run_old("probe-agent", *flags, "--", Path(OLD) / "bin" / "python", *job)
        assert json.loads(checked) == json.loads(run_old("python", *job))
        results = shared_server.job(name)
        print(*arguments, results.summary["counts"])
        return results

    return start


def test_the_environment_is_old(run_old):
    code = "import sys, torch, google.protobuf as p; print(torch.__version__, p.__version__)"
    torch, protobuf = run_old("python", "-c", code).split()
    assert torch.startswith("2.1.") and protobuf.startswith("3.20.")
    assert run_old("python", "--version").startswith("Python 3.10.")


@pytest.mark.parametrize("name", ["transformer:float32", "transformer:autocast", "convnet:float32"])
def test_training_is_clean_and_unchanged(check, name):
    results = check(name)
    counts = results.summary["counts"]
    assert (results.blamed, counts["lost"], results.summary["gaps"]) == ([], 0, [])
    assert counts["skip"] < 0.02 * counts["pass"], results.summary["reasons"]
    backward = [row for row in results.details() if row["Operator"] == "aten.gelu_backward.default"]
    assert {row["Step"] for row in backward} == {"0", "1", "2"}
    assert all(row["API Name"].startswith("Functional.gelu.") and row["Module"] for row in backward)


def test_a_planted_fault_is_found(check):
    assert check("transformer:float32", "--cpu-fault").blamed == ["aten.gelu.default"]
