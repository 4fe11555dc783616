"""What the server has said of a rank's calls. The sidecar posts it, and the job may read it."""

import json
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

from probe_proto import host


@dataclass
class ServerFeedback:
    """The findings that a rank has a part in, and whether its check is complete."""

    findings: dict[str, dict[str, Any]] = field(default_factory=dict)  # By operator.
    complete: bool = False


class FindingsLog:
    """A file with no name, of one JSON line for each update."""

    def __init__(self) -> None:
        self.descriptor = host.nameless_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def read(self) -> ServerFeedback:
        feedback = ServerFeedback()
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        for line in text.split(b"\n")[:-1]:  # The last may be half written.
            update = json.loads(line)
            feedback.findings.update(update["findings"])
            feedback.complete = update["complete"]
        return feedback


def post(descriptor: int, findings: dict[str, dict[str, Any]], complete: bool = False) -> None:
    os.write(descriptor, json.dumps({"findings": findings, "complete": complete}).encode() + b"\n")
