"""The stream of one start of one rank. Its calls are judged side by side, and written in order."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from probe_proto import codec
from probe_proto.errors import WireError
from probe_proto.stream import Reader, Record
from probe_server.intake.api_filter import ApiFilter
from probe_server.intake.job import Job
from probe_server.intake.pool import Pool
from probe_server.verdict.outcome import Row, skipped

# Beyond either, the server stops reading from this rank. So no rank can crowd out the others.
_WINDOW_BYTES = 32 << 20
_WINDOW_CALLS = 64


def largest_call() -> int:
    """A replay needs several times a call's size, so one above this could only exhaust memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


class _Pending(NamedTuple):
    message: Any
    end: int
    rows: "asyncio.Future[list[Row]] | list[Row] | None"


class Inflow:
    def __init__(
        self,
        start: str,
        offset: int,
        job: Job,
        pool: Pool,
        api_filter: ApiFilter,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self.start = start
        self.job = job
        self.acknowledged = offset
        self.ended = False
        self.abandoned = False
        self.connection: object | None = None
        self.disconnected_at = time.monotonic()
        self._accepted = offset
        self._accepted_end = False
        self._pool = pool
        self._filter = api_filter
        self._on_failure = on_failure
        self._pending: deque[_Pending] = deque()
        self._advanced = asyncio.Event()

    @property
    def idle(self) -> bool:
        return not self._pending

    def reader(self) -> Reader:
        """Return a reader for a connection that sends from the acknowledged offset on."""
        return Reader(self.acknowledged, largest_call())

    async def accept(self, record: Record) -> None:
        """Queue a record, and return when there is room for another. Raises WireError."""
        if record.end <= self._accepted:  # Sent again after a reconnection.
            return
        message = codec.parse_header(record.header)
        if self._accepted_end or self.ended:
            raise WireError("a record follows the end of the stream")
        self._accepted_end = message.WhichOneof("kind") == "end"
        self.job.ledger.bytes_received += record.end - self._accepted
        self._accepted = record.end
        self._pending.append(_Pending(message, record.end, self._verdict(message, record)))
        self._write_ready()
        while len(self._pending) >= _WINDOW_CALLS or (
            len(self._pending) > 1 and self._accepted - self.acknowledged > _WINDOW_BYTES
        ):
            await self.advance()

    async def advance(self) -> None:
        """Wait until another record is acknowledged."""
        await self._advanced.wait()

    def abandon(self, problem: str) -> None:
        """Close a stream whose end will not come."""
        self.ended = self.abandoned = True
        self.job.end(self.start, None, problem)

    def revive(self) -> None:
        """Carry on with an abandoned stream, whose rank has come back after all."""
        self.ended = self.abandoned = False
        self.job.reopen(self.start)

    def _verdict(
        self, message: Any, record: Record
    ) -> "asyncio.Future[list[Row]] | list[Row] | None":
        call = message.call
        if not message.HasField("call") or not self._filter.admits(call.site.api, call.operator):
            return None
        if record.payload is None:
            return skipped(f"it is over this server's limit of {largest_call() >> 20:,} MiB a call")
        judging = asyncio.ensure_future(self._pool.judge(record))
        judging.add_done_callback(lambda _: self._write_ready())
        return judging

    def _write_ready(self) -> None:
        try:
            while self._pending:
                message, end, rows = self._pending[0]
                if isinstance(rows, asyncio.Future):
                    if not rows.done() or rows.cancelled():
                        return
                    rows = rows.result()
                self._write(message, rows)
                self._pending.popleft()
                self.acknowledged = end
                self._advanced.set()
                self._advanced.clear()
        except Exception as error:  # Such as a full disk. Nothing more is acknowledged.
            self._pending.clear()
            self._accepted_end = True
            self._on_failure(error)

    def _write(self, message: Any, rows: list[Row] | None) -> None:
        match message.WhichOneof("kind"):
            case "call":
                site = codec.decode_site(message.call)
                self.job.add_call(self.start, message.call.operator, site, rows)
            case "step_end":
                self.job.end_step(self.start, message.step_end.step, message.step_end.tally)
            case "end":
                self.ended = True
                end = message.end
                self.job.end(self.start, end.tally, end.problem, end.withdrawn)
