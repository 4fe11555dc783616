"""A queue in which jobs take turns, and within a job its ranks do."""

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Turns(Generic[Item]):
    def __init__(self) -> None:
        self._jobs: dict[Hashable, dict[Hashable, deque[Item]]] = {}  # Whoever is first is next.
        self._items = asyncio.Semaphore(0)

    def put(self, job: Hashable, rank: Hashable, item: Item) -> None:
        self._jobs.setdefault(job, {}).setdefault(rank, deque()).append(item)
        self._items.release()

    async def get(self) -> Item:
        await self._items.acquire()
        ranks = self._jobs.pop(job := next(iter(self._jobs)))
        items = ranks.pop(rank := next(iter(ranks)))
        item = items.popleft()
        if items:
            ranks[rank] = items
        if ranks:
            self._jobs[job] = ranks
        return item
