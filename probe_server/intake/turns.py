"""A queue in which jobs take turns, and within a job its ranks do."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Turns(Generic[Item]):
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
