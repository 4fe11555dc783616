"""Both ends of the socket by which `probe-agent adjust` changes the coverage of a running job.

Each sidecar listens on an abstract Unix socket, which leaves no file behind, and answers only its
own user and root. The job's own process takes no part, so nothing here can hold it up.
"""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from probe_agent import settings
from probe_agent.online import ring
from probe_proto.indices import Indices

_PREFIX = "npu-probe/1/"  # The number is the version of the messages.
_SECONDS = 5.0
_LONGEST_MESSAGE = 1 << 14
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


def serve(hello: Mapping[str, Any], shared: ring.Reader) -> None:
    """Take requests for ever, in the sidecar. Where that cannot be done, delivery goes on."""
    with contextlib.suppress(OSError), _socket() as listener:
        listener.bind(f"\0{_PREFIX}{hello['start']}")
        listener.listen()
        while True:
            peer, _ = listener.accept()
            with peer, contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                peer.settimeout(_SECONDS)
                if _user(peer) in (os.getuid(), 0):
                    request = json.loads(peer.recv(_LONGEST_MESSAGE))
                    peer.send(json.dumps(_answer(request, hello, shared)).encode())


def _answer(request: Mapping[str, Any], hello: Mapping[str, Any], shared: ring.Reader) -> Any:
    meant = request["job"] in (None, hello["job"])
    meant &= hello["rank"] in Indices.parse(request["ranks"], "ranks")
    coverage = shared.coverage
    if meant and request["changes"]:
        coverage = coverage._replace(**settings.coverage_changes(request["changes"], str))
        shared.coverage = coverage
    return {"job": hello["job"], "rank": hello["rank"], "meant": meant, **coverage._asdict()}


def ask(request: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Send `request` to each sidecar on this machine, and yield the answers."""
    sockets = Path("/proc/net/unix").read_text(errors="replace").split()
    for name in sorted({word[1:] for word in sockets if word.startswith(f"@{_PREFIX}")}):
        with contextlib.suppress(OSError, ValueError), _socket() as sidecar:
            sidecar.settimeout(_SECONDS)
            sidecar.connect(f"\0{name}")
            # Root reaches another user's job only by its name.
            if _user(sidecar) == os.getuid() or (os.getuid() == 0 and request["job"]):
                sidecar.send(json.dumps(request).encode())
                yield json.loads(sidecar.recv(_LONGEST_MESSAGE))


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _user(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
