"""The stage in which the ranks' parts of a collective wait, are judged together, and get rows.

A part is acknowledged once its record is in the store, so no stream waits for another. It leaves
the store, or is marked there, in the batch that holds its row. So each gets exactly one row,
wherever the server is killed.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from probe_proto import stream
from probe_proto.codec import Label, Membership
from probe_server.jobs.committer import Committer
from probe_server.jobs.waiting_parts import Join, StoredPart, WaitingParts
from probe_server.limits import ByteSemaphore, Limits
from probe_server.replay.skip_reasons import failed
from probe_server.report.ledger import Ledger
from probe_server.report.store import JobStore
from probe_server.verdict.outcome import Row, skipped
from probe_server.workers.pool import ReplayPool
from probe_server.workers.protocol import JOIN
from probe_server.workers.worker_handle import Request

_PART, _RECORD = "part", "record of a part"
# A large join is written in pieces. Taking a batch holds the event loop too.
_PARTS_A_TURN, _PARTS_A_BATCH = 64, 512
_SWEEP_SECONDS, _SWEEP_SLICE_SECONDS = 1.0, 0.005
_JOINS_A_WORKER = 2
# Beyond this many parts under way, the streams wait for the workers. A join counts as some more.
_MOST_LOAD, _LOAD_OF_A_JOIN = 32_768, 32
# The end of a stream is acknowledged without its last verdicts once no rank has moved for so long.
_HOLD_SECONDS = 10.0
_NO_RANK = -1  # Joins take turns with the job's ranks.


class Services(NamedTuple):
    """What a `Joiner` needs of its server."""

    limits: Limits
    committer: Committer
    pool: ReplayPool
    memory: ByteSemaphore


@dataclass(eq=False)
class _Work:
    join: Join
    load: int
    absent: str  # Why it lacks parts, if it does.
    is_trial: bool  # It goes on waiting, unless what has come shows a fault.


@dataclass
class _Hold:
    acknowledge: Callable[[], None]
    note_progress: Callable[[], None]
    since: float  # It began, or a part of its start got a verdict.


class Joiner:
    """One job's joins. It runs on the event loop, and gives each verdict to `write`."""

    def __init__(
        self,
        store: JobStore,
        ledger: Ledger,
        services: Services,
        write: Callable[[str, Label, list[Row]], None],
    ) -> None:
        self.unjudged: Counter[str] = Counter()  # The parts that have no row yet, by start.
        self._store, self._ledger, self._write = store, ledger, write
        self._limits, self._committer, self._pool, self._memory = services
        self._waiting = WaitingParts(store, ledger, services.limits)
        self._ready: deque[_Work] = deque()
        self._under_way: dict[_Work, None] = {}  # From before it is ready, to its rows.
        self._load = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._room = asyncio.Event()
        self._holds: dict[str, _Hold] = {}
        self._sweep: Iterator[None] | None = None
        self._sweep_at = self._advanced_at = self._first_part_at = 0.0
        self._changes = 0
        self._tried_at: int | None = None  # The `_changes` before the last sweep with trials.
        self._is_stopping = self._is_retired = False

    def resume(self) -> None:
        """Take up the stored parts, once the ledger has its starts and its rank list."""
        self._waiting.resume()
        for key, saved in self._store.load(_PART).items():
            self._take(StoredPart.restored(key, saved))
        for join in self._waiting.joins:
            if any(part.written for part in join.parts.values()):
                self._give_up(join, self._waiting.why_incomplete(join))

    def add(self, start: str, offset: int, membership: Membership, header: bytes) -> None:
        """Store the part whose record ends at `offset`."""
        part = StoredPart(f"{offset} {start}", start, membership, len(header))
        self._store.put(_PART, part.key, part.saved)
        self._store.put(_RECORD, part.key, header)
        self._first_part_at = self._first_part_at or time.monotonic()
        self._take(part)
        for join in self._waiting.evict():
            why = self._waiting.why_incomplete(join)
            self._queue(join, failed(f"{why}, and there was no more room to wait for it"))

    def note_advance(self) -> None:
        self._advanced_at = time.monotonic()

    def note_end(self) -> None:
        self._changes, self._sweep_at = self._changes + 1, 0.0

    async def wait_for_room(self) -> None:
        """Only the workers are waited for, and never another rank."""
        while self._load > _MOST_LOAD:
            self._room.clear()
            await self._room.wait()

    def after_verdicts(
        self, start: str, acknowledge: Callable[[], None], note_progress: Callable[[], None]
    ) -> None:
        """Acknowledge a stream's end once its parts have rows, so that its agent hears of them."""
        if self.unjudged[start] and not self._is_stopping:
            self._holds[start] = _Hold(acknowledge, note_progress, time.monotonic())
        else:
            acknowledge()

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    @property
    def is_settled(self) -> bool:
        """Whether nothing more can come of the parts, in a job whose streams have all ended."""
        tried = not self._waiting or self._tried_at == self._changes
        return tried and self.is_idle and not self._holds

    def tick(self, has_open_streams: bool) -> None:
        """Give up on joins that cannot be completed, and on holds that have lasted too long."""
        now = time.monotonic()
        for start, hold in list(self._holds.items()):
            hold.note_progress()
            is_alone = len(self._ledger.starts) == 1  # The others have had their time to connect.
            since = self._first_part_at if is_alone else max(hold.since, self._advanced_at)
            is_quiet = now - since > _HOLD_SECONDS
            if (is_quiet and self.is_idle) or now - hold.since > self._limits.rank_seconds:
                self._release(start)
        if self._sweep is None and self._waiting and now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            tries = not (has_open_streams or self._holds or self._tried_at == self._changes)
            self._sweep = self._swept(tries)
        while self._sweep and self._load < _MOST_LOAD // 2:
            if next(self._sweep, True):
                self._sweep = None
            if time.monotonic() - now > _SWEEP_SLICE_SECONDS:
                break

    def stop_waiting(self) -> None:
        """The server is stopping, so no more parts come."""
        self._is_stopping = True
        for start in list(self._holds):
            self._release(start)

    def retire(self) -> None:
        """Write no more, since another job takes the folder."""
        self._is_retired = True

    def provisional(self) -> Iterator[tuple[str, Label, list[Row]]]:
        """Yield a SKIP for each part that has no row. It stands until the part is judged."""
        for join in dict.fromkeys([*self._waiting.joins, *(w.join for w in self._under_way)]):
            why = "the server was stopped before it was judged"
            rows = skipped(self._waiting.why_incomplete(join) if join.is_waiting else why)
            for part in join.parts.values():
                if not part.written:
                    yield part.start, part.membership.label, rows

    def _take(self, part: StoredPart) -> None:
        self.unjudged[part.start] += not part.written
        self._changes += 1
        if join := self._waiting.add(part):
            self._queue(join)

    def _release(self, start: str) -> None:
        self._committer.after((self, start), self._holds.pop(start).acknowledge)

    def _swept(self, tries: bool) -> Iterator[None]:
        changes = self._changes
        for join in self._waiting.joins:
            if join.is_waiting and (why := self._waiting.why_hopeless(join)):
                self._give_up(join, why)
            elif join.is_waiting and tries:
                self._queue(join, self._waiting.why_incomplete(join), is_trial=True)
            yield
        if tries:
            self._tried_at = changes

    def _give_up(self, join: Join, why: str) -> None:
        self._waiting.remove(join)
        self._queue(join, why)

    # From the store through a worker to the rows.

    def _queue(self, join: Join, absent: str = "", is_trial: bool = False) -> None:
        work = _Work(join, len(join.parts) + _LOAD_OF_A_JOIN, absent, is_trial)
        self._under_way[work] = None
        self._load += work.load
        self._committer.after(work, partial(self._make_ready, work))

    def _make_ready(self, work: _Work) -> None:
        self._ready.append(work)
        if len(self._tasks) < _JOINS_A_WORKER * self._pool.size:
            self._tasks.add(asyncio.ensure_future(self._work_off()))

    async def _work_off(self) -> None:
        try:
            while self._ready and not self._is_retired:
                await self._work_on(work := self._ready.popleft())
                del self._under_way[work]
                self._load -= work.load
                self._room.set()
        except Exception as error:
            self._committer.fail(error)
        finally:
            self._tasks.remove(asyncio.current_task())  # type: ignore[arg-type]

    async def _work_on(self, work: _Work) -> None:
        join = work.join
        parts = [join.parts[position] for position in sorted(join.parts)]
        if not all(part.written for part in parts):
            absent = "; ".join(filter(None, [join.unserved, work.absent]))
            rows = await self._judged(parts, absent, join.size)
            if work.is_trial:
                if join.is_waiting and any(row.status.is_fault for row in rows):
                    self._give_up(join, work.absent)
                return
            await self._in_turns(len(parts), lambda at: self._write_row(parts[at], rows[at]))
        await self._in_turns(len(parts), lambda at: self._forget(parts[at]))

    async def _judged(self, parts: list[StoredPart], absent: str, size: int) -> list[Row]:
        """Return a row for each part."""
        if size > self._limits.call_bytes:
            most = f"{self._limits.call_bytes >> 20:,} MiB"
            return skipped(failed(f"its parts are over this server's limit of {most}")) * len(parts)
        await self._memory.acquire(size)
        try:
            payload = await self._committer.between_batches(partial(self._read, parts))
            record = stream.Record(bytearray(absent.encode()), payload, len(payload), 0)
            rows = await asyncio.shield(self._pool.submit(Request(record, JOIN, self, _NO_RANK)))
        finally:
            self._memory.release(size)
        return rows if len(rows) == len(parts) else rows[:1] * len(parts)  # The worker has failed.

    def _read(self, parts: list[StoredPart]) -> bytearray:
        payload = bytearray()
        for part in parts:
            payload += stream.frame(self._store.read(_RECORD, part.key))[0]
        return payload

    async def _in_turns(self, count: int, action: Callable[[int], None]) -> None:
        for at in range(count):
            if at and not at % _PARTS_A_BATCH:
                await asyncio.shield(self._committer.commit())
            elif at and not at % _PARTS_A_TURN:
                await asyncio.sleep(0)
            if not self._is_retired:
                action(at)

    def _write_row(self, part: StoredPart, row: Row) -> None:
        if part.written:
            return
        self._write(part.start, part.membership.label, [row])
        part.written = True
        self._store.put(_PART, part.key, part.saved)
        self.unjudged[part.start] -= 1
        if hold := self._holds.get(part.start):
            hold.since = time.monotonic()
            if not self.unjudged[part.start]:
                self._release(part.start)

    def _forget(self, part: StoredPart) -> None:
        self._store.put(_PART, part.key, None)
        self._store.put(_RECORD, part.key, None)
