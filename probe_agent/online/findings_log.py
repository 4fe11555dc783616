"""What the server has said of a rank's calls. The sidecar posts it, and the job may read it."""

import json
import os
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from probe_proto import host
from probe_proto.capabilities import Capabilities

_CAPABILITIES, _SUSPECTS = b"capabilities ", b"suspects "
_POLL_SECONDS = 0.05


@dataclass
class ServerFeedback:
    """The findings that a rank has a part in, and whether its check is complete."""

    findings: dict[str, dict[str, Any]] = field(default_factory=dict)  # By operator.
    complete: bool = False


class FindingsLog:
    """A file with no name, of a line for each update of findings, capabilities or suspects."""

    def __init__(self) -> None:
        self.descriptor = host.nameless_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._capabilities: Capabilities | None = None
        self._suspects: Sequence[str] = ()
        self._scanned = 0  # How far the file has been searched for those two.
        self._due = 0.0

    @property
    def capabilities(self) -> Capabilities | None:
        """What the server that is connected can judge, if it has said. Any thread may ask."""
        self._scan()
        return self._capabilities

    @property
    def suspects(self) -> Sequence[str]:
        """The operators that the server asks this rank to check harder. Any thread may ask."""
        self._scan()
        return self._suspects

    def read(self) -> ServerFeedback:
        feedback = ServerFeedback()
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        for line in text.split(b"\n")[:-1]:  # The last may be half written.
            if line.startswith((_CAPABILITIES, _SUSPECTS)):
                continue
            update = json.loads(line)
            feedback.findings.update(update["findings"])
            feedback.complete = update["complete"]
        return feedback

    def _scan(self) -> None:
        if (now := time.monotonic()) <= self._due:
            return
        self._due, start = now + _POLL_SECONDS, self._scanned
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - start, start)
        for line in text.split(b"\n")[:-1]:
            if line.startswith(_CAPABILITIES):
                said = line[len(_CAPABILITIES) :].decode()
                self._capabilities = Capabilities.from_json(said) if said else None
            elif line.startswith(_SUSPECTS):
                self._suspects = json.loads(line[len(_SUSPECTS) :])
        self._scanned = start + text.rfind(b"\n") + 1


def post(descriptor: int, findings: dict[str, dict[str, Any]], complete: bool = False) -> None:
    os.write(descriptor, json.dumps({"findings": findings, "complete": complete}).encode() + b"\n")


def post_capabilities(descriptor: int, capabilities: Capabilities | None) -> None:
    text = capabilities.to_json() if capabilities else ""
    os.write(descriptor, _CAPABILITIES + text.encode() + b"\n")


def post_suspects(descriptor: int, operators: Sequence[str]) -> None:
    os.write(descriptor, _SUSPECTS + json.dumps(list(operators)).encode() + b"\n")
