"""Counts each process group's calls, and chooses among them as every other rank does.

A call is chosen if a number that is drawn from the job, the group and the count is below a rate.
So ranks whose rates differ still share all the calls of the lowest.
"""

import hashlib
import math
import time
from array import array
from collections import Counter
from collections.abc import Sequence

from probe_agent.pytorch.online.collectives.transfers import ANY_SENDER, Message, Place
from probe_proto.collectives import MASK, Part, runs_of, scramble

# 2**64 over the golden ratio. Its multiples spread evenly, also at each place in a cycle.
_STRIDE = 0x9E3779B97F4A7C15
_HORIZON = 4096  # The most calls between two looks at the rate.
# Rates are powers of this, so that ranks whose costs are much the same have the same rate.
_RATE_STEP = 4
_MOST_CHANNELS = 4096
_FROM_ANY_RANK = "a receive from any rank leaves it open which send a receive belongs to"
_TOO_MANY_TAGS = "the job's messages have too many different tags to be counted"
# The words of a `Series`, as gate.cpp has them.
_COUNT, _QUIET_UNTIL, _SUMMED = range(3)


class Series:
    """Calls that all their members make in one order: a group's collectives, or some messages."""

    def __init__(self, name: str, ranks: Sequence[int], index: int, count: int = 0) -> None:
        self.name = name
        self.members = runs_of(ranks)
        self.index = index
        self.words = array("q", [count, 0, 0])
        self.count_is_estimate = False
        self.witness = 0
        self.obstacle = ""  # Why its counts are not those of the other ranks.
        self._seed = self._bar = self.due = 0
        self.forget_checks()

    def forget_checks(self) -> None:
        self.earlier: dict[object, tuple[int, ...]] = {}  # What each kind of call last delivered.
        self.checks = 0
        self.seconds = 0.0  # That they have cost.
        self._first, self._began = self.count, time.monotonic()

    @property
    def count(self) -> int:
        return self.words[_COUNT]

    @property
    def summed(self) -> int:
        """How many elements have been all-reduced."""
        return self.words[_SUMMED]

    @property
    def is_quiet(self) -> bool:
        """Whether the next call need only be counted."""
        return self.words[_COUNT] < self.words[_QUIET_UNTIL]

    def add(self, calls: int, summed: int = 0) -> int:
        """Return the count before."""
        count = self.words[_COUNT]
        self.words[_COUNT] += calls
        self.words[_SUMMED] += summed
        return count

    def wake(self) -> None:
        self.words[_QUIET_UNTIL] = self.due = 0

    def rest(self) -> None:
        self.words[_QUIET_UNTIL] = self.due = self.count + _HORIZON

    def affordable_rate(self, share: float) -> float:
        """Return the rate at which its checks take at most that share of the job's time."""
        calls, earned = self.count - self._first, share * (time.monotonic() - self._began)
        if not self.seconds or earned * self.checks >= calls * self.seconds:
            return 1.0
        rate = earned * self.checks / (calls * self.seconds)
        return float(_RATE_STEP ** math.floor(math.log(rate, _RATE_STEP))) if rate else 0.0

    def plan(self, job: str, rate: float, count: int, notice: int) -> None:
        """Find the first chosen call from `count` on. It is not quiet for `notice` calls before."""
        self._seed = seed = _digest(f"{job}\n{self.name}")
        self._bar = bar = int(rate * (MASK + 1))
        ahead = range(count, count + _HORIZON)
        self.due = next((n for n in ahead if seed + n * _STRIDE & MASK < bar), ahead.stop)
        self.words[_QUIET_UNTIL] = self.due - notice

    def is_chosen(self, count: int) -> bool:
        return self._seed + count * _STRIDE & MASK < self._bar

    def part(self, count: int, kind: str) -> Part:
        estimate = self.count_is_estimate
        return Part(self.name, count, self.members, self.index, kind, count_is_estimate=estimate)


class Group:
    """A process group, with the series of its collectives and those of its messages."""

    def __init__(
        self, name: str, ranks: Sequence[int], index: int, uses: Counter[str], before: int | None
    ) -> None:
        """`before` is the backend's count, if the group may have been used before we counted.

        `uses` tells apart the groups that have had one name, as after `destroy_process_group`.
        """
        self.name = name
        self.ranks = ranks
        self.place = Place(index, len(ranks))
        self._name = f"{name}/{_digest(str(ranks)):x}"
        self._uses = uses
        self._before = before
        self._series: dict[object, Series] = {}
        self._tags_from_anyone: set[int] = set()
        self._has_messages = False

    @property
    def all_series(self) -> list[Series]:
        return list(self._series.values())

    def collectives(self, family: str = "") -> Series:
        """Calls of another `family` are counted apart from the backend's own."""
        if (series := self._series.get(family)) is None:
            count = 0 if family else self._before or 0
            series = self._add(family, self.ranks, self.place.position, count)
            series.count_is_estimate = bool(count) or (bool(family) and self._before is not None)
            # gloo's count includes messages. Without any, ranks that began at one count agree.
            series.witness = scramble(count) if count and not self._has_messages else 0
        return series

    def channel(self, message: Message) -> Series:
        """Return the series of the messages between the same two ranks, with the same tag."""
        # Only the host's backends have tags. A device's match messages by their order alone.
        tag = message.tag if message.tensors[0].is_cpu else "device"
        own, peer = self.place.position, message.peer
        key = (own, peer, tag) if message.sends else (peer, own, tag)
        if (series := self._series.get((*key, message.sends))) is None:
            series = self._add_channel(key, message)
        if peer == ANY_SENDER:
            self._tags_from_anyone.add(message.tag)
        if not message.sends and message.tag in self._tags_from_anyone:
            series.obstacle = _FROM_ANY_RANK
        return series

    def _add_channel(self, key: tuple[int, int, object], message: Message) -> Series:
        self._has_messages = True
        if collectives := self._series.get(""):
            collectives.witness = 0
        if len(self._series) > _MOST_CHANNELS:
            (series := self.collectives("other messages")).obstacle = _TOO_MANY_TAGS
            return series
        ends = [self.ranks[key[0]], self.ranks[key[1]]]
        series = self._add((*key, message.sends), ends, 0 if message.sends else 1)
        series.count_is_estimate = self._before is not None
        return series

    def _add(self, key: object, ranks: Sequence[int], index: int, count: int = 0) -> Series:
        label = "-".join(map(str, key[:3])) if isinstance(key, tuple) else key
        self._uses[own := f"{self._name}/{key}"] += 1
        series = Series(f"{self._name}/{label}/{self._uses[own]}", ranks, index, count)
        return self._series.setdefault(key, series)


def _digest(text: str) -> int:
    data = text.encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
