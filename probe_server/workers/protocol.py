"""What the server and a worker say to each other. Nothing in it is pickled.

An order is `HEAD`, where to keep the call if it fails (as JSON), and the record's header. The
payload follows, unless it lies on the tray: memory that the two share. The worker answers the
orders in turn, each with one line: a `Mark`, and then the rows as JSON.
"""

from __future__ import annotations

import json
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum

from probe_server.verdict.outcome import Method

# The sizes of the three parts, and the payload's place on the tray, or 0 if it follows.
HEAD = struct.Struct("<IIQQ")
# The tray begins with a count: so many of the worker's first orders need no replay any more.
WITHDRAWN = struct.Struct("<Q")


class Mark(IntEnum):
    # These answer no order.
    PROGRESS = ord("+")  # The worker is ready, or has finished another part of a long call.
    COMPUTING = ord(".")  # Its process uses CPU time. So would one that is stuck in a loop.
    LOST = ord("x")  # Its last line, with the cause.

    WITHDRAWN = ord("-")
    ROWS = ord("=")
    # These bring rows too, of a replay that was meant for a GPU and ran on the CPU.
    DID_NOT_FIT = ord("m")
    NO_KERNEL = ord("k")
    DEVICE_BROKE = ord("!")  # The worker is of no more use.

    def line(self, content: bytes = b"") -> bytes:
        return b"%c%b\n" % (self, content)


@dataclass(frozen=True)
class Setup:
    """What a worker is told at its start."""

    method: Method
    threads: int
    memory: int
    keeps: bool = True  # Whether it can write in the server's folder.

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Setup:
        values = json.loads(text)
        return cls(**{**values, "method": Method(**values["method"])})
