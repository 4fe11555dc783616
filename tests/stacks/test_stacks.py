"""Each training stack is checked with no alarm, and ends with the weights that it has unchecked."""

import json
import shutil
import uuid
from functools import cache
from pathlib import Path

import pytest

from tests.processes import BIN, notices, run

JOB = Path(__file__).with_name("job.py")
ALONE = """
    checkpointing reentrant_checkpointing scaled_autocast accumulation two_optimizers inference
    fake_and_meta vmap second_derivative
""".split()  # noqa: SIM905
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)


@cache
def unchecked(*command):
    return json.loads(run(*command).stdout)


def check(server, command, *flags):
    name = uuid.uuid4().hex
    process = server.launch(
        "--job-id", name, "--coverage", "all", *flags, "--", BIN / command[0], *command[1:]
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == unchecked(*command)
    assert notices(process) == []
    summary = server.job(name).summary
    assert summary["findings"] == summary["gaps"] == []
    return summary, server.job(name)


@pytest.mark.parametrize("unit", ["kernel", "api"])
def test_in_one_process(shared_server, unit):
    summary, _ = check(shared_server, ("python", JOB, *ALONE), "--unit", unit)
    assert summary["counts"]["pass"] > 3000 and summary["reasons"]["skip"] == {}


@pytest.mark.parametrize("unit", ["kernel", "api"])
def test_distributed(shared_server, unit):
    command = (*TORCHRUN, JOB, "ddp", "fsdp", "dtensor")
    summary, results = check(shared_server, command, "--unit", unit)
    assert summary["reasons"]["skip"]
    assert all(
        "a collective" in reason or "fsdp." in reason for reason in summary["reasons"]["skip"]
    )
    # A tensor-parallel layer is checked by its local half.
    assert any(r["Module"] == "0.up" and r["Shape"] == "(4, 16)" for r in results.details(1))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_compiled_by_inductor(shared_server):
    summary, results = check(shared_server, ("python", JOB, "compiled"), "--steps", 1)
    assert any("compiled" in reason for reason in summary["reasons"]["not_sampled"])
    operators = {row["Operator"] for row in results.details()}
    assert "aten.silu.default" not in operators and "aten.addcdiv_.default" in operators
