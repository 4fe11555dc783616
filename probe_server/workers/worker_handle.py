"""A worker's requests. The next ones reach it while it works on the first, so it never waits."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from probe_proto.call import Buffer
from probe_proto.stream import Record
from probe_server.workers.process import WorkerProcess
from probe_server.workers.protocol import HEAD, WITHDRAWN, Reply

Result = TypeVar("Result")

_LOAD_OF_A_CALL = 384 << 10  # A replay's fixed cost is about that of so many bytes.
_ALIGNMENT = 64
_SILENT_SECONDS = 4.0  # Until then, the CPU time that a worker used may be an earlier call's.


@dataclass(eq=False)
class Request(Generic[Result]):
    """A piece of work for a pool. Jobs are served in turn, and so are a job's ranks."""

    record: Record
    options: bytes = b""
    job: Hashable = None
    rank: int = 0
    on_progress: Callable[[], None] = lambda: None
    results: list[Result] = field(default_factory=list, init=False)  # Those that have come so far.
    future: "asyncio.Future[list[Result]]" = field(default_factory=asyncio.Future, init=False)

    @property
    def load(self) -> int:
        return _LOAD_OF_A_CALL + self.record.payload_size


@dataclass
class _Sent(Generic[Result]):
    request: Request[Result] | None  # None once it is withdrawn.
    load: int
    place: range | None  # Of its payload, in the shared buffer.


class WorkerHandle(Generic[Result]):
    """The pool's account of one worker. The oldest unanswered request is the one under way."""

    def __init__(self, process: WorkerProcess) -> None:
        self.process = process
        self.load = 0
        self.began = self.progressed = time.monotonic()  # Of the request under way.
        self._sent: deque[_Sent[Result]] = deque()
        self._answered = 0
        self._accepting = True  # False from a withdrawal until the next answer.
        self._unwritten: list[Buffer] = []
        self._writing: asyncio.Task[None] | None = None

    @property
    def current(self) -> Request[Result] | None:
        return self._sent[0].request if self._sent else None

    def has_room(self, request: Request[Result], most_load: int) -> bool:
        if not self._sent:
            return self.process.alive  # If it died idle, the next request is not to blame.
        return self._accepting and self.load + request.load <= most_load

    def send(self, request: Request[Result]) -> None:
        options, header, payload = request.options, request.record.header, request.record.payload
        assert payload is not None
        place = self._allocate(len(payload))
        head = HEAD.pack(len(options), len(header), len(payload), place.start if place else 0)
        self._unwritten.append(b"".join([head, options, header]))
        if self.process.shared_buffer is not None and place:
            self.process.shared_buffer[place.start : place.stop] = payload
        elif payload:
            self._unwritten.append(payload)
        if not self._sent:
            self.began = self.progressed = time.monotonic()
        request.results = []
        self._sent.append(_Sent(request, request.load, place))
        self.load += request.load
        self._writing = self._writing or asyncio.ensure_future(self._write())

    def receive(self, reply: Reply, results: list[Result]) -> Request[Result] | None:
        """Account for a line from the worker. Return the request that it ends, if any."""
        if reply is not Reply.COMPUTING:
            self.progressed = time.monotonic()
        if request := self.current:
            request.results += results
        if reply in (Reply.PROGRESS, Reply.COMPUTING, Reply.PARTIAL):
            is_long = time.monotonic() - self.began > _SILENT_SECONDS
            if request and (is_long or reply is not Reply.COMPUTING):
                request.on_progress()
            return None
        self.load -= self._sent.popleft().load
        self._answered += 1
        self.began, self._accepting = self.progressed, True
        return request

    def withdraw(self) -> list[Request[Result]]:
        """Take back the requests that wait behind the one under way."""
        self._accepting = False
        behind = list(self._sent)[1:]
        requests = [sent.request for sent in behind if sent.request]
        if requests and self.process.shared_buffer is not None:  # Or it does them in vain.
            WITHDRAWN.pack_into(self.process.shared_buffer, 0, self._answered + len(self._sent))
        for sent in behind:
            sent.request = None
        return requests

    def close(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
        self.process.close()

    def _allocate(self, size: int) -> range | None:
        """Find room in the shared buffer, which is used as a ring."""
        if self.process.shared_buffer is None or not size:
            return None
        gaps = [(_ALIGNMENT, len(self.process.shared_buffer))]
        if taken := [sent.place for sent in self._sent if sent.place]:
            first, last = taken[0].start, taken[-1].stop + -taken[-1].stop % _ALIGNMENT
            gaps = [(last, first)] if last <= first else [(_ALIGNMENT, first), (last, gaps[0][1])]
        return next((range(at, at + size) for at, end in gaps if size <= end - at), None)

    async def _write(self) -> None:
        while parts := self._unwritten:
            self._unwritten = []
            small = sum(map(len, parts)) < 1 << 16
            await self.process.write([b"".join(parts)] if small else parts)
        self._writing = None
