"""Which job a stream belongs to, and when that job is over."""

import json
import os
import signal
import sys
import uuid
from contextlib import ExitStack

import grpc
import pytest

from probe_proto import stream
from probe_proto.messages import PULSE_METHOD, SERVICE, message
from tests.support import processes
from tests.support.processes import wait_for
from tests.support.wire import Connection, channel, deliver, ending

GOES_ON = b"".join(stream.end({"taken": 1}, command_goes_on=True))


def pulse(server, start, runs):
    with channel(server) as opened:
        state = message("CommandState")(start=start, runs=runs).SerializeToString()
        opened.unary_unary(f"/{SERVICE}/{PULSE_METHOD}")(state, timeout=60)


def end_command(server, start):
    with pytest.raises(grpc.RpcError, match="does not wait"):
        pulse(server, start, runs=False)


def test_two_launches_with_one_id_and_rank_are_two_jobs(shared_server, call):
    name = uuid.uuid4().hex
    run = {"job": name, "job_is_shared": True, "world_size": 2, "rank_is_exclusive": True}
    with ExitStack() as stack:
        connections = {}
        for launch in "ab":
            connection = stack.enter_context(Connection(shared_server, launch=launch, **run))
            next(connection.acks)
            connections[launch] = connection
        for calls, (launch, connection) in enumerate(connections.items(), 1):
            data = call * calls + ending(calls)
            deliver(shared_server, data, launch=launch, rank=1, **run)
            connection.send(data)
            connection.finish(len(data))
    for folder, calls in (name, 2), (f"{name}.2", 4):
        summary = shared_server.job(folder).summary
        assert (summary["counts"]["pass"], summary["gaps"]) == (calls, [])


@pytest.mark.parametrize("told", ["in its Hello", "later"])
def test_a_rank_that_never_comes_is_missed(shared_server, call, told):
    name, (early, late) = uuid.uuid4().hex, (0, 2) if told == "later" else (2, 0)
    deliver(shared_server, call + ending(1, world_size=late), job=name, world_size=early)
    assert shared_server.job(name).summary["gaps"] == ["rank 1 never connected"]


def test_a_stream_from_before_the_rendezvous_may_come_last(shared_server, call):
    launch, met = uuid.uuid4().hex, uuid.uuid4().hex
    deliver(shared_server, call + ending(1), job=met, job_is_shared=True, launch=launch)
    deliver(shared_server, call + ending(1), job=launch, job_is_shared=False, launch=launch)
    wait_for(lambda: shared_server.job(met).summary["counts"]["pass"] == 2, 20)
    assert not (shared_server.folder / launch).exists()


def test_a_commands_processes_are_one_job_and_its_runs_are_not(shared_server, call):
    made, first, second = (uuid.uuid4().hex for _ in range(3))
    deliver(shared_server, call + GOES_ON, job=made, launch=made, start=made)
    pulse(shared_server, made, runs=True)
    for name in first, second:
        deliver(shared_server, call + ending(1), job=name, job_is_shared=True, launch=made)
    assert [shared_server.job(name).summary["counts"]["pass"] for name in (made, second)] == [2, 1]
    end_command(shared_server, made)


def test_a_reused_folder_and_a_wait_are_never_green(serve, call, tmp_path):
    (folder := tmp_path / "results0").mkdir()
    for name in "summary.json", "report.html":
        (folder / name).write_text("all clear")
    server = serve("--rank-list", "0-1")
    assert "ranks 0-1 never connected" in (folder / "report.html").read_text().lower()
    deliver(server, call + GOES_ON, start="first", launch="a")
    assert [path.read_text() for path in folder.glob("*_before_*")] == ["all clear"] * 2
    wait_for(lambda: (folder / "summary.json").exists() and server.summary["counts"]["pass"])
    assert "rank 1 never connected" in server.summary["gaps"]
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 3

    server = serve(after=server)
    pulse(server, "first", runs=True)
    deliver(server, call + ending(1), rank=1, launch="a")
    wait_for(lambda: "waiting for the job's command" in server.output)
    assert server.summary["answer"]["status"] == 3
    end_command(server, "first")
    assert server.wait() == 0


def test_a_chinese_job_id_under_an_ascii_locale(serve, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}.items():
        monkeypatch.setitem(processes.ENVIRONMENT, name, value)
    server, job = serve(), "import torch; torch.ones(1).sin()"
    for _ in "folder", "folder.2":
        process = server.launch("--job-id", "训练", "--", sys.executable, "-c", job)
        assert (process.returncode, process.stderr) == (0, "")
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 0, server.output
    path = os.fsencode(server.folder) + "/训练.2/summary.json".encode()
    with open(path, encoding="utf-8") as file:
        assert json.load(file)["job"] == "训练"
