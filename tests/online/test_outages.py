"""Whatever is wrong with the server or the sidecar, the job finishes and is told once."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from probe_server.commands import certs
from tests.processes import BIN, ENVIRONMENT, children, free_port, notices, run, wait_for


def test_no_server(job, tls, tmp_path):
    flags = [
        "--server",
        f"127.0.0.1:{free_port()}",
        "--tls-path",
        tls,
        "--spool",
        tmp_path / "spool",
    ]
    ranks = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, job()]
    process = run("probe-agent", *flags, "--", *ranks)
    assert process.returncode == 0
    assert process.stdout.count(run("python", job()).stdout.strip()) == 2
    (notice,) = notices(process)
    assert "start probe-server" in notice and str(tmp_path / "spool") in notice
    manifests = [json.loads(p.read_text()) for p in tmp_path.glob("spool/*/stream.json")]
    assert sorted(manifest["hello"]["rank"] for manifest in manifests) == [0, 1]


@pytest.mark.parametrize(
    ("foreign", "cause"),
    [
        (["client.key"], "client.key is not the key"),
        (["ca.crt", "client.crt", "client.key"], "ca.crt does not accept the certificate"),
        (["+ca.crt", "client.crt", "client.key"], "refuses the certificate"),
    ],
)
def test_a_wrong_certificate(shared_server, job, tmp_path, foreign, cause):
    certs.write(tmp_path)
    folder = shutil.copytree(shared_server.tls, tmp_path / "mixed")
    for name in foreign:
        with (folder / name.lstrip("+")).open("a" if name.startswith("+") else "w") as file:
            file.write((tmp_path / name.lstrip("+")).read_text())
    flags = ["--server", shared_server.address, "--tls-path", folder, "--spool", tmp_path / "spool"]
    process = run("probe-agent", *flags, "--job-id", "stranger", "--", sys.executable, job())
    assert (process.returncode, len(process.stdout)) == (0, 65)
    assert len(process.stderr.splitlines()) == 1 and cause in process.stderr
    assert "stranger" not in shared_server.output


def test_plaintext_gets_no_call_into_a_tls_server(shared_server, job, tmp_path):
    flags = [
        "--server",
        shared_server.address,
        "--insecure",
        "--spool",
        tmp_path,
        "--job-id",
        "plain",
    ]
    (notice,) = notices(run("probe-agent", *flags, "--", sys.executable, job()))
    assert "uses TLS" in notice and "plain" not in shared_server.output


def test_a_rank_that_the_server_does_not_want(serve, job):
    process = serve("--rank-list", 3).launch("--", sys.executable, job())
    (notice,) = notices(process)
    assert process.returncode == 0 and "ranks 3 only" in notice


def start(job, flags):
    """Start a job that trains a step, and then waits for a line before it trains two more."""
    path = job("train(1)", "print(flush=True)", "input()", "train(2)", "report()")
    command = [BIN / "probe-agent", *flags, "--coverage", "all", "--", sys.executable, path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes)
    process.stdout.readline()
    return process


def test_a_server_that_starts_late_gets_everything(serve, job, tls):
    port = free_port()
    process = start(job, ["--server", f"localhost:{port}", "--tls-path", tls])
    server = serve("--rank-list", 0, port=port)
    process.communicate("\n", timeout=120)
    assert server.wait() == 0 and server.steps_of("aten.silu.default") == [0, 1, 2]


def test_a_killed_sidecar(shared_server, job):
    process = start(job, shared_server.agent_flags())
    (sidecar,) = children(process.pid)
    os.kill(sidecar, signal.SIGKILL)
    output, errors = process.communicate("\n", timeout=120)
    assert (process.returncode, output) == (0, run("python", job()).stdout)
    assert len(errors.splitlines()) == 1 and "sidecar process has died" in errors


def test_rows_are_written_while_the_job_runs_and_a_stopped_server_owns_up(serve, job, tmp_path):
    server = serve()
    process = start(job, [*server.agent_flags(), "--job-id", "../j", "--spool", tmp_path / "s"])
    wait_for(lambda: any("addcdiv" in p.read_text() for p in server.folder.glob("_j/*details*")))
    server.process.terminate()
    assert server.wait() == 3
    assert "stopped before it finished" in server.job("_j").summary["gaps"][0]
    process.kill()
    process.communicate()
