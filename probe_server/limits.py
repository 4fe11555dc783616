"""What the server lets senders ask for, and the memory for waiting calls that they share."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from probe_proto.host import usable_memory


@dataclass(frozen=True)
class Limits:
    """The server's limits on memory, time and streams."""

    replay_bytes: int = field(default_factory=lambda: usable_memory() // 2)
    replay_seconds: int = 600  # Without a sign of progress.
    rank_seconds: int = 60  # For a rank that has vanished or failed to come back.
    streams: int = 4096
    # Of one job's parts that wait for other ranks'. Their bytes are on disk.
    waiting_parts: int = 100_000
    waiting_bytes: int = 2 << 30

    @property
    def call_bytes(self) -> int:
        """The largest call that is taken. A replay needs several times a call's size."""
        return self.replay_bytes // 2

    @property
    def absent_seconds(self) -> int:
        """How long a listed rank has to connect, once every other has finished."""
        return 5 * self.rank_seconds


class ByteSemaphore:
    """Grants bytes in order, so a large call is not starved. One always fits by itself."""

    def __init__(self, size: int) -> None:
        self.held = 0
        self._size = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def acquire(self, size: int) -> None:
        if not self._waiting and self._fits(size):
            self.held += size
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        try:
            await granted
        except asyncio.CancelledError:
            self.release(0 if granted.cancelled() else size)
            raise

    def release(self, size: int) -> None:
        self.held -= size
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._fits(size):
                    return
                self.held += size
                granted.set_result(None)
            self._waiting.popleft()

    def _fits(self, size: int) -> bool:
        return not self.held or self.held + size <= self._size
