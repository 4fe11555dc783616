"""The pool of worker processes. A request that crashes or hangs a worker costs only itself."""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from enum import Enum, auto
from typing import Generic, TypeVar

from probe_proto.errors import UsageError
from probe_proto.host import usable_cores
from probe_server.limits import Limits
from probe_server.replay.skip_reasons import failed
from probe_server.verdict.outcome import Method, Row, skipped
from probe_server.workers.process import POLL_SECONDS, WorkerProcess
from probe_server.workers.protocol import ReplaySettings, Reply, WorkerLost, from_json
from probe_server.workers.worker_handle import Request, Result, WorkerHandle

Item = TypeVar("Item")

CPU_FALLBACKS = {
    Reply.DID_NOT_FIT: "did not fit on the GPU",
    Reply.NO_KERNEL: "had no working kernel on the GPU",
    Reply.DEVICE_BROKE: "left the GPU unusable",
}
# The requests that wait behind a long one go to other workers: soon, if one of those is idle.
_LONG_SECONDS, _VERY_LONG_SECONDS = 0.5, 5.0
_LONGEST_PAUSE = 30.0  # Between attempts to start a worker.


class Failure(Enum):
    """The reason why no worker has finished a request."""

    CRASHED = auto()
    HUNG = auto()
    NO_WORKER = auto()


class _DeviceBroke(Exception):
    """The worker must be replaced, and none of the requests that it holds is to blame."""


class WorkerPool(ABC, Generic[Result]):
    """Hands requests to workers, and replaces a worker that fails. It runs on the event loop.

    A subclass sets the three attributes below, and supplies `start_worker` and `on_failure`. It
    may override `on_result`, `on_restart_failure` and `explain_start_failure`. Each request that
    `on_result` or `on_failure` is given must come to `finish`, at once or later.
    """

    results_type: type[list[Result]]
    most_load: int  # A busy worker is sent further requests up to this load.
    no_worker_seconds: float  # While there is no worker, a request waits this long for one.

    def __init__(self, size: int, hang_seconds: float) -> None:
        self.size = size
        self.hang_seconds = hang_seconds
        self.waiting = 0  # Requests that are not finished.
        self.failures = 0
        self._handles: list[WorkerHandle[Result]] = []
        self._queue: FairQueue[Request[Result]] = FairQueue()

    async def start(self) -> list["asyncio.Task[None]"]:
        """Return the tasks that supervise the workers, once all are ready. Raises UsageError."""
        try:
            handles = await asyncio.gather(*map(self._add_worker, range(self.size)))
        except (WorkerLost, UsageError) as cause:
            self.close()
            lost = isinstance(cause, WorkerLost)
            raise UsageError(self.explain_start_failure(str(cause)) if lost else cause) from None
        work = [self._supervise(number, handle) for number, handle in enumerate(handles)]
        return [asyncio.ensure_future(each) for each in (*work, self._expire_without_workers())]

    def close(self) -> None:
        while self._handles:
            self._handles.pop().close()

    def submit(self, request: Request[Result]) -> "asyncio.Future[list[Result]]":
        self._queue.put(request.job, request.rank, request)
        self.waiting += 1
        self._dispatch()
        return request.future

    def finish(self, request: Request[Result], results: list[Result]) -> None:
        self.waiting -= 1
        request.record.payload = None
        request.future.set_result(results)

    @abstractmethod
    async def start_worker(self, number: int) -> WorkerProcess:
        """Start the worker of this number, or its replacement. Raises WorkerLost."""

    @abstractmethod
    def on_failure(self, request: Request[Result], failure: Failure, cause: str) -> None:
        """Deal with a request that no worker has finished. A crash comes with its `cause`."""

    def on_result(self, request: Request[Result], reply: Reply) -> None:
        self.finish(request, request.results)

    def on_restart_failure(self, cause: WorkerLost) -> None:
        """Raise to end the worker's supervising task, or return to have it try again."""
        raise UsageError(self.explain_start_failure(str(cause))) from None

    def explain_start_failure(self, cause: str) -> str:
        trial = f"{sys.executable} -c 'import torch; torch.ones(1).numpy()'"
        return f"a worker could not start ({cause}); check that `{trial}` works"

    async def _add_worker(self, number: int) -> WorkerHandle[Result]:
        handle: WorkerHandle[Result] = WorkerHandle(await self.start_worker(number))
        self._handles.append(handle)
        self._dispatch()
        return handle

    def _dispatch(self) -> None:
        while request := self._queue.peek():
            by_load = sorted(self._handles, key=lambda handle: handle.load)
            free = next((h for h in by_load if h.has_room(request, self.most_load)), None)
            if free is None:
                return
            free.send(self._queue.take())

    def _requeue(self, *requests: Request[Result]) -> None:
        for request in reversed(requests):
            self._queue.put_back(request.job, request.rank, request)

    async def _supervise(self, number: int, handle: WorkerHandle[Result]) -> None:
        while True:
            failure, cause = await self._read_replies(handle)
            self._handles.remove(handle)
            self._requeue(*handle.withdraw())
            handle.close()
            if (request := handle.current) and failure:
                self.on_failure(request, failure, cause)
            elif request:
                self._requeue(request)
            self._dispatch()
            handle = await self._restart(number)

    async def _restart(self, number: int) -> WorkerHandle[Result]:
        pause, last_cause = 0.5, ""
        while True:
            self.failures += 1
            try:
                return await self._add_worker(number)
            except WorkerLost as cause:
                if str(cause) != last_cause:
                    self.on_restart_failure(cause)
                last_cause = str(cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _read_replies(self, handle: WorkerHandle[Result]) -> tuple[Failure | None, str]:
        """Return when the worker is of no more use, with the failure of the request under way."""
        try:
            while not handle.load or time.monotonic() - handle.progressed < self.hang_seconds:
                for line in await handle.process.read():
                    self._receive(handle, line)
                if handle.load and self._holds_up_others(handle):
                    self._requeue(*handle.withdraw())
                self._dispatch()
        except _DeviceBroke:
            return None, ""
        except WorkerLost as cause:
            return Failure.CRASHED, str(cause)
        return Failure.HUNG, ""

    def _holds_up_others(self, handle: WorkerHandle[Result]) -> bool:
        spent = time.monotonic() - handle.began
        return spent > _LONG_SECONDS and (
            spent > _VERY_LONG_SECONDS or not all(other.load for other in self._handles)
        )

    def _receive(self, handle: WorkerHandle[Result], line: bytes) -> None:
        try:
            reply, content = Reply(line[0]), line[1:-1]
            request = handle.receive(reply, from_json(self.results_type, content or b"[]"))
        except (ValueError, TypeError, LookupError):
            raise WorkerLost("its answer cannot be read") from None
        if request and reply is Reply.WITHDRAWN:  # It was next when those behind were withdrawn.
            self._requeue(request)
        elif request:
            self.on_result(request, reply)
        if reply is Reply.DEVICE_BROKE:
            raise _DeviceBroke

    async def _expire_without_workers(self) -> None:
        since = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._handles or not self._queue.peek():
                since = time.monotonic()
                continue
            while self._queue.peek() and time.monotonic() - since >= self.no_worker_seconds:
                since = time.monotonic()
                self.on_failure(self._queue.take(), Failure.NO_WORKER, "")


class ReplayPool(WorkerPool[Row]):
    """The server's own workers. They take in turn the devices that `method.device` lists."""

    results_type = list[Row]
    most_load = 10 << 20  # More would leave a worker with a backlog when the others have none.
    no_worker_seconds = 60.0

    def __init__(
        self, size: int, method: Method, limits: Limits, say: Callable[[str], None]
    ) -> None:
        super().__init__(size, limits.replay_seconds)
        self.method, self.limits, self.say = method, limits, say
        self.cpu_fallbacks: Counter[Reply] = Counter()

    async def start_worker(self, number: int) -> WorkerProcess:
        devices = self.method.device.split(",")
        method = replace(self.method, device=devices[number % len(devices)])
        settings = ReplaySettings(method, self.limits.replay_bytes)
        return await WorkerProcess.worker(settings.worker(max(usable_cores() // self.size, 1)))

    def on_result(self, request: Request[Row], reply: Reply) -> None:
        super().on_result(request, reply)
        if reason := CPU_FALLBACKS.get(reply):
            self.cpu_fallbacks[reply] += 1
            if self.cpu_fallbacks[reply] == 1:
                self.say(f"a call {reason}; such calls are replayed on the CPU, and counted")

    def on_failure(self, request: Request[Row], failure: Failure, cause: str) -> None:
        reason = {
            Failure.CRASHED: f"the replay crashed the server's worker ({cause})",
            Failure.HUNG: f"the replay made no progress for {self.hang_seconds} s",
            Failure.NO_WORKER: "the server could not start a worker to replay it",
        }[failure]
        self.finish(request, skipped(failed(reason)))

    def on_restart_failure(self, cause: WorkerLost) -> None:
        self.say(f"a replay worker could not start ({cause}); trying again")

    def explain_start_failure(self, cause: str) -> str:
        if self.method.device == "cpu":
            return super().explain_start_failure(cause)
        return f"a worker could not start ({cause}); give fewer --workers, or another --device"


class FairQueue(Generic[Item]):
    """A queue in which jobs take turns, and so do the ranks of each job."""

    def __init__(self) -> None:
        # Whoever is first is next. A plain dict takes ever longer to find its first key.
        self._jobs: OrderedDict[Hashable, OrderedDict[Hashable, deque[Item]]] = OrderedDict()

    def put(self, job: Hashable, rank: Hashable, item: Item) -> None:
        self._items(job, rank).append(item)

    def put_back(self, job: Hashable, rank: Hashable, item: Item) -> None:
        """Return an item that was taken, so that it is next."""
        self._items(job, rank).appendleft(item)
        self._jobs[job].move_to_end(rank, last=False)
        self._jobs.move_to_end(job, last=False)

    def peek(self) -> Item | None:
        for ranks in self._jobs.values():
            return next(iter(ranks.values()))[0]
        return None

    def take(self) -> Item:
        job, ranks = self._jobs.popitem(last=False)
        rank, items = ranks.popitem(last=False)
        item = items.popleft()
        if items:
            ranks[rank] = items
        if ranks:
            self._jobs[job] = ranks
        return item

    def _items(self, job: Hashable, rank: Hashable) -> deque[Item]:
        return self._jobs.setdefault(job, OrderedDict()).setdefault(rank, deque())
