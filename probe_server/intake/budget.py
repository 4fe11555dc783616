"""The memory for calls that wait for a worker, which all ranks share."""

import asyncio
from collections import deque


class Budget:
    """First come, first served, so a large call is not starved. One always fits by itself."""

    def __init__(self, size: int) -> None:
        self.held = 0
        self._size = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> None:
        if not self._waiting and self._fits(size):
            self.held += size
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else size)
            raise

    def give_back(self, size: int) -> None:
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
