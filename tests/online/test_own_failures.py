"""A failure of ours around the job is told once, leaves a gap, and never gives status 1."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from probe_agent import settings
from probe_agent.online import ring
from probe_agent.online.sidecar_client import SidecarClient
from probe_proto import spool
from probe_proto.call import Call, Fate, Tensor
from tests.support.processes import first_on_path, run, script, wait_for
from tests.support.relay import Relay

PLANTED = """
from probe_agent.sidecar.{0} import {1} as kind
real = kind.{2}
def planted(self, *arguments):
    if __import__("os").path.exists({3!r}):
        raise AttributeError("planted")
    return real(self, *arguments)
kind.{2} = planted
"""
LARGE = Call("none.large", args=(Tensor("uint8", (1 << 20,), (1,), bytes(1 << 20)),))


@pytest.fixture
def open_sidecar_client(tls, tmp_path):
    def start(address, **options):
        options = {"job_id": tmp_path.name, "spool": tmp_path / "spool", **options}
        return SidecarClient(
            settings.resolve({"server": address, "tls_path": tls, **options}), 0, "none"
        )

    return start


def rows_in(folder):
    return "".join(path.read_text() for path in folder.glob("*details*"))


@pytest.mark.parametrize(
    "place",
    [
        ("main", "Sidecar", "_append"),
        ("main", "FeedbackRelay", "pass_on"),
        ("dedup", "DedupEncoder", "next_upload"),
    ],
    ids=["receiving", "watching", "sending"],
)
def test_a_failure_in_the_sidecar(
    shared_server, open_sidecar_client, tmp_path, monkeypatch, capfd, place
):
    script(tmp_path, PLANTED.format(*place, str(tmp_path / "now")), "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", first_on_path(tmp_path)["PYTHONPATH"])
    client = open_sidecar_client(shared_server.address)
    client.send(Call("none.first"))
    wait_for(lambda: "none.first" in rows_in(shared_server.folder / tmp_path.name))
    (tmp_path / "now").touch()
    with pytest.raises(ring.SidecarGone):
        wait_for(lambda: not client.send(Call("none.later")))
    client.drain()
    errors = capfd.readouterr().err
    assert errors.count("Traceback") == errors.count("checking is off") == 1, errors
    assert not client.findings.read().complete
    if place[0] == "dedup":
        (folder,) = tmp_path.glob("spool/*")
        assert "are kept in" in errors and not spool.StreamFolder(folder).manifest().unfinished
    else:
        summary = shared_server.job(tmp_path.name).summary
        assert summary["answer"]["status"] == 3 and "planted" in summary["gaps"][0]


def test_a_spool_that_is_deleted_under_the_sidecar(
    shared_server, open_sidecar_client, tmp_path, capfd
):
    relay = Relay(shared_server.address)
    relay.flowing.clear()
    client = open_sidecar_client(relay.address, memory_mib=72)
    for _ in range(12):
        client.send(LARGE)
    wait_for(lambda: len(list(tmp_path.glob("spool/*/*.bytes"))) >= 4)
    shutil.rmtree(tmp_path / "spool", ignore_errors=True)
    relay.flowing.set()
    client.drain()
    relay.close()
    errors = capfd.readouterr().err
    assert "was deleted or damaged" in errors and "Traceback" not in errors


def test_a_gap_is_kept_when_the_spool_is_full(shared_server, open_sidecar_client, tmp_path):
    relay = Relay(shared_server.address)
    relay.flowing.clear()
    client = open_sidecar_client(relay.address, memory_mib=72, spool_mib=1)
    small = Call("none.small", args=(Tensor("uint8", (1 << 16,), (1,), bytes(1 << 16)),))
    for _ in range(130):
        client.send(small)
    client.note_gap("it computed in a thread")
    wait_for(lambda: client.tally()[Fate.SPOOL_FULL])
    wait_for(lambda: client.in_flight < 7.5 * 2**20)  # The sidecar has read it all.
    relay.flowing.set()
    client.finish()
    client.drain()
    relay.close()
    assert "rank 0: it computed in a thread" in shared_server.job(tmp_path.name).summary["gaps"]


@pytest.mark.parametrize("ending", ["whole", "gap", "lost call", "problem", "nothing checked"])
def test_the_agent_is_complete_just_if_the_status_is_0(
    shared_server, open_sidecar_client, tmp_path, ending
):
    client, one = open_sidecar_client(shared_server.address), Tensor("uint8", (1,), (1,), b"\1")
    operator = "none.first" if ending == "nothing checked" else "aten.abs.default"
    for _ in range(2 if ending == "lost call" else 1):
        client.count(Fate.TAKEN)
    client.send(Call(operator, args=(one,), result=one))
    if ending == "gap":
        client.note_gap("it computed in a thread")
    client.finish("the job raised" if ending == "problem" else "")
    client.drain()
    status = shared_server.job(tmp_path.name).summary["answer"]["status"]
    assert (client.findings.read().complete, status) == (
        (True, 0) if ending == "whole" else (False, 3)
    )


@pytest.mark.parametrize("function", ["probe", "server"])
def test_a_dependency_that_cannot_be_imported(tmp_path, function):
    script(tmp_path, "raise ImportError('broken')", "cryptography.py")
    name = f"probe_server.commands.entry:{function}"
    assert name in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    code = f"from probe_server.commands import entry; exit(entry.{function}())"
    process = run("python", "-c", code, env=first_on_path(tmp_path))
    assert process.returncode == 2 and "ImportError: broken" in process.stderr


def test_a_failure_in_the_launchers_watcher_leaves_the_job_alone(shared_server, tmp_path):
    code = "from probe_agent.cli import launcher; launcher._watch = None; launcher.main()"
    command = *shared_server.agent_flags(), "--", sys.executable, "-c", "exit(7)"
    process = run("python", "-c", code, *command, env={"TMPDIR": os.fspath(tmp_path)})
    assert process.returncode == 7 and process.stderr.count("Traceback") == 1
    assert "there will be no warning" in process.stderr
