"""A worker process: it loads torch and a handler, limits itself, and answers requests."""

import contextlib
import ctypes
import gc
import mmap
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

from probe_proto.call import Buffer
from probe_proto.errors import UsageError
from probe_server.workers.protocol import (
    HEAD,
    WITHDRAWN,
    Reply,
    WorkerLost,
    WorkerSetup,
    from_json,
    to_json,
)

_PROGRESS_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1

Replies = Iterator[tuple[Reply, Sequence[object]]]


class RequestHandler(Protocol):
    """The work that a worker does. It is made from its settings and a progress callback."""

    device: str
    memory_limit: int | None  # Bytes, beyond what the process has once the handler is made.

    def handle(self, options: bytes, header: bytes, payload: Buffer) -> Replies:
        """Yield any partial results, and then the reply that ends the request."""


def main(setup: WorkerSetup, descriptor: int, buffer_descriptor: int | None = None) -> None:
    bind_to_parent()
    warnings.simplefilter("ignore")  # Operators' deprecation notices are meant for the job.
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    reported = time.monotonic()

    def report_progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            channel.sendall(Reply.PROGRESS.line())

    try:
        handler = _load(setup, report_progress)
    except Exception as error:
        reply = Reply.REFUSED if isinstance(error, UsageError) else Reply.LOST
        channel.sendall(reply.line(" ".join(_describe(error).split()).encode(errors="replace")))
        return
    shared = bytes(WITHDRAWN.size) if buffer_descriptor is None else mmap.mmap(buffer_descriptor, 0)
    source, shared_buffer = channel.makefile("rb"), memoryview(shared)

    def answer(number: int) -> None:
        request = _read_request(source, shared_buffer)
        if number < WITHDRAWN.unpack_from(shared_buffer)[0]:
            channel.sendall(Reply.WITHDRAWN.line())
            return
        for reply, results in handler.handle(*request):
            channel.sendall(reply.line(to_json(results)))

    with contextlib.suppress(ConnectionError):
        channel.sendall(Reply.READY.line(handler.device.encode()))
        for number in count():
            answer(number)


def bind_to_parent() -> None:
    """See that this process never outlives its parent, and leaves nothing behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    # A service manager signals every process at once, and the server needs its workers to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold a job's tensors.


def _load(setup: WorkerSetup, on_progress: Callable[[], None]) -> RequestHandler:
    """Make the handler, and see that a request can take down only this process."""
    with contextlib.suppress(OSError):  # If memory runs out, lose one call and not the report.
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # Importing torch makes a million objects, none of which is garbage.
    import torch

    torch.set_num_threads(setup.threads)
    torch.ones(1).numpy()  # It fails beside a NumPy that torch was not built for.
    handler: RequestHandler = resolve_name(setup.handler)(setup.settings, on_progress)
    gc.freeze()
    gc.enable()
    if handler.memory_limit is not None:
        torch.ones(1 << 20).sum()  # Threads' stacks count as data, so start them first.
        _limit_memory(handler.memory_limit)
    return handler


def _limit_memory(size: int) -> None:
    """Refuse larger allocations before a page is touched: a few bytes can ask for any size."""
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or in_use + size < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + size, ceiling))


def _describe(error: BaseException) -> str:
    """Give an error with its causes, since torch wraps the failure of a backend that it loads."""
    if isinstance(error, UsageError | WorkerLost):
        return str(error)
    cause = f", from {_describe(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {str(error)[:300]}{cause}"


def _read_request(source: BufferedReader, shared_buffer: memoryview) -> tuple[bytes, bytes, Buffer]:
    if len(head := source.read(HEAD.size)) < HEAD.size:
        raise ConnectionError
    *sizes, size, place = HEAD.unpack(head)
    options, header = map(source.read, sizes)
    payload = shared_buffer[place : place + size]
    if size and not place:
        import numpy  # It asks for huge pages, and does not clear them.

        payload = numpy.empty(size, numpy.uint8).data
        if source.readinto(payload) < size:
            raise ConnectionError
    return options, header, payload


if __name__ == "__main__":
    main(from_json(WorkerSetup, sys.argv[1]), *map(int, sys.argv[2:]))
