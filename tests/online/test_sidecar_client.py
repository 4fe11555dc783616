"""The job's side of delivery, against a real sidecar."""

import os
import signal

import pytest

from probe_agent import settings
from probe_agent.online import sidecar_client
from probe_agent.online.sidecar_client import SidecarClient
from probe_proto.call import Call, Fate
from tests.support.processes import is_running, wait_for


@pytest.fixture
def opened(shared_server, tmp_path):
    """Return an client, its sidecar's id, and the name of its job."""
    options = {"server": shared_server.address, "tls_path": shared_server.tls}
    chosen = settings.resolve({**options, "job_id": tmp_path.name, "spool": tmp_path / "spool"})
    client = SidecarClient(chosen, 0, "none")
    return client, client.process.pid, tmp_path.name


def test_a_call_made_in_the_middle_of_sending_another_follows_it(opened, shared_server):
    client, _, name = opened
    put = client.put

    def interrupted(record, flags, *rest):
        def parts():
            yield record[0][:5]
            client.send(Call("none.second"))  # As a signal handler or a finalizer would.
            yield record[0][5:]

        client.put = put
        put(parts(), flags, *rest)

    client.put = interrupted
    client.send(Call("none.first"))
    client.finish()
    client.drain()
    operators = [row["Operator"] for row in shared_server.job(name).details()]
    assert operators == ["none.first", "none.second"]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGSTOP, "has not moved"), (signal.SIGKILL, "has died")]
)
def test_the_exit_does_not_depend_on_the_sidecar(opened, monkeypatch, capfd, number, cause):
    client, sidecar, _ = opened
    monkeypatch.setattr(sidecar_client, "DRAIN_SECONDS", 2)
    os.kill(sidecar, number)
    client.drain()
    (line,) = capfd.readouterr().err.splitlines()
    assert "the last calls are lost" in line and cause in line
    wait_for(lambda: not is_running(sidecar))


class Pending:
    def __init__(self, name, arrived=False):
        self.name, self.arrived, self.released = name, arrived, False

    def has_arrived(self):
        return self.arrived

    def call(self):
        return Call(self.name)

    def release(self):
        self.released = True


def test_records_wait_behind_a_pending_call_and_only_the_end_gives_it_up(
    opened, shared_server, monkeypatch
):
    client, _, name = opened
    monkeypatch.setattr(sidecar_client, "DEVICE_SECONDS", 0.1)
    first, second = Pending("none.first"), Pending("none.second", arrived=True)
    for pending in first, second, Pending("none.never"):
        client.count(Fate.TAKEN)
        client.send_later(pending, 1 << 20, room=2 << 20)
    client.count(Fate.TAKEN)
    client.send(Call("none.last"))
    client.note_gap("a gap")
    client.end_step(0)
    assert client.poll() and client.written == 0 and client.in_flight > 3 << 20
    assert not client.has_room() and not client.has_room(patience=0.01)
    first.arrived = True
    assert client.has_room() and client.poll() and first.released and second.released
    client.finish()
    client.drain()
    job = shared_server.job(name)
    assert [row["Operator"] for row in job.details()] == ["none.first", "none.second", "none.last"]
    assert job.summary["counts"]["lost"] == 1 and "a gap" in str(job.summary["gaps"])
