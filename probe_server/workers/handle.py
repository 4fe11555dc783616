"""One worker's calls. The next ones reach it while it replays the first, so it never waits."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from probe_proto.call import Buffer
from probe_proto.stream import Record
from probe_server.verdict.outcome import Row
from probe_server.workers.process import Process
from probe_server.workers.protocol import HEAD, WITHDRAWN, Mark

# What a busy worker may hold. More would leave it with a backlog when the others have none.
_MOST_LOAD = 10 << 20
_LOAD_OF_A_CALL = 384 << 10  # A replay's fixed cost is about that of so many bytes.
_ALIGNMENT = 64
_SILENT_SECONDS = 4.0  # Until then, the CPU time that a worker used may be an earlier call's.


@dataclass(eq=False)
class Task:
    job: Hashable
    rank: int
    record: Record
    keeping: bytes
    on_progress: Callable[[], None]
    rows: "asyncio.Future[list[Row]]"

    @property
    def load(self) -> int:
        return _LOAD_OF_A_CALL + self.record.payload_size


@dataclass
class _Order:
    task: Task | None  # None once it is withdrawn.
    load: int
    on_tray: range | None


class WorkerHandle:
    """The worker answers in order, so the oldest call without an answer is the one under way."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.load = 0
        self._orders: deque[_Order] = deque()
        self._answered = 0
        self._shut = False  # To more calls, until the one under way is answered.
        self._unwritten: list[Buffer] = []
        self._writing: asyncio.Task[None] | None = None
        self.began = self.progressed = time.monotonic()  # Of the call under way.

    @property
    def current(self) -> Task | None:
        return self._orders[0].task if self._orders else None

    def has_room(self, task: Task) -> bool:
        if not self._orders:
            return self.process.alive  # If it died idle, the next call is not to blame.
        return not self._shut and self.load + task.load <= _MOST_LOAD

    def give(self, task: Task) -> None:
        header, payload, tray = task.record.header, task.record.payload, self.process.tray
        assert payload is not None
        place = self._place(len(payload))
        head = HEAD.pack(len(task.keeping), len(header), len(payload), place.start if place else 0)
        self._unwritten.append(b"".join([head, task.keeping, header]))
        if tray is not None and place:
            tray[place.start : place.stop] = payload
        elif payload:
            self._unwritten.append(payload)
        if not self._orders:
            self.began = self.progressed = time.monotonic()
        self._orders.append(_Order(task, task.load, place))
        self.load += task.load
        self._writing = self._writing or asyncio.ensure_future(self._write())

    def hear(self, mark: Mark) -> Task | None:
        """Take note of a line from the worker. Return the call that it answers, if any."""
        if mark is not Mark.COMPUTING:
            self.progressed = time.monotonic()
        if mark in (Mark.PROGRESS, Mark.COMPUTING):
            telling = mark is Mark.PROGRESS or time.monotonic() - self.began > _SILENT_SECONDS
            if telling and (task := self.current):
                task.on_progress()
            return None
        order = self._orders.popleft()
        self._answered += 1
        self.load -= order.load
        self.began, self._shut = self.progressed, False
        return order.task

    def withdraw(self) -> list[Task]:
        """Take back the calls that wait behind the one under way."""
        self._shut = True
        behind = list(self._orders)[1:]
        tasks = [order.task for order in behind if order.task]
        if tasks and (tray := self.process.tray) is not None:  # Or it replays them in vain.
            WITHDRAWN.pack_into(tray, 0, self._answered + len(self._orders))
        for order in behind:
            order.task = None
        return tasks

    def close(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
        self.process.close()

    def _place(self, size: int) -> range | None:
        """Find room on the tray, which is used as a ring."""
        if self.process.tray is None or not size:
            return None
        gaps = [(_ALIGNMENT, len(self.process.tray))]
        if taken := [order.on_tray for order in self._orders if order.on_tray]:
            first, last = taken[0].start, taken[-1].stop + -taken[-1].stop % _ALIGNMENT
            gaps = [(last, first)] if last <= first else [(_ALIGNMENT, first), (last, gaps[0][1])]
        return next(
            (range(start, start + size) for start, end in gaps if size <= end - start), None
        )

    async def _write(self) -> None:
        while parts := self._unwritten:
            self._unwritten = []
            small = sum(map(len, parts)) < 1 << 16
            await self.process.write([b"".join(parts)] if small else parts)
        self._writing = None
