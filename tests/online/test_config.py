"""A script and a config.json that were written for msprobe."""

import json
import sys

import pytest

from tests.support.processes import free_port, run


@pytest.fixture
def configure(tmp_path, tls):
    link = {"host": "127.0.0.1", "port": free_port(), "tls_path": str(tls), "nfs_path": ""}

    def write(tensor=(), run_ut=(), **common):
        values = {"task": "tensor", "dump_path": "./dump", "rank": [], "step": [], "level": "L1"}
        values["tensor"] = {**link, "online_run_ut": True, "scope": [], "list": [], **dict(tensor)}
        values["run_ut"] = {**link, "is_online": True, "rank_list": [0], **dict(run_ut)}
        (tmp_path / "config.json").write_text(json.dumps({**values, **common}), "utf-8-sig")
        return tmp_path / "config.json"

    return write


def test_precision_debugger(serve, configure, job):
    path = configure(
        step=["1-2"], tensor={"list": ["linear", "silu"]}, run_ut={"black_list": ["silu"]}
    )
    server = serve("--config", path, own_flags=True)
    script = job(
        "from probe_agent.pytorch import PrecisionDebugger",
        f"debugger = PrecisionDebugger(config_path='{path}')",
        "assert PrecisionDebugger() is debugger",
        "for _ in range(4):",
        "    train(1)",
        "    debugger.start(); train(2); debugger.stop()",
        "    PrecisionDebugger.step()",
    )
    process = run("python", script)
    assert (process.returncode, process.stderr, server.wait()) == (0, "", 0)
    rows = [
        (row["API name"], row["Step"], row["Backward Test Success"]) for row in server.results()
    ]
    assert rows == [(f"Functional.linear.{n}", step, "pass") for step in "12" for n in "01"]
    assert (
        server.summary["reasons"]["not_sampled"][
            "left out by the server's white_list or black_list"
        ]
        == 8
    )


def test_the_launcher_takes_the_file_and_plaintext_must_be_said(serve, configure, job):
    plain = {"tls_path": ""}
    path = configure(tensor=plain, run_ut={**plain, "white_list": ["silu"]})
    for refused in (
        run("probe-server", "--config", path),
        run("probe-agent", "--config", path, "true"),
    ):
        assert refused.returncode == 2 and "insecure" in refused.stderr
    server = serve("--config", path, "--insecure", own_flags=True)
    run("probe-agent", "--config", path, "--insecure", "--steps", 1, "--", sys.executable, job())
    assert server.wait() == 0
    assert [(row["API name"], row["Step"]) for row in server.results()] == [
        ("Functional.silu.0", "1")
    ]


def test_steps_that_never_come_are_no_success(serve, configure, job):
    path = configure(step=[9])
    server = serve("--config", path, own_flags=True)
    run("probe-agent", "--config", path, "--", sys.executable, job())
    assert server.wait() == 3 and "no call was checked" in server.output


@pytest.mark.parametrize(
    ("program", "values", "cause"),
    [
        ("probe-agent", {"step": ["6-4"]}, "step: '6-4'"),
        ("probe-agent", {"tensor": {"port": -1}}, "tensor.port"),
        ("probe-agent", {"tensor": {"scope": ["one"]}}, "takes two names"),
        ("probe-agent", {"tensor": {"list": "relu"}}, "give a list"),
        ("probe-agent", {"tensor": {"online_run_ut": False}}, '"online_run_ut": true'),
        ("probe-agent", {"task": "tenser"}, "choose from"),
        ("probe-server", {"run_ut": {"is_online": "maybe"}}, "run_ut.is_online"),
        ("probe-server", {"run_ut": {"rank_list": [-1]}}, "run_ut.rank_list"),
        ("probe-server", {"run_ut": {"white_list": ["linaer"]}}, "did you mean linear?"),
    ],
)
def test_bad_values(configure, program, values, cause):
    command = ["--", "true"] if program == "probe-agent" else []
    process = run(program, "--config", configure(**values), *command)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and cause in line and "config.json" in line
