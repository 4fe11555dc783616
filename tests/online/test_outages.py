"""Whatever is wrong with the server or the sidecar, the job finishes and is told once."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from probe_server.commands import certs
from tests.support.processes import (
    BIN,
    ENVIRONMENT,
    free_port,
    is_running,
    notices,
    run,
    wait_for,
)
from tests.support.relay import Relay
from tests.support.sidecars import sidecars


def test_with_no_server_the_spool_is_checked_later(serve, job, tls, tmp_path):
    flags = [
        "--server",
        f"127.0.0.1:{free_port()}",
        "--tls-path",
        tls,
        "--spool",
        tmp_path / "spool",
    ]
    ranks = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, job()]
    process = run("probe-agent", *flags, "--coverage", "all", "--", *ranks)
    assert process.returncode == 0
    assert process.stdout.count(run("python", job()).stdout.strip()) == 2
    (notice,) = notices(process)
    assert "start probe-server" in notice and str(tmp_path / "spool") in notice
    carried = shutil.move(tmp_path / "spool", tmp_path / "carried")
    server = serve("--nfs-path", carried, "--rank-list", "0,1", own_flags=True)
    assert server.wait() == 0 and len(server.details(0)) == len(server.details(1)) > 20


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
    assert "uses TLS" in notice and "job plain" not in shared_server.output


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
    (sidecar,) = sidecars(process.pid)
    os.kill(sidecar, signal.SIGKILL)
    output, errors = process.communicate("\n", timeout=120)
    assert (process.returncode, output) == (0, run("python", job()).stdout), errors
    attached, notice = errors.splitlines()
    assert "attached to job" in attached and "sidecar process has died" in notice


def test_rows_are_written_while_the_job_runs_and_a_stopped_server_owns_up(serve, job, tmp_path):
    server = serve()
    process = start(job, [*server.agent_flags(), "--job-id", "../j", "--spool", tmp_path / "s"])
    wait_for(lambda: any("addcdiv" in p.read_text() for p in server.folder.glob("_j/*details*")))
    server.process.terminate()
    assert server.wait() == 3
    assert "stopped before it finished" in server.job("_j").summary["gaps"][0]
    process.kill()
    process.communicate()


def test_a_cut_link_and_a_killed_server_lose_and_repeat_nothing(serve, job, tls):
    first = serve("--rank-list", 0)
    relay = Relay(first.address)
    process = start(job, ["--server", relay.address, "--tls-path", tls])
    wait_for(lambda: any("silu" in p.read_text() for p in first.folder.glob("*details*")))
    relay.cut()
    first.kill()
    second = serve(after=first)
    output, _ = process.communicate("\n", timeout=120)
    relay.close()
    assert (second.wait(), output) == (0, run("python", job()).stdout)
    assert second.steps_of("aten.silu.default") == [0, 1, 2]
    for rows in second.details(), second.results():
        assert len({(next(iter(row.values())), row["Step"]) for row in rows}) == len(rows)


def test_a_killed_job_leaves_a_spool_and_no_process(job, tls, tmp_path):
    flags = ["--server", f"127.0.0.1:{free_port()}", "--tls-path", tls, "--spool", tmp_path / "s"]
    process = start(job, flags)
    (sidecar,) = sidecars(process.pid)
    process.kill()
    assert str(tmp_path / "s") in process.communicate(timeout=120)[1]
    wait_for(lambda: not is_running(sidecar))
    assert len(list(tmp_path.glob("s/rank0-*/stream.json"))) == 1


def test_a_full_spool_is_a_counted_loss(serve, job):
    server = serve("--rank-list", 0)
    flags = ["--memory-mib", 72, "--spool-mib", 0]
    path = job("train(3)", "torch.ones(9 << 20, dtype=torch.uint8)", "report()")
    process = server.launch(*flags, "--", sys.executable, path)
    assert process.returncode == 0 and process.stderr.count("calls are being lost") == 1
    assert server.wait() == 3
    assert server.summary["reasons"]["lost"] == {"the agent's spool was full": 1}


def test_ranks_deliver_through_a_shared_folder(serve, job, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    config = tmp_path / "config.json"
    link = {"nfs_path": str(shared), "host": "", "port": -1, "tls_path": "./"}
    values = {"task": "tensor", "tensor": {**link, "online_run_ut": True}}
    config.write_text(
        json.dumps({**values, "run_ut": {**link, "is_online": True, "rank_list": [0, 1]}})
    )
    first = run("probe-agent", "--config", config, "--", sys.executable, job(), env={"RANK": "0"})
    assert all(path.stat().st_mode & 0o077 == 0 for path in shared.rglob("*"))
    server = serve("--config", config, own_flags=True)
    flags = ["--nfs-path", shared, "--coverage", "all"]
    second = run("probe-agent", *flags, "--", sys.executable, job(), env={"RANK": "1"})
    assert (first.stderr, second.stderr, server.wait()) == ("", "", 0)
    assert server.details(0) == server.details(1) and not list(shared.iterdir())
    assert server.steps_of("aten.silu.default") == [0, 1, 2]


def test_a_rank_that_torchrun_starts_again_joins_the_same_results(serve, job):
    server = serve("--rank-list", 0)
    path = job("train(1)", "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'")
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    process = server.launch("--", BIN / "torchrun", *meeting, "--max-restarts", 1, path)
    assert (process.returncode, server.wait()) == (0, 3)
    assert ["raised AssertionError" in gap for gap in server.summary["gaps"]] == [True]
    assert server.steps_of("aten.silu.default") == [0, 0]
