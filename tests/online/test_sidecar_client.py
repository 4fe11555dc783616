"""The job's side of delivery, against a real sidecar."""

import os
import signal

import pytest

from probe_agent import settings
from probe_agent.online import sidecar_client
from probe_agent.online.sidecar_client import SidecarClient
from probe_proto.call import Call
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

    def interrupted(record, flags):
        def parts():
            yield record[0][:5]
            client.send(Call("none.second"))  # As a signal handler or a finalizer would.
            yield record[0][5:]

        client.put = put
        put(parts(), flags)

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
