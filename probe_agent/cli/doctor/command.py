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
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from probe_agent import settings
from probe_agent.cli.doctor.fleet import command as fleet
from probe_agent.cli.doctor.report import (
    Outcome,
    Record,
    Report,
    answer,
    device_lines,
    require_writable,
    say,
)
from probe_agent.settings import Settings
from probe_agent.sidecar.tls_diagnosis import diagnose
from probe_proto import command_line, tls
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

_OLDEST = {"torch": (2, 1), "grpcio": (1, 49), "protobuf": (3, 20), "cryptography": (40,)}
_CONNECT_SECONDS = 3.0
_MOST_SECONDS = 1e8
_SIDECAR_SECONDS = 25.0  # Longer than a sidecar outlives its job.


def _parser() -> argparse.ArgumentParser:
    parser = command_line.Parser(
        "probe-agent doctor",
        "Check the versions, the certificates and the way to the server, and then have a built-in "
        "set of calls on this machine's device checked. Under torchrun, or with --seconds, "
        "run the same work on every device instead, compare its bits across devices and repeats, "
        "and name the odd devices: torchrun --nproc-per-node 8 --no-python probe-agent doctor",
    )
    add = parser.add_argument
    add("--server", metavar="HOST[:PORT]", help="default: a server of its own, on this machine")
    add("--tls-path", metavar="DIR", help="folder with ca.crt, client.crt and client.key")
    add("--config", metavar="FILE", help="msprobe's config.json; flags override it")
    add("--insecure", action="store_true", help="send the calls in plaintext")
    add("--unit", metavar="kernel|api", help="check kernels (the default) or whole APIs")
    add(
        "--report",
        metavar="FILE",
        help="write what was seen as JSON, with no host name, user name, path or address in it",
    )
    add(
        "--seconds",
        metavar="N",
        help=f"for how long devices are compared (default: {fleet.SECONDS:g})",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        help="how long that comparison waits for a rank, or for one operator "
        f"(default: {fleet.TIMEOUT:g})",
    )
    return parser


def main(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    report, name = Report(), options.pop("report")
    path = None if name is None else require_writable(name)
    times = {key: options.pop(key) for key in ("seconds", "timeout")}
    times = {key: _parse_seconds(text, key) for key, text in times.items() if text is not None}
    for_server = [f"--{key.replace('_', '-')}" for key, value in options.items() if value]
    if times and for_server:
        raise UsageError(
            f"{for_server[0]} is for the check by a server, and --{min(times)} for the comparison "
            "of devices, which needs none; run the two one after the other"
        )
    if times or (fleet.is_under_torchrun() and not for_server):
        return fleet.run(path, **times)
    if fleet.is_under_torchrun():
        say("note", f"with {for_server[0]}, each rank is on its own and no devices are compared")
    try:
        status = _examine(options, report)
    except UsageError as error:
        say("PROBLEM", str(error))
        status = Exit.COULD_NOT_RUN
    if path is not None:
        report.write(path, status)
    return status


def _parse_seconds(text: str, flag: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    raise UsageError(f"--{flag} is {text!r}; give a number of seconds above 0, like 600")


def _examine(options: dict[str, Any], report: Report) -> Exit:
    found = {name: _version(name) for name in ("npu-probe", *_OLDEST, "torch-npu")}
    report.versions = {"python": platform.python_version(), **found}
    _check_versions(found)
    report.stage = "connection"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="probe-doctor-")))
        if own_server := not (options["server"] or options["config"]):
            if options["tls_path"]:
                _check_certificates(options["tls_path"])
            address = stack.enter_context(_own_server(scratch))
            options.update(server=address, insecure=True, tls_path=None)
        chosen = settings.resolve({**options, "spool": scratch / "spool"}, as_flags=True)
        report.server, report.unit = "" if own_server else chosen.server.host, chosen.unit
        if chosen.nfs_path:
            raise UsageError(
                "no verdict comes back through a shared folder; give --server, or no flag to "
                "check this machine alone"
            )
        _check_connection(chosen)
        report.stage = "exercises"
        _exercise(chosen, scratch, report)
    report.stage = "verdicts"
    lines, status = answer(report.record, report.feedback)
    for line in lines:
        say(*line)
    return status


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_versions(found: Mapping[str, str]) -> None:
    for name, oldest in _OLDEST.items():
        if _numbers(found[name]) < oldest:
            state = f"is {found[name]}" if found[name] else "is not installed"
            raise UsageError(
                f"{name} {state}; install {'.'.join(map(str, oldest))} or later for "
                f"{sys.executable}, or run the doctor in the job's own environment"
            )
    if found["torch-npu"] and _numbers(found["torch-npu"]) != _numbers(found["torch"]):
        say("note", f"torch-npu {found['torch-npu']} was not built for torch {found['torch']}")
    listed = ", ".join(f"{name} {version}" for name, version in found.items() if version)
    say("ok", f"versions: Python {platform.python_version()}, {listed}")


def _check_certificates(folder: str) -> tls.Credentials:
    credentials = tls.load(Path(folder).expanduser(), "client")
    say("ok", f"certificates: dates, chain and key in {folder}")
    return credentials


def _check_connection(chosen: Settings) -> None:
    credentials = _check_certificates(chosen.tls_path) if chosen.tls_path else None
    found = diagnose(chosen.server, credentials, chosen.tls_path)
    try:
        socket.create_connection((chosen.server.host, chosen.server.port), _CONNECT_SECONDS).close()
    except OSError:
        raise UsageError(found.text) from None
    if found.certain:
        raise UsageError(found.text)
    say("ok", f"connection: {chosen.server} answers")


@contextmanager
def _own_server(scratch: Path) -> Iterator[str]:
    """Yield its address. Only made-up tensors go to it, and only over the loopback interface."""
    command = [sys.executable, "-m", "probe_server.commands.serve", "--insecure", "--port", "0"]
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--workers", "1", "-o", "results"],
        cwd=scratch,
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},  # It has no use for torch_npu.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            line = ""
            for line in server.stdout or ():
                if line.startswith("listening on "):
                    say("note", "no --server was given, so the doctor has started one of its own")
                    yield line.split()[-1]
                    return
            raise UsageError(
                f"no server can start here ({line.strip()}); name one with --server and --tls-path"
            )
        finally:
            server.kill()


def _exercise(chosen: Settings, scratch: Path, report: Report) -> None:
    """Put what the exercises recorded into `report`, and what the server told their sidecar."""
    job = f"doctor-{platform.node()}-{chosen.launch_id}"[:200]
    everything = replace(
        chosen, ranks=Indices(), steps=Indices(), scope=(), names=(), coverage="all", job_id=job
    )
    handed = replace(everything, wants_verdicts=True).to_json()
    outcome, saved = scratch / "outcome.json", scratch / "record.json"
    python = [sys.executable, "-X", "faulthandler"]  # Or a crash would say nothing.
    status = subprocess.call(
        [*python, "-m", "probe_agent.cli.doctor.process", handed, saved],
        cwd=scratch,
        env={**os.environ, settings.OUTCOME_VARIABLE: str(outcome)},
    )
    record = report.record = Record.load(saved)
    if record.problem:
        raise UsageError(record.problem)
    for line in device_lines(record.device) if record.device else ():
        say(*line)
    # After a crash the sidecar still delivers what came before it.
    deadline = time.monotonic() + (_SIDECAR_SECONDS if status and record.runs else 0)
    while not (feedback := _read_outcome(outcome)) and time.monotonic() < deadline:
        time.sleep(0.1)
    report.feedback = feedback
    if status and not (feedback and any(run.outcome is Outcome.FAILED for run in record.runs)):
        raise UsageError(f"the built-in calls ended with status {status}; see the lines above")
    if not feedback:
        raise UsageError("the check did not run; see the agent's line above")


def _read_outcome(path: Path) -> dict[str, Any]:
    try:
        outcome: dict[str, Any] = json.loads(path.read_text())
    except (OSError, ValueError):  # It is not there, or not all there, yet.
        return {}
    return outcome
