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
    """A new feed takes the stream over from an older one, whose sender may never be heard of."""

    def __init__(self, inflow: RankStream, facilities: ServerContext) -> None:
        self.inflow = inflow
        self._budget = facilities.budget
        self._call_bytes = facilities.limits.call_bytes
        self._reader = Reader(inflow.accepted, self._call_bytes)
        self._held = 0  # Of the budget, for the record under way.
        self._repeated = 0
        self._waiting_since: float | None = None  # For the sender, and not for room.
        inflow.connection = self
        inflow.wake()

    @property
    def current(self) -> bool:
        return self.inflow.connection is self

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
        inflow, self._waiting_since = self.inflow, None
        if offset != self.offset:
            if offset > inflow.accepted:
                raise WireError(f"bytes {inflow.accepted} to {offset} of the stream are missing")
            self._let_go()
            self._reader, self._repeated = Reader(offset, self._call_bytes), 0
        inflow.note_progress()
        self._repeated += len(data) * repeat
        for record in self._reader.feed(data):
            record.repeated, self._repeated = min(self._repeated, record.payload_size), 0
            await self._hold(len(record.header) + len(record.payload or b""))
            if not self.current:
                return
            if replay := inflow.accept(record):
                self._hand_over(replay)
            self._let_go()
            await inflow.room()
        await self._hold(self._reader.upcoming)
        self._waiting_since = time.monotonic()

    def close(self, since: float | None = None) -> None:
        """`since` is when the sender was last heard of, if that is not now."""
        self._let_go()
        if self.current:
            self.inflow.connection = None
            self.inflow.disconnected_at = time.monotonic() if since is None else since

    async def _hold(self, size: int) -> None:
        if size and not self._held:
            await self._budget.take(size)
            self._held = size

    def _hand_over(self, replay: "asyncio.Future[Any]") -> None:
        held, self._held = self._held, 0
        replay.add_done_callback(lambda _: self._budget.give_back(held))

    def _let_go(self) -> None:
        held, self._held = self._held, 0
        self._budget.give_back(held)
