"""The pool of workers. A replay that crashes or hangs costs its own call only."""

import asyncio
import sys
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from probe_proto.errors import UsageError
from probe_proto.stream import Record
from probe_server.limits import Limits, usable_cores
from probe_server.replay.failure import failed
from probe_server.verdict import outcome
from probe_server.verdict.outcome import Method, Row
from probe_server.workers.handle import Task, WorkerHandle
from probe_server.workers.process import PULSE_SECONDS, Lost, Process
from probe_server.workers.protocol import Mark, Setup

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        # Whoever is first is next. A plain dict takes ever longer to find its first key.
        self._jobs: OrderedDict[Hashable, OrderedDict[Hashable, deque[Item]]] = OrderedDict()

    def put(self, job: Hashable, rank: Hashable, item: Item) -> None:
        self._line(job, rank).append(item)

    def put_back(self, job: Hashable, rank: Hashable, item: Item) -> None:
        """It has had its turn, so it is next."""
        self._line(job, rank).appendleft(item)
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

    def _line(self, job: Hashable, rank: Hashable) -> deque[Item]:
        return self._jobs.setdefault(job, OrderedDict()).setdefault(rank, deque())


_TRIAL = "import torch; torch.ones(1).numpy()"
RETREATS = {
    Mark.DID_NOT_FIT: "did not fit on the GPU",
    Mark.NO_KERNEL: "had no working kernel on the GPU",
    Mark.DEVICE_BROKE: "left the GPU unusable",
}
# The calls that wait behind a long replay go to other workers: soon, if one of those is idle.
_LONG_SECONDS, _VERY_LONG_SECONDS = 0.5, 5.0
_LONGEST_PAUSE = 30.0  # Between attempts to start a worker.


class _Spent(Exception):
    """The worker is of no more use, and none of the calls that it holds is to blame."""


class Pool:
    """`method.device` may list several, with commas. The workers take them in turn."""

    _unstaffed_seconds = 60.0  # While there is no worker, a call waits this long for one.

    def __init__(
        self, size: int, method: Method, limits: Limits, say: Callable[[str], None]
    ) -> None:
        self.size = size
        self.waiting = 0  # Calls that have no verdict yet.
        self.failures = 0
        self.retreats: Counter[Mark] = Counter()
        self._method = method
        self._limits = limits
        self._say = say
        self._seats: list[WorkerHandle] = []
        self._turns: FairQueue[Task] = FairQueue()

    async def start(self) -> list["asyncio.Task[None]"]:
        """Return once every worker is ready, with the tasks that keep them at work."""
        try:
            seats = await asyncio.gather(*map(self._staff, range(self.size)))
        except Lost as cause:
            raise self._cannot_start(str(cause)) from None
        work = [self._work(number, seat) for number, seat in enumerate(seats)]
        return [asyncio.ensure_future(each) for each in (*work, self._mind_vacancy())]

    def close(self) -> None:
        while self._seats:
            self._seats.pop().close()

    def judge(
        self,
        job: Hashable,
        rank: int,
        record: Record,
        keeping: bytes,
        on_progress: Callable[[], None],
    ) -> "asyncio.Future[list[Row]]":
        """`keeping` is the JSON of an `ArtifactWriter`."""
        rows = asyncio.get_running_loop().create_future()
        self._turns.put(job, rank, Task(job, rank, record, keeping, on_progress, rows))
        self.waiting += 1
        self._hand_out()
        return rows

    async def _open(self, number: int) -> Process:
        """Start the worker of this number. Raises Lost."""
        threads = max(usable_cores() // self.size, 1)
        devices = self._method.device.split(",")
        method = replace(self._method, device=devices[number % len(devices)])
        return await Process.worker(Setup(method, threads, self._limits.replay_bytes))

    def _cannot_start(self, cause: str) -> UsageError:
        remedy = f"see above, and check that `{sys.executable} -c '{_TRIAL}'` works"
        if self._method.device != "cpu":
            remedy = "give fewer --workers, or another --device"
        return UsageError(f"a replay worker could not start ({cause}); {remedy}")

    def _answered(self, task: Task, rows: list[Row]) -> None:
        self._finish(task, rows)

    def _crashed(self, task: Task, cause: str) -> None:
        self._finish(
            task, outcome.skipped(failed(f"the replay crashed the server's worker ({cause})"))
        )

    def _hung(self, task: Task) -> None:
        seconds = self._limits.replay_seconds
        self._finish(task, outcome.skipped(failed(f"the replay made no progress for {seconds} s")))

    def _finish(self, task: Task, rows: list[Row]) -> None:
        self.waiting -= 1
        task.record.payload = None
        task.rows.set_result(rows)

    def _do_without_workers(self) -> None:
        reason = failed("the server could not start a worker to replay it")
        self._finish(self._turns.take(), outcome.skipped(reason))

    def _hand_out(self) -> None:
        while task := self._turns.peek():
            by_load = sorted(self._seats, key=lambda seat: seat.load)
            if not (seat := next((seat for seat in by_load if seat.has_room(task)), None)):
                return
            seat.give(self._turns.take())

    def _put_back(self, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            self._put_back_one(task)

    def _put_back_one(self, task: Task) -> None:
        self._turns.put_back(task.job, task.rank, task)

    async def _staff(self, number: int) -> WorkerHandle:
        seat = WorkerHandle(await self._open(number))
        self._seats.append(seat)
        self._hand_out()
        return seat

    async def _work(self, number: int, seat: WorkerHandle) -> None:
        while True:
            await self._attend(seat)
            self._hand_out()
            pause, said = 0.5, ""
            while True:
                self.failures += 1
                try:
                    seat = await self._staff(number)
                    break
                except Lost as cause:
                    if said != (said := str(cause)):
                        self._say(f"a replay worker could not start ({cause}); trying again")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attend(self, seat: WorkerHandle) -> None:
        """Take the worker's answers for as long as it is of use, and then settle its calls."""
        seconds, settle = self._limits.replay_seconds, self._hung
        try:
            while not seat.load or time.monotonic() - seat.progressed < seconds:
                for line in await seat.process.read():
                    self._hear(seat, line)
                if seat.load and self._holds_up_others(seat):
                    self._put_back(seat.withdraw())
                self._hand_out()
        except _Spent:
            settle = self._put_back_one
        except Lost as cause:
            settle = partial(self._crashed, cause=str(cause))
        self._seats.remove(seat)
        self._put_back(seat.withdraw())
        seat.close()
        if task := seat.current:
            settle(task)

    def _holds_up_others(self, seat: WorkerHandle) -> bool:
        spent = time.monotonic() - seat.began
        return spent > _LONG_SECONDS and (
            spent > _VERY_LONG_SECONDS or not all(other.load for other in self._seats)
        )

    def _hear(self, seat: WorkerHandle, line: bytes) -> None:
        try:
            mark = Mark(line[0])
            rows = outcome.loads(line[1:]) if line[1:].strip() else None
            task = seat.hear(mark)
        except (ValueError, TypeError, IndexError):
            raise Lost("its answer cannot be read") from None
        if task and rows:
            self._answered(task, rows)
            if reason := RETREATS.get(mark):
                self.retreats[mark] += 1
                if self.retreats[mark] == 1:
                    self._say(f"a call {reason}; such calls are replayed on the CPU, and counted")
        elif task:  # It was just about to begin when the calls behind it were withdrawn.
            self._put_back_one(task)
        if mark is Mark.DEVICE_BROKE:
            raise _Spent

    async def _mind_vacancy(self) -> None:
        since = time.monotonic()
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            if self._seats or not self._turns.peek():
                since = time.monotonic()
            elif time.monotonic() - since > self._unstaffed_seconds:
                since = time.monotonic()
                self._do_without_workers()
