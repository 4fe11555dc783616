"""Tells the server that the launcher's command still runs, after one of its ranks has finished.

Otherwise the server would take a script's first process for the whole job. A sidecar turns into
this once it has delivered everything, and nothing waits for it.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from probe_agent.runtime import detached, log
from probe_agent.runtime.folders import IMPORT_ROOTS
from probe_agent.settings import Settings
from probe_proto.errors import UsageError
from probe_proto.messages import PULSE_METHOD, SERVICE, message
from probe_proto.spool import PULSE_SECONDS, StreamFolder

_START = (
    "import sys; sys.path += sys.argv[1:3]; "
    "from probe_agent.sidecar.heartbeat import main; main(sys.argv[3])"
)
_WATCH_SECONDS = 0.1
_CALL_SECONDS = 5.0
_AWAITED_SECONDS = 2.0


def take_over(settings: Settings, start: str, folder: str, command: int) -> NoReturn:
    """Replace the sidecar, which frees its memory and lets the job exit."""
    try:
        arguments = json.dumps([settings.to_json(), start, folder, command])
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.execv(sys.executable, [sys.executable, "-c", _START, *IMPORT_ROOTS, arguments])
    finally:
        os._exit(0)


def main(arguments: str) -> NoReturn:
    detached.settle(keep=())
    text, start, folder, command = json.loads(arguments)
    settings = Settings.from_json(text)
    if settings.nfs_path:
        tell = partial(_tell_folder, StreamFolder(Path(settings.nfs_path, folder)))
    else:
        tell = partial(_tell_server, settings, start)
    with contextlib.suppress(OSError, UsageError):
        _follow(command, tell)
    os._exit(0)  # Closing a channel to a frozen server can hang.


def _follow(command: int, tell: Callable[[bool], bool]) -> None:
    """Follow the command to its end. `tell` returns whether the server still wants to know."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        process = detached.JobProcess(os.open(f"/proc/{command}", os.O_RDONLY | os.O_DIRECTORY))
        due, free = 0.0, time.monotonic()
        while process.runs() and os.path.isdir(os.environ[log.LAUNCH_FOLDER]):
            if not detached.may_be_awaited_by(command):
                free = time.monotonic()
            elif time.monotonic() - free > _AWAITED_SECONDS:  # Each would wait for the other.
                return
            if time.monotonic() >= due:
                due = time.monotonic() + PULSE_SECONDS
                if not tell(True):
                    return
            time.sleep(_WATCH_SECONDS)
    tell(False)


def _tell_folder(folder: StreamFolder, runs: bool) -> bool:
    with contextlib.suppress(OSError):
        folder.renew_pulse(last=not runs)
    return folder.path.exists()


def _tell_server(settings: Settings, start: str, runs: bool) -> bool:
    import grpc

    from probe_agent.sidecar import grpc_sender, tls_diagnosis
    from probe_proto import tls

    keys = tls.load(Path(settings.tls_path), "client") if settings.tls_path else None
    state = message("CommandState")(start=start, runs=runs).SerializeToString()
    try:
        with grpc_sender.open_channel(settings.server, keys, look_first=True) as channel:
            channel.unary_unary(f"/{SERVICE}/{PULSE_METHOD}")(state, timeout=_CALL_SECONDS)
    except grpc.RpcError as error:
        return error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED)
    except (OSError, tls_diagnosis.Distrusted):  # The server may be starting again.
        pass
    return True
