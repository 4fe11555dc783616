"""`probe-agent doctor`: tries each thing that a check needs, and then a small real check."""

import argparse
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from probe_agent import settings
from probe_agent.settings import Settings
from probe_agent.sidecar.diagnosis import diagnose
from probe_proto import command_line, tls
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

_OLDEST = {"torch": (2, 1), "grpcio": (1, 49), "protobuf": (3, 20), "cryptography": (40,)}
_CONNECT_SECONDS = 3.0


def _parser() -> argparse.ArgumentParser:
    parser = command_line.Parser(
        "probe-agent doctor",
        "Check the versions, the certificates and the way to the server, and then have a built-in "
        "set of calls on this machine's device checked.",
    )
    add = parser.add_argument
    add("--server", metavar="HOST[:PORT]", help="default: a server of its own, on this machine")
    add("--tls-path", metavar="DIR", help="folder with ca.crt, client.crt and client.key")
    add("--config", metavar="FILE", help="msprobe's config.json; flags override it")
    add("--insecure", action="store_true", help="send the calls in plaintext")
    add("--unit", metavar="kernel|api", help="check kernels (the default) or whole APIs")
    return parser


def main(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        _check_versions()
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="probe-doctor-")))
            if not (options["server"] or options["config"]):
                if options["tls_path"]:
                    _check_certificates(options["tls_path"])
                address = stack.enter_context(_own_server(scratch))
                options.update(server=address, insecure=True, tls_path=None)
            chosen = settings.resolve({**options, "spool": scratch / "spool"}, as_flags=True)
            if chosen.nfs_path:
                raise UsageError(
                    "no verdict comes back through a shared folder; give --server, or no flag to "
                    "check this machine alone"
                )
            _check_the_way(chosen)
            return _report(_exercise(chosen, scratch))
    except UsageError as error:
        _say("PROBLEM", str(error))
        return Exit.COULD_NOT_RUN


def _say(state: str, text: str) -> None:
    print(f"{state:<8} {text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_versions() -> None:
    found = {name: _version(name) for name in ("npu-probe", *_OLDEST, "torch-npu")}
    for name, oldest in _OLDEST.items():
        if _numbers(found[name]) < oldest:
            state = f"is {found[name]}" if found[name] else "is not installed"
            raise UsageError(
                f"{name} {state}; install {'.'.join(map(str, oldest))} or later for "
                f"{sys.executable}, or run the doctor in the job's own environment"
            )
    if found["torch-npu"] and _numbers(found["torch-npu"]) != _numbers(found["torch"]):
        _say("note", f"torch-npu {found['torch-npu']} was not built for torch {found['torch']}")
    listed = ", ".join(f"{name} {version}" for name, version in found.items() if version)
    _say("ok", f"versions: Python {platform.python_version()}, {listed}")


def _check_certificates(folder: str) -> tls.Credentials:
    credentials = tls.load(Path(folder).expanduser(), "client")
    _say("ok", f"certificates: dates, chain and key in {folder}")
    return credentials


def _check_the_way(chosen: Settings) -> None:
    credentials = _check_certificates(chosen.tls_path) if chosen.tls_path else None
    found = diagnose(chosen.server, credentials, chosen.tls_path)
    try:
        socket.create_connection((chosen.server.host, chosen.server.port), _CONNECT_SECONDS).close()
    except OSError:
        raise UsageError(found.text) from None
    if found.certain:
        raise UsageError(found.text)
    _say("ok", f"connection: {chosen.server} answers")


@contextmanager
def _own_server(scratch: Path) -> Iterator[str]:
    """Yield its address. Only made-up tensors go to it, and only over the loopback interface."""
    command = [sys.executable, "-m", "probe_server.commands.serve", "--insecure", "--port", "0"]
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--workers", "1", "-o", "results"],
        cwd=scratch,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            line = ""
            for line in server.stdout or ():
                if line.startswith("listening on "):
                    _say("note", "no --server was given, so the doctor has started one of its own")
                    yield line.split()[-1]
                    return
            raise UsageError(
                f"no server can start here ({line.strip()}); name one with --server and --tls-path"
            )
        finally:
            server.kill()


def _exercise(chosen: Settings, scratch: Path) -> dict[str, Any]:
    """Return what the server told the sidecar."""
    job = f"doctor-{platform.node()}-{chosen.launch_id}"[:200]
    everything = replace(
        chosen, ranks=Indices(), steps=Indices(), scope=(), names=(), coverage="all", job_id=job
    )
    outcome = scratch / "outcome.json"
    status = subprocess.call(
        [sys.executable, "-m", "probe_agent.pytorch.exercises", everything.to_json()],
        cwd=scratch,
        env={**os.environ, settings.OUTCOME_VARIABLE: str(outcome)},
    )
    if status:
        raise UsageError(f"the built-in calls ended with status {status}; see the lines above")
    if not outcome.exists():
        raise UsageError("the check did not run; see the agent's line above")
    result: dict[str, Any] = json.loads(outcome.read_text())
    return result


def _report(outcome: dict[str, Any]) -> Exit:
    counts = outcome["counts"]
    totals = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    for operator, message in outcome["errors"].items():
        _say("FAULT", f"{operator}: {message}")
    if counts["error"]:
        _say("FAULT", f"check: {totals}. The way works, and this device has the faults above")
        return Exit.FAULT
    if not outcome["complete"] or not counts["pass"]:
        _say("PROBLEM", f"check: {totals}, and it is incomplete; see the server's output")
        return Exit.INCOMPLETE
    _say("ok", f"check: {totals}")
    return Exit.NO_FAULT
