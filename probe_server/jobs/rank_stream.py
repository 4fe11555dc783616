"""The stream of one start of one rank. Its calls are judged side by side, and written in order."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from probe_proto import codec
from probe_proto.call import Buffer, Call
from probe_proto.capabilities import NO_REFERENCE
from probe_proto.codec import Label
from probe_proto.errors import WireError
from probe_proto.stream import PREFIX, Reader, Record
from probe_server.jobs import capabilities
from probe_server.jobs.job import Job, ServerContext
from probe_server.report.events import series
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Row, Status, skipped
from probe_server.workers.protocol import to_json
from probe_server.workers.worker_handle import Request

BROKEN = "its connection broke"
# Beyond either, the server stops reading from this rank. So no rank can crowd out the others.
_WINDOW_BYTES_A_WORKER = 24 << 20
_WINDOW_CALLS_A_WORKER = 64
_FILTERED = "the server's black_list or white_list leaves it out"
# Together these keep a `VerdictTable`'s Ack well below the 4 MiB that gRPC takes.
_MOST_BYTES = 2 << 20
_LONGEST_MESSAGE = 600
_LONGEST_NAME = 200
_KEY_FIELDS = ("step", "operator", "output", "dtype")


class StreamState(Enum):
    """How far a stream's End has come. It never goes back."""

    OPEN = auto()
    ENDING = auto()  # The End is accepted, and the sender may yet ask for its acknowledgement.
    CONFIRMED = auto()  # The sender needs to hear no more.


class _Pending(NamedTuple):
    kind: str | None
    content: Any
    end: int
    size: int
    rows: asyncio.Future[list[Row]] | list[Row] | None = None


class RankStream:
    """The records from acceptance to acknowledgement. Intakes call it, on the event loop."""

    def __init__(self, start: str, job: Job, context: ServerContext) -> None:
        self.start = start
        self.job = job
        self.account = job.ledger.starts[start]
        self.accepted = self.acknowledged = self.account.offset
        self.progress = 0
        self.connection: Connection | None = None
        self.state = StreamState.ENDING if self.account.ended else StreamState.OPEN
        self.disconnected_at = time.monotonic()
        # For the report, should it never come back: why, and its last tally if that is known.
        self.cause = BROKEN
        self.last_tally: Mapping[str, int] = {}
        self.verdicts: VerdictTable | None = None  # If the sender has asked for them.
        self._context = context
        self._pending: deque[_Pending] = deque()
        self._destination = to_json(job.destination(self.account.rank))
        self._changed = asyncio.Event()
        self._written = asyncio.Event()

    @property
    def idle(self) -> bool:
        """Whether all that was accepted has its verdict on disk."""
        return self.acknowledged == self.accepted

    @property
    def is_judging(self) -> bool:
        """Whether a call awaits its verdict, and so do the records behind it."""
        return bool(self._pending)

    @property
    def done(self) -> bool:
        return self.account.ended and self.idle

    def skip_to(self, offset: int) -> None:
        """Go on from `offset`. The sender's tally will show the calls before it as lost."""
        if offset > self.accepted and self.state is StreamState.OPEN:
            self._queue(_Pending(None, None, offset, 0))

    def accept(self, record: Record) -> asyncio.Future[list[Row]] | None:
        """Queue a record. Return its replay, if one holds on to it. Raises WireError."""
        if record.end <= self.accepted:  # Sent again after a reconnection.
            return None
        if record.end - record.size != self.accepted:
            raise WireError("a record does not begin where the last one ended")
        if self.state is not StreamState.OPEN:
            raise WireError("a record follows the end of the stream")
        kind, content = codec.outline(record.header)
        if kind == "part":
            kind, content = self._part(content, record)
        if kind == "watch":
            series.validate(content)
        if kind == "end":
            self.state = StreamState.ENDING
        is_judged = kind in ("call", "rerun", "gradient_check")
        rows = self._verdict(content, record) if is_judged else None
        self._queue(_Pending(kind, content, record.end, record.size - record.repeated, rows))
        return rows if isinstance(rows, asyncio.Future) else None

    async def wait_for_room(self) -> None:
        """Return when there is room for another record."""
        workers = self._context.pool.size
        while len(self._pending) >= workers * _WINDOW_CALLS_A_WORKER or (
            len(self._pending) > workers
            and self.accepted - self.account.offset > workers * _WINDOW_BYTES_A_WORKER
        ):
            self._written.clear()
            await self._written.wait()
        await self.job.joiner.wait_for_room()
        await self._context.committer.wait_for_disk()

    async def wait_for_change(self) -> None:
        """Wait until a record is acknowledged, or `wake` is called."""
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def note_progress(self) -> None:
        self.progress += 1

    def _queue(self, pending: _Pending) -> None:
        self.accepted = pending.end
        self._pending.append(pending)
        self._write_ready()

    def _part(self, membership: codec.Membership, record: Record) -> tuple[str, Any]:
        """One that the server's lists leave out, or that brings tensors, is a call like others."""
        label = membership.label
        if record.payload_size or not self._context.api_filter.admits(
            label.site.api, label.operator
        ):
            return "call", label
        return "part", (record.end, membership, bytes(record.header))

    def _verdict(
        self, label: codec.Label, record: Record
    ) -> asyncio.Future[list[Row]] | list[Row] | None:
        context = self._context
        if not context.api_filter.admits(label.site.api, label.operator):
            return None
        if record.payload_size > context.limits.call_bytes:
            return skipped(capabilities.too_large(context.limits))
        if record.payload is None:  # It was withheld.
            record = capabilities.without_values(Call(*label, unreadable=NO_REFERENCE))
        job, rank = self.job, self.account.rank
        judging = context.pool.submit(
            Request(record, self._destination, job, rank, self.note_progress)
        )
        judging.add_done_callback(lambda _: self._write_ready())
        return judging

    def _write_ready(self) -> None:
        committer = self._context.committer
        try:
            while self._pending and not committer.failure:
                kind, content, end, size, rows = self._pending[0]
                if isinstance(rows, asyncio.Future):
                    if not rows.done():
                        return
                    rows = rows.result()
                self._write(kind, content, rows)
                self.job.advance(self.start, end, size)
                self._pending.popleft()
                acknowledge = partial(self._acknowledge, end)
                if kind == "end":
                    hold = self.job.joiner.after_verdicts
                    acknowledge = partial(hold, self.start, acknowledge, self.note_progress)
                committer.after(self, acknowledge)
                self._written.set()
        except Exception as error:
            committer.fail(error)

    def _write(self, kind: str | None, content: Any, rows: list[Row] | None) -> None:
        match kind:
            case "call":
                self.job.add_call(self.start, content, rows)
                if self.verdicts is not None:
                    self.verdicts.add(content, rows or skipped(_FILTERED))
            case "rerun":
                self.job.add_rerun(self.start, content, rows)
            case "gradient_check":
                self.job.add_gradient_check(self.start, content, rows)
            case "part":
                self.job.add_part(self.start, *content)
            case "step_end":
                self.job.end_step(self.start, content.step, content.tally)
            case "watch":
                self.job.add_watch(self.start, content)
            case "gap":
                self.account.note_unseen(content.reason)
            case "end":
                self.job.end(self.start, content)

    def _acknowledge(self, offset: int) -> None:
        self.acknowledged = offset
        self.wake()


class Connection:
    """The reader of one transport connection. A new one takes the stream over from the last."""

    def __init__(self, stream: RankStream, context: ServerContext) -> None:
        self.stream = stream
        self._memory, self._call_bytes = context.memory, context.limits.call_bytes
        self._reader = Reader(stream.accepted, self._call_bytes)
        self._held = 0  # Bytes of `memory`, for the record under way.
        self._repeated = 0
        self._waiting_since: float | None = None  # For the sender, and not for room.
        stream.connection = self
        stream.wake()

    @property
    def current(self) -> bool:
        return self.stream.connection is self

    @property
    def offset(self) -> int:
        return self._reader.offset

    @property
    def seconds_stalled(self) -> float:
        """For how long the sender has left a record half sent."""
        since = self._waiting_since
        return time.monotonic() - since if self._held and since is not None else 0.0

    async def take(self, offset: int, data: Buffer, repeat: bool = False) -> None:
        """Read bytes, and wait for room. A `repeat` did not travel. Raises WireError."""
        stream, self._waiting_since = self.stream, None
        if offset != self.offset:
            if offset > stream.accepted:
                raise WireError(f"bytes {stream.accepted} to {offset} of the stream are missing")
            self._release()
            self._reader, self._repeated = Reader(offset, self._call_bytes), 0
        stream.note_progress()
        if repeat:
            self._repeated += len(data)
        for record in self._reader.feed(data):
            record.repeated, self._repeated = min(self._repeated, record.payload_size), 0
            await self._hold(len(record.header) + len(record.payload or b""))
            if not self.current:
                return
            if replay := stream.accept(record):
                self._hand_over(replay)
            self._release()
            await stream.wait_for_room()
        await self._hold(self._reader.upcoming)
        self._waiting_since = time.monotonic()

    async def take_head(self, offset: int, head: Buffer, withheld: int) -> None:
        """Read a call that comes without the `withheld` bytes of its payload. Raises WireError."""
        header = bytearray(head[PREFIX.size :])
        if len(head) < PREFIX.size or PREFIX.unpack_from(head) != (len(header), withheld):
            raise WireError("a withheld payload does not follow the head of its record")
        end = offset + len(head) + withheld
        if end >= 1 << 62:
            raise WireError("a withheld payload is larger than any stream")
        self._release()
        self._reader, self._repeated = Reader(end, self._call_bytes), 0
        self.stream.note_progress()
        self.stream.accept(Record(header, None, withheld, end, repeated=withheld))
        await self.stream.wait_for_room()

    def close(self, since: float | None = None) -> None:
        """Give up the stream. `since` is when the sender was last heard of, if not now."""
        self._release()
        if self.current:
            self.stream.connection = None
            self.stream.disconnected_at = time.monotonic() if since is None else since

    async def _hold(self, size: int) -> None:
        if size and not self._held:
            await self._memory.acquire(size)
            self._held = size

    def _hand_over(self, replay: asyncio.Future[Any]) -> None:
        held, self._held = self._held, 0
        replay.add_done_callback(lambda _: self._memory.release(held))

    def _release(self) -> None:
        held, self._held = self._held, 0
        self._memory.release(held)


class VerdictTable:
    """The worst row of each kind, for a sender that asks. A restart empties it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str, int, str], dict[str, Any]] = {}

    def add(self, label: Label, rows: Sequence[Row]) -> None:
        operator = printable(label.operator)[:_LONGEST_NAME]
        for output, row in enumerate(rows):
            key = label.site.step, operator, output, row.device_dtype[:_LONGEST_NAME]
            entry: dict[str, Any] = dict(zip(_KEY_FIELDS, key, strict=True))
            ratio = row.error_to_allowed
            entry.update(
                status=row.status.value,
                message=printable(row.message)[:_LONGEST_MESSAGE],
                error_to_allowed=ratio if ratio is not None and math.isfinite(ratio) else None,
            )
            known = self._entries.get(key, entry)
            if key in self._entries or len(self._entries) * _LONGEST_MESSAGE < _MOST_BYTES:
                calls = known.get("calls", 0) + 1
                self._entries[key] = {**max(known, entry, key=_severity), "calls": calls}

    def encoded(self) -> list[str]:
        """Return the entries as JSON, the worst first, as far as they fit."""
        texts, room = [], _MOST_BYTES
        for entry in sorted(self._entries.values(), key=_severity, reverse=True):
            text = json.dumps(entry)
            if (room := room - len(text)) < 0:
                break
            texts.append(text)
        return texts


def _severity(entry: dict[str, Any]) -> tuple[int, float]:
    return Status(entry["status"]).severity, entry["error_to_allowed"] or 0.0
