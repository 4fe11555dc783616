"""One connection's bytes on their way into a stream, whichever transport brings them."""

import asyncio
import time
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import WireError
from probe_proto.stream import Reader
from probe_server.jobs.context import ServerContext
from probe_server.jobs.rank_stream import RankStream


class Connection:
    """The reader of one transport connection. A new one takes the stream over from the last."""

    def __init__(self, stream: RankStream, context: ServerContext) -> None:
        self.stream = stream
        self._memory = context.memory
        self._call_bytes = context.limits.call_bytes
        self._reader = Reader(stream.accepted, self._call_bytes)
        self._held = 0  # Of the memory, for the record under way.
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
        """Return when there is room for more. A `repeat` did not travel. Raises WireError."""
        stream, self._waiting_since = self.stream, None
        if offset != self.offset:
            if offset > stream.accepted:
                raise WireError(f"bytes {stream.accepted} to {offset} of the stream are missing")
            self._release()
            self._reader, self._repeated = Reader(offset, self._call_bytes), 0
        stream.note_progress()
        self._repeated += len(data) * repeat
        for record in self._reader.feed(data):
            record.repeated, self._repeated = min(self._repeated, record.payload_size), 0
            await self._hold(len(record.header) + len(record.payload or b""))
            if not self.current:
                return
            if replay := stream.accept(record):
                self._hand_over(replay)
            self._release()
            await stream.room()
        await self._hold(self._reader.upcoming)
        self._waiting_since = time.monotonic()

    def close(self, since: float | None = None) -> None:
        """`since` is when the sender was last heard of, if that is not now."""
        self._release()
        if self.current:
            self.stream.connection = None
            self.stream.disconnected_at = time.monotonic() if since is None else since

    async def _hold(self, size: int) -> None:
        if size and not self._held:
            await self._memory.acquire(size)
            self._held = size

    def _hand_over(self, replay: "asyncio.Future[Any]") -> None:
        held, self._held = self._held, 0
        replay.add_done_callback(lambda _: self._memory.release(held))

    def _release(self) -> None:
        held, self._held = self._held, 0
        self._memory.release(held)
