"""Each training stack is checked with no alarm, and ends with the weights that it has unchecked."""

import json
import shutil
import uuid
from functools import cache
from pathlib import Path

import pytest

from tests.support.processes import BIN, notices, run

JOB = Path(__file__).with_name("job.py")
ALONE = """
    checkpointing reentrant_checkpointing scaled_autocast accumulation two_optimizers inference
    fake_and_meta vmap second_derivative
""".split()  # noqa: SIM905
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)


@cache
def unchecked(*command):
    return json.loads(run(*command).stdout)


def check(server, command, *flags, gap=None):
    name = uuid.uuid4().hex
    process = server.launch(
        "--job-id", name, "--coverage", "all", *flags, "--", BIN / command[0], *command[1:]
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == unchecked(*command)
    summary = server.job(name).summary
    assert summary["findings"] == []
    for lines in notices(process), summary["gaps"]:
        assert [gap in line for line in lines] == [True] if gap else lines == []
    return summary, server.job(name)


@pytest.mark.parametrize("unit", ["kernel", "api"])
def test_in_one_process(shared_server, unit):
    summary, _ = check(shared_server, ("python", JOB, *ALONE), "--unit", unit)
    assert summary["counts"]["pass"] > 3000 and summary["reasons"]["skip"] == {}


@pytest.mark.parametrize("unit", ["kernel", "api"])
def test_distributed(shared_server, unit):
    command = (*TORCHRUN, JOB, "ddp", "fsdp", "dtensor")
    summary, results = check(shared_server, command, "--unit", unit)
    assert summary["reasons"]["skip"] == {}
    # A tensor-parallel layer is checked by its local half.
    assert any(r["Module"] == "0.up" and r["Shape"] == "(4, 16)" for r in results.details(1))


def test_a_distributed_dump_changes_nothing_and_is_clean(tmp_path):
    command, config = (*TORCHRUN, JOB, "ddp", "fsdp", "dtensor"), tmp_path / "config.json"
    settings = {"task": "tensor", "level": "mix", "dump_path": str(tmp_path), "rank": [1]}
    config.write_text(json.dumps(settings))
    process = run("probe-agent", "--config", config, "--", BIN / command[0], *command[1:])
    assert json.loads(process.stdout) == unchecked(*command), process.stderr
    dumps = [json.loads(path.read_text()) for path in tmp_path.glob("step*/rank1/dump.json")]
    assert len(dumps) == 9 and all(dump["complete"] for dump in dumps)

    sharded = tmp_path / "step4"
    assert run("probe", "run-ut", "-api_info", sharded, "-o", sharded).returncode == 0
    summary = json.loads((sharded / "summary.json").read_text())
    assert summary["findings"] == [] and summary["counts"]["pass"] > 100
    skips = summary["reasons"]["skip"]
    assert skips and all("distributed call" in why or "the library" in why for why in skips)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_compiled_by_inductor(shared_server):
    command = "python", JOB, "compiled"
    _, results = check(shared_server, command, "--steps", 1)
    operators = {row["Operator"] for row in results.details()}
    assert "aten.silu.default" not in operators and "aten.addcdiv_.default" in operators
    assert any(name.startswith("compiled.cpp_fused") and "silu" in name for name in operators)
