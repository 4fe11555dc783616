"""The messages between a pool and its workers. Nothing in them is pickled.

A request is `HEAD`, its options, and its record's header. The payload follows, unless it lies in
the buffer that the two processes share. A worker answers its requests in order. Each line that it
sends is a `Reply`, and then any content as JSON.
"""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import Enum, IntEnum
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from probe_server.verdict.outcome import Method

T = TypeVar("T")

# The sizes of the three parts, and the payload's place in the shared buffer, or 0 if it follows.
HEAD = struct.Struct("<IIQQ")
# The shared buffer begins with a count: so many of the worker's first requests are withdrawn.
WITHDRAWN = struct.Struct("<Q")
# The options of a request whose payload is the records of a join. Its header says why any lack.
JOIN = b"join"


class Reply(IntEnum):
    """The first byte of a worker's line."""

    READY = ord("r")
    LOST = ord("x")  # The last line, with the cause.
    REFUSED = ord("u")  # The only line, with a whole message for the user.

    # These are about the request under way.
    PROGRESS = ord("+")  # Another part of a long call is done.
    COMPUTING = ord(".")  # The process uses CPU time. So would one that is stuck in a loop.
    PARTIAL = ord(",")  # Some of the results, which stand even if the worker then crashes.

    # Each of these ends a request.
    WITHDRAWN = ord("-")
    DONE = ord("=")
    DID_NOT_FIT = ord("m")  # Done, on the CPU in place of the GPU.
    NO_KERNEL = ord("k")  # Likewise.
    DEVICE_BROKE = ord("!")  # Done, and the worker must be replaced.

    def line(self, content: bytes = b"") -> bytes:
        return b"%c%b\n" % (self, content)


class WorkerLost(Exception):
    """The worker has ended, or never began. The text is the cause."""


@dataclass(frozen=True)
class WorkerSetup:
    """The argument of a worker process."""

    handler: str  # A `RequestHandler`, as `module:Class`.
    settings: str  # JSON, for that class.
    threads: int


@dataclass(frozen=True)
class ReplaySettings:
    """The settings of the online check's handler."""

    method: Method
    memory: int
    writes_artifacts: bool = True  # A worker on another machine writes nothing of a job to disk.

    def worker(self, threads: int) -> WorkerSetup:
        handler = f"{__package__}.replay_handler:ReplayHandler"
        return WorkerSetup(handler, to_json(self).decode(), threads)


def to_json(value: object) -> bytes:
    """Encode plain data, dataclasses, named tuples and enums of strings, on one line."""
    return json.dumps(value, default=vars).encode()


def from_json(kind: type[T], data: bytes | str) -> T:
    """Undo `to_json`, by the annotations of `kind`. Raises ValueError, TypeError or KeyError."""
    value: T = (_builder(kind) or kind)(json.loads(data))  # type: ignore[arg-type, call-arg]
    return value


@cache
def _builder(kind: Any) -> Callable[[Any], Any] | None:
    """Return what makes a `kind` from parsed JSON, or None if that is one already."""
    origin = get_origin(kind)
    if origin in (list, UnionType) and (inner := _builder(get_args(kind)[0])):
        if origin is list:
            return lambda values: list(map(inner, values))
        return lambda value: None if value is None else inner(value)
    if origin or not isinstance(kind, type):
        return None
    if is_dataclass(kind):
        hints = get_type_hints(kind).items()
        nested = [(name, build) for name, hint in hints if (build := _builder(hint))]
        return lambda values: kind(**values | {name: build(values[name]) for name, build in nested})
    if issubclass(kind, tuple):
        return lambda values: kind(*values)
    return kind if issubclass(kind, Enum) else None
