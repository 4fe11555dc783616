"""The doctor's test of a fleet, under the real torchrun."""

import json
import os
import platform
import shutil
from pathlib import Path

import pytest

from tests.support.processes import BIN, run


@pytest.fixture
def doctor(tmp_path):
    """Return a function that gives the process, its lines by their first word, and the report."""
    shutil.copy(Path(__file__).with_name("fleet_faults.py"), tmp_path / "sitecustomize.py")

    def start(ranks, faults, *flags, env=(), spelling=("--no-python", BIN / "probe-agent")):
        env = {**dict(env), "RANK": "" if ranks else "0", "FAULTS": json.dumps(faults)}
        paths = [str(tmp_path), env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        loopback = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
        torchrun = "python", "-m", "torch.distributed.run", *loopback, "--local-addr", "127.0.0.1"
        command = (*torchrun, "--nproc-per-node", ranks, *spelling) if ranks else ["probe-agent"]
        flags = "--seconds", "0.1", "--report", tmp_path / "report.json", *flags
        process, lines = run(*command, "doctor", *flags, env=env), {}
        for line in process.stdout.splitlines():
            lines.setdefault(line.split()[0], []).append(line.split(maxsplit=1)[1])
        assert (tmp_path / "report.json").exists(), process.stdout + process.stderr
        return process, lines, json.loads((tmp_path / "report.json").read_text())

    return start


def odd(report):
    ranks = (entry for entry in report["ranks"] if entry["odd"])
    return {entry["rank"]: {each["operator"]: each for each in entry["odd"]} for entry in ranks}


def test_healthy_devices_pass_though_a_kernel_is_not_deterministic(doctor):
    process, lines, report = doctor(
        2, dict.fromkeys("01", ("unordered",)), spelling=("-m", "probe_agent")
    )
    assert (process.returncode, lines.keys()) == (0, {"ok", "note"}), process.stdout
    assert "2 of 2 ranks; no odd device" in lines["ok"][-1]
    assert {case.split("/")[0] for case in report["not_deterministic"]} == {"bmm"}
    assert report["complete"] and not any(entry["refused"] for entry in report["ranks"])


def test_a_constant_fault_and_one_flipped_bit_are_named(doctor):
    process, lines, report = doctor(3, {"0": ["constant"], "2": ["once"]})
    assert (process.returncode, report["exit_status"], report["odd_ranks"]) == (1, 1, [0, 2])
    constant, rare = odd(report)[0]["mm"], odd(report)[2]
    assert constant["odd_runs"] == constant["runs"]
    assert constant["evidence"] == ["majority"]  # Its own float64 has the fault too.
    assert list(rare) == ["exp"] and rare["exp"]["odd_runs"] == 1
    assert lines["FAULT"][1].startswith(f"rank 2 (host {platform.node()}, cpu) is odd in 1 of ")
    assert len(lines["FAULT"]) == 3 and "PROBLEM" not in lines


def test_ranks_that_never_come_crash_or_hang_are_named(doctor):
    faults = {"0": ["absent"], "1": ["crash"], "2": ["hang"]}
    process, lines, report = doctor(3, faults, "--timeout", "10")
    assert (report["exit_status"], report["missing_ranks"], report["odd_ranks"]) == (3, [0], [])
    crashed, hung, absent, last = lines["PROBLEM"]
    assert crashed.startswith("rank 1 ") and "crashed in silu" in crashed
    assert hung.startswith("rank 2 ") and "hung in bmm in float32" in hung
    assert absent == "nothing was heard of rank 0" and last.endswith("(exit status 3)")
    assert process.returncode and "exitcode  : 3" in process.stderr


def test_a_rank_that_is_killed_is_named_before_torchrun_ends_the_rest(doctor):
    _, lines, report = doctor(2, {"0": ["killed"]}, "--seconds", "600")
    killed, stopped, _ = lines["PROBLEM"]
    assert killed.startswith("rank 0 ") and killed.endswith("gave no result")
    assert stopped.startswith("rank 1 ") and stopped.endswith("on a signal")
    assert report["exit_status"] in (2, 3)


def test_one_device_is_compared_with_its_repeats(doctor):
    process, lines, report = doctor(0, {"0": ["once_far", "unordered"]})
    assert process.returncode == 1 and list(odd(report)[0]) == ["exp"]
    assert "bmm" in lines["PROBLEM"][0] and "cannot tell" in lines["PROBLEM"][0]


def test_repeats_or_float64_tell_which_of_two_npus_is_wrong(doctor, with_npu):
    env = {**with_npu, "ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    process, lines, report = doctor(2, {"0": ["once_on_npu"], "1": ["aclnnExp"]}, env=env)
    assert (report["exit_status"], "PROBLEM" in lines) == (1, False), process.stdout
    (rare,), (constant,) = (entry["odd"] for entry in report["ranks"])
    assert (rare["operator"], rare["odd_runs"], rare["evidence"]) == ("mul", 1, ["repeats"])
    assert (constant["operator"], constant["evidence"]) == ("exp", ["float64"])
    assert "npu:1, physical device npu:6) is odd" in lines["FAULT"][1]
    assert [entry["refused"] for entry in report["ranks"]] == [[], []]
    assert "Ascend910B1" in lines["ok"][0] and platform.node() not in json.dumps(report)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--seconds", "nan"], "--seconds is 'nan'"),
        (["--timeout", "0"], "--timeout is '0'"),
        (["--seconds", "5", "--unit", "api"], "one after the other"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    process = run("probe-agent", "doctor", *flags)
    assert process.returncode == 2 and words in process.stderr
