import getpass
import json
import platform

import pytest

from probe_agent.cli.doctor.report import Outcome, Record, Report, Run, answer
from probe_server.commands import certs
from tests.support.processes import free_port, run

FUSED = (
    *("fusion_attention", "fusion_attention_grad", "rms_norm", "rms_norm_backward", "swiglu"),
    *("swiglu_backward", "rotary_mul", "rotary_mul_backward", "apply_adam_w", "add_rms_norm"),
    *("gelu", "gelu_backward", "cross_entropy_loss", "grouped_matmul"),
)


@pytest.fixture
def doctor(shared_server, npu_environment, tmp_path):
    """Return a function that gives the status, the lines by their first word, and the report."""

    def start(chip, fault=""):
        flags = [*shared_server.agent_flags(), "--report", tmp_path / "report.json"]
        environment = {**npu_environment(chip), "CANN_FAULT": fault}
        process = run("probe-agent", "doctor", *flags, env=environment)
        lines = {}
        for line in process.stdout.splitlines():
            lines.setdefault(line.split()[0], []).append(line.split(maxsplit=1)[1])
        return process.returncode, lines, json.loads((tmp_path / "report.json").read_text())

    return start


def test_alone_it_brings_its_own_server():
    process = run("probe-agent", "doctor")
    assert process.returncode == 0, process.stdout
    assert "device: cpu" in process.stdout and "0 error, 0 skip" in process.stdout


def test_a_healthy_910b_has_only_its_habit(doctor, tmp_path):
    status, lines, report = doctor("910B")
    assert (status, lines.keys()) == (0, {"ok", "warning"}), lines
    assert any(
        "Ascend910B1, CANN 9." in line and "compatible_impl=" in line for line in lines["ok"]
    )
    assert [line.split(":")[0] for line in lines["warning"]] == list(report["warnings"])
    assert report["warnings"].keys() == {"aten.gelu.default", "aten.gelu_backward.default"}
    assert all("npu_gelu" in line for line in lines["warning"])

    assert (report["chip"], report["switches"]["compatible_impl"]) == ("Ascend910B1", "false")
    assert {exercise["outcome"] for exercise in report["exercises"]} == {"ran"}
    verdicts = [verdict for exercise in report["exercises"] for verdict in exercise["verdicts"]]
    measured = {v["operator"].split(".")[1] for v in verdicts if v["error_to_allowed"]}
    assert measured >= {"native_batch_norm", *(f"npu_{name}" for name in FUSED)}
    assert report["schemas"].keys() == {verdict["operator"] for verdict in verdicts}
    assert "Tensor input" in report["schemas"]["npu.npu_rms_norm.default"]
    text = json.dumps(report)
    assert not any(word in text for word in (str(tmp_path), "127.0.0.1", "localhost", "/tmp"))


def test_a_healthy_950_is_clean(doctor):
    status, lines, report = doctor("950")
    assert (status, lines.keys()) == (0, {"ok"}), lines
    assert report["chip"].startswith("Ascend950")


def test_it_names_the_faulty_kernels_and_the_one_that_fails(doctor):
    status, lines, report = doctor("910B", "aclnnRmsNorm,aclnnSwiGluGrad,aclnnFastGelu:crash")
    faulty = ["npu.npu_rms_norm.default", "npu.npu_swiglu_backward.default"]
    assert (status, [line.split(":")[0] for line in lines["FAULT"]]) == (1, [*faulty, "check"])
    assert sorted(report["errors"]) == faulty
    assert lines["PROBLEM"][0].startswith("npu_fast_gelu in float32"), lines


def test_a_call_that_the_server_leaves_out_is_named(serve, tmp_path):
    config = tmp_path / "config.json"
    section = {"is_online": True, "black_list": ["silu"]}
    config.write_text(json.dumps({"task": "run_ut", "run_ut": section}))
    server = serve("--config", config)
    process = run("probe-agent", "doctor", *server.agent_flags())
    assert process.returncode == 3 and process.stdout.splitlines()[-1].startswith("PROBLEM")
    assert "aten.silu.default was skipped: the server's black_list" in process.stdout


def feedback(skip=0, verdicts=()):
    counts = {"pass": 9, "warning": 0, "error": 0, "skip": skip}
    return {"counts": counts, "complete": True, "errors": {}, "warnings": {}, "verdicts": verdicts}


@pytest.mark.parametrize(
    ("outcomes", "fused", "status", "words"),
    [
        (["absent", "absent"], True, 0, "this build of torch_npu has no npu_x"),
        (["forward_only", "unsupported"], True, 0, "has no backward for npu_x"),
        (["unsupported", "unsupported"], True, 0, "cannot run npu_x in a, b: why"),
        (["ran", "unsupported"], False, 0, "cannot run npu_x in b: why"),
        (["unsupported", "unsupported"], False, 3, "cannot run npu_x in a, b: why"),
        (["ran", "failed"], True, 3, "npu_x in b failed: why"),
        (["ran", "unseen"], True, 3, "the agent saw no kernel"),
        (["failed", "not_reached"], True, 3, "were not reached"),
    ],
)
def test_what_an_exercise_that_was_not_checked_means(outcomes, fused, status, words):
    pairs = zip("ab", outcomes, strict=True)
    runs = [Run("npu_x", dtype, fused, Outcome(outcome), "why") for dtype, outcome in pairs]
    lines, exit_status = answer(Record(runs=runs), feedback())
    assert exit_status == status and any(words in line.text for line in lines)
    assert lines[-1].state == ("PROBLEM" if status else "ok") and "not checked" in lines[-1].text


SKIP = {"operator": "npu.npu_x.default", "status": "SKIP", "message": "no reference"}


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [([SKIP], "npu.npu_x.default was skipped: no reference"), ([], "does not say which")],
)
def test_a_skip_is_never_ok(verdicts, words):
    lines, status = answer(Record(), feedback(1, verdicts))
    assert status == 3 and {line.state for line in lines} == {"PROBLEM"} and words in lines[0].text


def test_the_report_keeps_the_site_out_of_a_failures_text(tmp_path):
    private = [
        *("/home/ann/x.so", "../build/a.cpp", "10.1.2.3:80", "fe80::1ff:fe23", "0x7f00deadbeef"),
        *("bench-7", platform.node(), getpass.getuser()),
    ]
    cause = f"aten::add failed, error/allowed 1.5, at {' '.join(private)}"
    record = Record(runs=[Run("x", "float32", False, Outcome.FAILED, cause)])
    Report(server="bench-7", record=record).write(tmp_path / "report.json", 3)
    (exercise,) = json.loads((tmp_path / "report.json").read_text())["exercises"]
    kept, _, rest = exercise["cause"].partition(" at ")
    assert kept == "aten::add failed, error/allowed 1.5,"
    assert set(rest.split()) == {"<path>", "<address>", "<name>"}


def test_a_report_that_cannot_be_written_is_refused_first(tmp_path):
    process = run("probe-agent", "doctor", "--report", tmp_path / "absent" / "report.json")
    assert (process.returncode, process.stdout) == (2, "") and "--report" in process.stderr


def test_it_stops_at_the_first_problem(shared_server, tls, tmp_path):
    certs.write(tmp_path)
    for flags, cause in [
        (["--server", f"127.0.0.1:{free_port()}", "--tls-path", tls], "no server answers"),
        (["--server", shared_server.address, "--tls-path", tmp_path], "does not accept"),
        (["--server", shared_server.address, "--insecure"], "uses TLS"),
    ]:
        process = run("probe-agent", "doctor", *flags, "--report", tmp_path / "report.json")
        last = process.stdout.splitlines()[-1]
        assert process.returncode == 2 and last.startswith("PROBLEM") and cause in last
        assert json.loads((tmp_path / "report.json").read_text())["stage"] == "connection"
