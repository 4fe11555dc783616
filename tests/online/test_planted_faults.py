"""Whole training jobs on a CPU with one faulty kernel, from the hook to the reproducer."""

import json
import re
import uuid

from tests.online import faulty_runs
from tests.support import decoder_job
from tests.support.faulty_kernels import FAULTS
from tests.support.processes import BIN, run

JOB = decoder_job.__file__
# How each fault's diagnosis begins.
DIAGNOSES = {
    "too_small": "0.04% too small throughout",
    "last_row": "only the last row",
    "last_column": "only the last column",
    "one_element": "a single element is wrong",
    "flipped_bit": "one flipped bit (bit 23)",
    "in_bfloat16": "as if computed in bfloat16",
    "wrong_derivative": None,
    "lost_sums": None,
    "lost_write": "the output was never written",
    "dense_read": "as if a strided input were read as contiguous",
    "value_ignored": "as if argument `value` were ignored",
    "input_as_scratch": "it overwrites its input `self`",
    "one_nan": "one element is NaN",
    "zeros": "the output is all zeros",
}


def outcome(process):
    (line,) = (line for line in process.stdout.splitlines() if '"weights"' in line)
    return json.JSONDecoder().raw_decode(line[line.index("{") :])[0]


def test_one_faulty_rank_of_three(serve):
    job = ["--standalone", "--nproc-per-node", 3, JOB, "--recompute"]
    job += ["--fault", "wrong_derivative", "--fault-rank", 2]
    server = serve("--rank-list", "0,2")
    checked = server.launch("--ranks", "0,2", "--steps", "1-2", "--", BIN / "torchrun", *job)
    assert (checked.returncode, server.wait()) == (0, 1)
    assert outcome(checked)["weights"] == outcome(run("torchrun", *job))["weights"]

    alarms = [row for row in server.details(2) if row["Status"] in ("error", "warning")]
    assert {row["Operator"] for row in alarms} == {"aten.silu_backward.default"}
    assert all(".mlp" in r["Module"] and r["Source"].startswith("decoder_job.py:") for r in alarms)
    assert {row["Status"] for row in server.details(0)} <= {"pass", "SKIP"}
    assert {row["Step"] for row in server.details(0)} <= {"1", "2"}
    assert not list(server.folder.glob("*rank1*"))
    assert "error: aten.silu_backward.default" in server.output
    assert "diagnosis: only on rank 2, where the same kernel passes elsewhere" in server.output


def test_each_fault_blames_its_operator_alone(shared_server, subtests):
    job, scripts = uuid.uuid4().hex, {}
    process = run(
        "python", faulty_runs.__file__, "check", shared_server.address, shared_server.tls, job
    )
    assert process.returncode == 0, process.stderr
    said = dict(re.findall(r"planting (\w+)\n(.*?)(?=planting |\Z)", process.stderr, re.DOTALL))
    for name, fault in FAULTS.items():
        with subtests.test(name):
            results, operator = shared_server.job(f"{job}-{name}"), str(fault.operator)
            (finding,) = results.summary["findings"]
            scripts[name] = str(shared_server.folder / finding["reproducer"])
            assert (finding["operator"], finding["status"]) == (operator, "error")
            diagnosis, expected = finding["diagnosis"], DIAGNOSES[name]
            assert diagnosis.startswith(expected) if expected else not diagnosis
            assert said[name].count(f"error in {operator} (step ") == 1
            assert operator in (results.folder / "report.html").read_text()
    process = run("python", faulty_runs.__file__, "reproduce", json.dumps(scripts))
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == {name: [0, 1] for name in FAULTS}


def test_a_fallback_brings_the_loss_back():
    job = [JOB, "--fault", "lost_write"]
    mended = run("probe-agent", "--fallback", "aten.lerp_", "--", BIN / "python", *job)
    healthy, faulty = decoder_job.train(3), decoder_job.train(3, fault="lost_write")
    assert outcome(mended)["losses"] == healthy["losses"] != faulty["losses"]
