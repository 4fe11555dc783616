"""Each command under the oldest releases that are supported, and that agent with today's server."""

import json
import os
import uuid
from pathlib import Path

import pytest

from tests.npu.jobs import training
from tests.support.processes import free_port, run, script

OLD = os.environ.get("PROBE_TEST_OLD_TORCH")
pytestmark = pytest.mark.skipif(not OLD, reason="scripts/test-old-torch makes its environment")


@pytest.fixture
def run_old(tmp_path):
    """Return a function that runs a program of the old environment, away from the checkout."""

    def start(program, *arguments, status=0):
        process = run(Path(OLD) / "bin" / program, *arguments, env={"PYTHONPATH": ""}, cwd=tmp_path)
        assert process.returncode == status, process.stdout + process.stderr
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


@pytest.fixture
def dump(run_old, tmp_path):
    """Return a function that dumps a job's first step, and gives the dump's folder."""

    def start(task, *job):
        folder = tmp_path / uuid.uuid4().hex
        settings = {"task": task, "level": "mix", "dump_path": str(folder), "step": [0]}
        (config := tmp_path / "config.json").write_text(json.dumps(settings))
        run_old("probe-agent", "--config", config, "--", Path(OLD) / "bin" / "python", *job)
        return folder

    return start


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_install_has_left_the_environment_old(run_old):
    code = "import torch as t, numpy as n, google.protobuf as p\n"
    code += "print(t.__version__, n.__version__, p.__version__)"
    torch, numpy, protobuf = run_old("python", "-c", code).split()
    assert torch.startswith("2.1.") and numpy.startswith("1.") and protobuf.startswith("3.20.")
    assert run_old("python", "--version").startswith("Python 3.10.")


@pytest.mark.parametrize("name", ["transformer:float32", "transformer:autocast", "convnet:float32"])
def test_training_is_clean_and_unchanged(check, name):
    results = check(name)
    summary = results.summary
    assert (summary["findings"], summary["counts"]["lost"], summary["gaps"]) == ([], 0, [])
    assert {row["Status"] for row in results.details()} == {"pass"}, summary["reasons"]
    assert (summary["counts"]["warning"], summary["counts"]["skip"]) == (0, 0)
    backward = [row for row in results.details() if row["Operator"] == "aten.gelu_backward.default"]
    assert {row["Step"] for row in backward} == {"0", "1", "2"}
    assert all(row["API Name"].startswith("Functional.gelu.") and row["Module"] for row in backward)


def test_a_planted_fault_is_found(check):
    assert check("transformer:float32", "--cpu-fault").blamed == ["aten.gelu.default"]


# After a model, what crashed or failed in torch 2.1's replay.
MIXED = f"""
import runpy, torch
from torch.nn import functional

training = runpy.run_path({training.__file__!r})
for name, precision in ("convnet", "float32"), ("transformer", "autocast"):
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        loss = training["MODELS"][name]()("cpu", torch.float32)
    loss.backward()
x = torch.randn(3, 40, requires_grad=True)
for _ in range(10):
    torch.complex(x, x).exp().abs().sum().backward()
torch._foreach_addcdiv([x.detach()], [-3 * x.detach()], [torch.full_like(x, 3.001)])
functional.rrelu(x, training=True)
x.half().exp2()
"""


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_clean_dump_is_wholly_checked(dump, run_old, tmp_path, task):
    folder = dump(task, script(tmp_path, MIXED))
    run_old("probe", "run-ut", "-api_info", folder)
    counts = summary_in(tmp_path)["counts"]
    assert counts["pass"] == sum(counts.values()) - counts["not_computing"] > 100, counts


def test_a_dumped_fault_is_found_reproduced_and_compared(dump, run_old, tmp_path):
    job = training.__file__, "convnet:float32", "--device", "cpu", "--steps", 1
    healthy, faulty = dump("tensor", *job), dump("tensor", *job, "--cpu-fault")
    run_old("probe", "run-ut", "-api_info", faulty, status=1)
    (finding,) = summary_in(tmp_path)["findings"]
    assert finding["operator"] == "Functional.gelu"
    assert "the fault is not here" in run_old("python", finding["reproducer"])
    run_old("probe", "overflow-check", "-api_info", faulty)
    assert "Functional.gelu" in run_old("probe", "compare", "-tp", faulty, "-gp", healthy, status=1)


def test_the_server_runs_there_too(run_old):
    assert "found the planted fault" in run_old("probe", "demo")


def test_a_fleet_is_compared(run_old):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()
    doctor = "-m", "probe_agent", "doctor", "--seconds", 1
    assert "no odd device" in run_old("python", *torchrun, *doctor)
