import os
import pty
import socket
import subprocess
import sys

import pytest
from cryptography import x509

from tests.support.processes import BIN, ENVIRONMENT, Results, free_port, run


def test_demo(tmp_path):
    process = run("probe", "demo", "-o", tmp_path)
    assert process.returncode == 0 and "planted" in process.stdout
    assert Results(tmp_path).blamed == ["aten.gelu_backward.default"]
    assert "diagnosis: as if argument `approximate` were ignored" in process.stdout
    assert "\nthe fault is here\n" in process.stdout


def test_certs(tmp_path):
    assert run("probe", "certs", tmp_path, "--host", "gpu-1", "--host", "10.0.0.7").returncode == 0
    files = {path.name: path for path in tmp_path.iterdir()}
    assert sorted(files) == ["ca.crt", "client.crt", "client.key", "server.crt", "server.key"]
    assert all(files[name].stat().st_mode & 0o077 == 0 for name in ("client.key", "server.key"))
    before = files["server.crt"].read_bytes()
    extensions = x509.load_pem_x509_certificate(before).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(name.value) for name in names} == {
        "localhost",
        "127.0.0.1",
        "::1",
        "gpu-1",
        "10.0.0.7",
    }
    assert run("probe", "certs", tmp_path).returncode == 2
    assert files["server.crt"].read_bytes() == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("probe", "required"),
        ("probe certs new --host a/b", "is not a host"),
        ("probe demo -o file", "is a file"),
        ("probe-server", "--tls-path"),
        ("probe-server --tls-path nowhere", "nowhere does not exist"),
        ("probe-server --tls-path .", "ca.crt is missing"),
        ("probe-server --tls-path TLS --port 70000", "--port"),
        ("probe-server --tls-path TLS --host 127.0.0.1 --port BUSY", "already in use"),
        ("probe-server --insecure --port 0 -o file/below", "cannot write"),
        ("probe-server --insecure --rank-list 0,x", "--rank-list"),
        ("probe-server --insecure --workers 0", "--workers"),
        ("probe-server --insecure --device tpu", "--device"),
        ("probe-server --insecure --standard iso", "--standard"),
        ("probe-server --insecure --frobnicate", "--frobnicate"),
        ("probe-server --nfs-path nowhere", "nowhere is not a folder"),
        ("probe-server --insecure --port 0 --metrics-port BUSY", "free --metrics-port"),
        ("probe-server --insecure --replay-mib 4G", "--replay-mib"),
        ("probe-agent --nfs-path file -- true", "--nfs-path"),
        ("probe-agent --server localhost --insecure --memory-mib 1 -- true", "from 72"),
        ("probe-agent --tls-path TLS -- true", "--server"),
        ("probe-agent --server localhost -- true", "--insecure"),
        ("probe-agent --server localhost --tls-path TLS", "no command"),
        ("probe-agent --server localhost --tls-path TLS -- ./missing", "not a program"),
        ("probe-agent --server localhost:0 --tls-path TLS -- true", "not a port"),
        ("probe-agent --server localhost --tls-path . -- true", "ca.crt is missing"),
        ("probe-agent --server localhost --insecure --steps 2-1 -- true", "--steps"),
        ("probe-agent --server localhost --insecure --coverage most -- true", "sample, all"),
        ("probe-agent --server localhost --insecure --spool file -- true", "--spool"),
        ("probe-agent --config missing.json -- true", "missing.json"),
    ],
)
def test_refusals(command, cause, tls, tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        words = {"TLS": tls, "BUSY": busy.getsockname()[1]}
        process = run(*(words.get(word, word) for word in command.split()), cwd=tmp_path)
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (2, "") and cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_terminal_shows_progress(tmp_path):
    screen, device = pty.openpty()
    address = f"127.0.0.1:{free_port()}"
    command = [BIN / "probe-server", "--insecure", "--port", address[10:], "--rank-list", "0"]
    environment = {**ENVIRONMENT, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=device, cwd=tmp_path, env=environment, text=True
    ) as server:
        assert server.stdout.readline() == f"listening on {address}\n"
        job = [sys.executable, "-c", "import torch; torch.ones(2)"]
        run("probe-agent", "--server", address, "--insecure", "--", *job)
        assert server.wait(120) == 0
    assert b"checked: " in os.read(screen, 4096)
    assert Results(tmp_path / "probe-results").summary["counts"]["pass"] == 1
