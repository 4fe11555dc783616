"""The two sides on hosts with low limits, other resolvers and other authorities."""

import os
import resource
import shutil
import signal
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from probe_agent import settings
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.sidecar.tls_diagnosis import diagnose
from probe_proto import spool
from probe_proto import tls as tls_files
from probe_proto.address import parse_address
from probe_proto.call import Call, Fate, Tensor
from probe_proto.errors import CertificateError, UsageError
from tests.support.authority import Party, tls_folder
from tests.support.processes import BIN, ENVIRONMENT, free_port, run, wait_for
from tests.support.relay import Relay

# Only getaddrinfo knows this name for 127.0.0.1, as it alone knows those of LDAP or mDNS.
NAME = "0x7f000001"


def test_an_issuing_authority_and_a_name_of_the_c_librarys_outlast_a_cut_link(serve, tmp_path):
    issuer = Party("issuing", Party("root"), authority=True)
    sides = {"server": Party("server", issuer, [NAME]), "client": Party("client", issuer)}
    folder = tls_folder(
        tmp_path / "tls", [issuer], crl=issuer.revoke(Party("old", issuer)), **sides
    )
    server = serve("--tls-path", folder, "--host", NAME, "--port", 0, own_flags=True)
    relay = Relay(f"127.0.0.1:{server.address.rpartition(':')[2]}")
    address = f"{NAME}:{relay.address.rpartition(':')[2]}"
    options = {"server": address, "tls_path": folder, "job_id": "j", "spool": tmp_path / "spool"}
    client = SidecarClient(settings.resolve(options), 0, "none")
    client.send(Call("none.before"))
    wait_for(lambda: any("none.before" in p.read_text() for p in server.folder.glob("j/*details*")))
    relay.cut()
    client.send(Call("none.after"))
    client.finish()
    client.drain()
    relay.close()
    assert [row["Operator"] for row in server.job("j").details()] == ["none.before", "none.after"]
    stranger = tls_files.load(folder, "client")
    assert not diagnose(parse_address(server.address, ""), stranger, str(folder)).certain


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize(
    ("kind", "key", "in_an_authority"),
    [
        ("P-521", ec.generate_private_key(ec.SECP521R1()), True),
        ("Ed25519", ed25519.Ed25519PrivateKey.generate(), True),
        ("secp256k1", ec.generate_private_key(ec.SECP256K1()), False),
    ],
)
def test_a_key_that_grpc_cannot_use_is_named(tmp_path, side, kind, key, in_an_authority):
    root, unusual = Party("root"), Party("root", key=key)
    folder = tls_folder(tmp_path, [root], **{side: Party(side, root, key=key)})
    with pytest.raises(CertificateError, match=rf"{side}.crt has a key .*\({kind}\).* P-256"):
        tls_files.load(folder, side)
    tls_folder(tmp_path, [unusual], **{side: Party(side, unusual)})
    if in_an_authority:
        assert tls_files.load(folder, side).authorities == unusual.pem
    else:
        with pytest.raises(CertificateError, match=r"ca\.crt has a key"):
            tls_files.load(folder, side)


def test_the_spool_of_a_killed_sidecar_is_checked_as_far_as_it_goes(tls, tmp_path, capfd):
    options = {"server": f"127.0.0.1:{free_port()}", "tls_path": tls, "memory_mib": 72}
    client = SidecarClient(settings.resolve({**options, "spool": tmp_path / "spool"}), 0, "none")
    data = Tensor("uint8", (1 << 20,), (1,), bytes(1 << 20))
    for _ in range(20):
        client.count(Fate.TAKEN)
        client.send(Call("none.large", args=(data,)))
    wait_for(lambda: len(list(tmp_path.glob("spool/*/*.bytes"))) >= 12)
    os.kill(client.process.pid, signal.SIGKILL)
    client.drain()
    assert f"are kept in {tmp_path / 'spool'}" in capfd.readouterr().err

    def check(name):
        flags = "--rank-list", 0, "--rank-seconds", 1, "--workers", 1, "-o", tmp_path / name
        return run("probe-server", "--nfs-path", tmp_path / "spool", *flags)

    checked = check("whole")
    assert checked.returncode == 3 and "its sidecar was killed" in checked.stdout
    (details,) = tmp_path.glob("whole/*details*")
    assert details.read_text().count("none.large") >= 10

    (manifest,) = tmp_path.glob(f"spool/*/{spool.MANIFEST}")
    manifest.unlink()  # As the first release left it.
    refused = check("nameless")
    assert refused.returncode == 2 and "stream.json is missing" in refused.stderr


@pytest.mark.parametrize(
    ("number", "flag"),
    [(resource.RLIMIT_NOFILE, "-n"), (resource.RLIMIT_FSIZE, "-f"), (resource.RLIMIT_AS, "-v")],
)
def test_a_low_limit_in_the_job_is_named(tls, number, flag):
    chosen = settings.resolve({"server": f"127.0.0.1:{free_port()}", "tls_path": tls})
    os.close(free := os.dup(0))
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    low = {"-n": free + 1, "-f": 32 << 20, "-v": mapped + (32 << 20)}[flag]
    before = resource.getrlimit(number)
    with pytest.raises(UsageError, match=rf"cannot start: .*`ulimit {flag}` is \d+.*raise it"):
        resource.setrlimit(number, (low, before[1]))
        try:
            SidecarClient(chosen, 0, "none")
        finally:
            resource.setrlimit(number, before)


@pytest.mark.parametrize("limit", ["-n 12", "-n 17", "-f 4", "-v 400000"])
def test_a_low_limit_in_the_server_is_named(tmp_path, limit):
    server = [BIN / "probe-server", "--insecure", "--port", "0", "--workers", "1", "-o", tmp_path]
    command = [shutil.which("bash"), "-c", f'ulimit {limit}; exec "$@"', "-", *server]
    process = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=120)
    flag, value = limit.split()
    assert process.returncode == 2 and f"`ulimit {flag}` is {value}" in process.stderr
    assert "please report" not in process.stderr
