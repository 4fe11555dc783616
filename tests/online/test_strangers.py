"""Who gets a call in, and what those who do not are told."""

import sys

import grpc
import pytest

from tests.support.authority import Party, tls_folder
from tests.support.processes import Server, notices, run
from tests.support.wire import Connection, deliver, negation

# The agent without a framework, which starts in a moment.
RANK = """
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.settings import Settings
from probe_proto.call import Call
import os

client = SidecarClient(Settings.from_json(os.environ["PROBE_AGENT_SETTINGS"]), 0, "none")
client.send(Call("none.call"))
client.finish()
client.drain()
"""
AUTHORITY = Party("authority")
SERVER = Party("server", AUTHORITY, ["localhost"])
GOOD, REVOKED = Party("good", AUTHORITY), Party("revoked", AUTHORITY)
EXPIRED, FOREIGN = Party("expired", AUTHORITY, until=-1), Party("foreign", OTHER := Party("other"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, crl = tmp_path_factory.mktemp("strangers"), AUTHORITY.revoke(REVOKED)
    tls = tls_folder(folder / "tls", [AUTHORITY], crl=crl, server=SERVER, client=GOOD)
    server = Server(folder / "results", tls)
    server.address = server.address.replace("127.0.0.1", "localhost")
    yield server
    server.kill()


def said(server, folder, name, env=()):
    flags = ["--server", server.address, "--tls-path", folder, "--spool", folder / "spool"]
    process = run(
        "probe-agent", *flags, "--job-id", name, "--", sys.executable, "-c", RANK, env=env
    )
    return "\n".join(line for line in notices(process) if "nothing was checked" not in line)


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        (None, "client.crt is missing"),
        (EXPIRED, "client.crt expired on"),
        (REVOKED, "client.crt was revoked on"),
        (FOREIGN, "the server's ca.crt did not issue it"),
    ],
)
def test_a_stranger_gets_no_call_in_and_learns_why(server, tmp_path, client, cause):
    tls_folder(tmp_path, [AUTHORITY, OTHER], **({"client": client} if client else {}))
    (line,) = said(server, tmp_path, "stranger").splitlines()
    assert cause in line
    own = (client.key_pem(), client.pem) if client else ()
    with pytest.raises(grpc.RpcError):  # Nor does a client that checks nothing of its own.
        deliver(server, negation(), own=own, job="stranger")
    assert "stranger" not in server.output


def test_a_revocation_ends_a_stream_that_is_open(server):
    late = Party("late", AUTHORITY)
    with Connection(server, (late.key_pem(), late.pem), job="late") as connection:
        next(connection.acks)
        (server.tls / "new").write_bytes(AUTHORITY.revoke(REVOKED, late))
        (server.tls / "new").replace(server.tls / "crl.pem")
        with pytest.raises(grpc.RpcError, match="was revoked on"):
            list(connection.acks)


def test_a_revoked_server_is_sent_nothing(server, tmp_path):
    tls_folder(tmp_path, [AUTHORITY], crl=AUTHORITY.revoke(SERVER), client=GOOD)
    assert f"the certificate of {server.address} was revoked" in said(server, tmp_path, "wary")
    assert "wary" not in server.output


def test_an_encrypted_key_and_a_list_that_names_others(server, tmp_path):
    tls_folder(tmp_path, [AUTHORITY], b"secret", AUTHORITY.revoke(REVOKED), client=GOOD)
    assert said(server, tmp_path, "locked", {"PROBE_KEY_PASSWORD": "secret"}) == ""
    assert server.job("locked").summary["counts"]["skip"] == 1


@pytest.mark.parametrize(
    ("name", "issuer"), [("My Server", None), ("127.0.0.1", None), ("gpu", AUTHORITY)]
)
def test_certificates_without_alternative_names(serve, tmp_path, name, issuer):
    theirs, ours = Party(name, issuer), Party("client", issuer)
    server = serve(tls=tls_folder(tmp_path / "server", [issuer or ours], server=theirs))
    if issuer:
        folder = tls_folder(tmp_path / "unpinned", [issuer], client=ours)
        assert "append the server's server.crt to ca.crt" in said(server, folder, "old")
    folder = tls_folder(tmp_path / "client", filter(None, [issuer, theirs]), client=ours)
    assert said(server, folder, "old") == ""
    assert server.job("old").summary["counts"]["skip"] == 1
