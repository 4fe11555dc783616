"""Finds the parts that belong together, and tells when the others will not come.

A job that is started again counts its collectives from 0, so a group and a number are not enough.
Two rules keep its runs apart. No part of a join was sent before the start of another had begun.
And starts that have once been joined are a **cohort**, which is joined with no other start.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from probe_proto import indices
from probe_proto.call import Site
from probe_proto.codec import Label, Membership
from probe_server.limits import Limits
from probe_server.report.folder import ResultWriter
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start, parse_choice
from probe_server.report.wording import named

_COHORT = "cohort"
_PARTS_A_START = 32  # A large job may keep so many waiting, whatever the limit.
_LEFT_AFTER_EVICTION = 0.95
# Names come from the wire, so what is kept by name needs a bound.
_MOST_REMEMBERED = 200_000
_MOST_RUNS = 64  # Of a job, whose parts of one call may wait side by side.

Members = tuple[range, ...]


class Group(NamedTuple):
    name: str
    members: Members


@dataclass(eq=False, slots=True)
class StoredPart:
    """A part whose record is in the store, under `key`."""

    key: str
    start: str
    membership: Membership
    size: int
    written: bool = False  # Whether it has its row.

    def saved(self) -> list[Any]:
        (operator, site), group, number, members, *rest = self.membership
        runs = [(run.start, run.stop, run.step) for run in members]
        return [self.start, self.size, self.written, operator, site, group, number, runs, *rest]

    @classmethod
    def restored(cls, key: str, saved: list[Any]) -> StoredPart:
        start, size, written, operator, site, group, number, runs, *rest = saved
        label, members = Label(operator, Site(**site)), tuple(range(*run) for run in runs)
        return cls(key, start, Membership(label, group, number, members, *rest), size, written)


@dataclass(eq=False, slots=True)
class Join:
    """The parts of one collective, or of one comparison of replicas, as far as they have come."""

    group: Group
    number: int
    first: StoredPart
    expected: int  # The members that can send to this server.
    unserved: str  # Why the others cannot.
    since: float  # The latest among its parts.
    sent_at: float  # The earliest.
    parts: dict[int, StoredPart] = field(default_factory=dict)  # By position among the members.
    size: int = 0
    is_waiting: bool = True


class WaitingParts:
    """One job's incomplete joins. It holds no record, and is used on the event loop."""

    def __init__(self, store: ResultWriter, ledger: Ledger, limits: Limits) -> None:
        self._store, self._ledger, self._limits = store, ledger, limits
        self._joins: dict[tuple[Group, int], list[Join]] = {}
        self._parts = self._bytes = 0
        self._cohorts: dict[tuple[Members, str], str] = {}  # Named after their first start.
        # By start, the highest number that it has sent in a group, and when.
        self._latest: OrderedDict[tuple[Group, str], tuple[int, float]] = OrderedDict()
        self._by_rank: dict[int, dict[str, Start]] = {}
        self._starts_seen = 0

    def resume(self) -> None:
        for runs, starts in self._store.load(_COHORT).values():
            self._note_cohort(tuple(range(*run) for run in runs), starts)

    @property
    def joins(self) -> list[Join]:
        """The oldest first."""
        return list(chain.from_iterable(self._joins.values()))

    def __bool__(self) -> bool:
        return bool(self._joins)

    def add(self, part: StoredPart) -> Join | None:
        """Return the part's join if that is complete now. It is then no longer waiting."""
        new = part.membership
        group = Group(new.group, new.members)
        candidates = self._joins.setdefault((group, new.number), [])
        fitting = (each for each in candidates[-_MOST_RUNS:] if self._fits(each, part))
        if (join := next(fitting, None)) is None:
            chosen = self._ledger.starts[part.start].chosen_ranks
            served = _served(new.members, chosen, self._ledger.expected_ranks)
            candidates.append(
                join := Join(group, new.number, part, *served, new.since, new.sent_at)
            )
        join.parts[new.position] = part
        join.since, join.sent_at = max(join.since, new.since), min(join.sent_at, new.sent_at)
        join.size += part.size
        self._parts, self._bytes = self._parts + 1, self._bytes + part.size
        latest = self._latest.pop((group, part.start), (0, 0.0))
        self._latest[group, part.start] = max(latest, (new.number, new.sent_at))
        if len(self._latest) > _MOST_REMEMBERED:
            self._latest.popitem(last=False)
        if len(join.parts) < join.expected:
            return None
        self.remove(join)
        self._form_cohort(join)
        return join

    def remove(self, join: Join) -> None:
        candidates = self._joins[key := (join.group, join.number)]
        candidates.remove(join)
        if not candidates:
            del self._joins[key]
        join.is_waiting = False
        self._parts, self._bytes = self._parts - len(join.parts), self._bytes - join.size

    def evict(self) -> Iterator[Join]:
        """Remove and yield joins, if too much is waiting.

        The newest go, since a rank that lags needs the oldest first. They are taken from the group
        that holds most, so that a rank which never comes does not crowd out the other groups.
        """
        if self._load <= 1:
            return
        by_group: dict[Group, list[Join]] = {}
        held: Counter[Group] = Counter()
        for join in self.joins:
            by_group.setdefault(join.group, []).append(join)
            held[join.group] += len(join.parts)
        for group, _ in held.most_common():
            while by_group[group] and self._load > _LEFT_AFTER_EVICTION:
                self.remove(join := by_group[group].pop())
                yield join

    @property
    def _load(self) -> float:
        most = max(self._limits.waiting_parts, _PARTS_A_START * len(self._ledger.starts))
        return max(self._parts / most, self._bytes / self._limits.waiting_bytes)

    def missing(self, join: Join) -> Iterator[int]:
        """Yield the ranks that a join waits for."""
        chosen = parse_choice(self._ledger.starts[join.first.start].chosen_ranks)
        for position, rank in enumerate(chain.from_iterable(join.group.members)):
            if position not in join.parts and _is_served(rank, chosen, self._ledger.expected_ranks):
                yield rank

    def why_hopeless(self, join: Join) -> str:
        """Return why none of the parts that a join lacks will come, or "" while one may."""
        ranks = []
        for rank in self.missing(join):
            if not (self._has_ended(rank, join) or self._has_passed(rank, join)):
                return ""
            ranks.append(rank)
        return f"{_named(ranks)} did not sample this call, or had stopped checking by then"

    def why_incomplete(self, join: Join) -> str:
        """Say what has become of a rank that a join waits for."""
        rank = next(self.missing(join), 0)
        starts = self._starts_of(rank).values()
        if not starts:
            return f"rank {rank} has not connected to this server"
        if not all(start.ended for start in starts):
            return f"rank {rank}'s stream has not come this far"
        return f"rank {rank} sent no part of this call in this run of the job"

    def _fits(self, join: Join, part: StoredPart) -> bool:
        new, members = part.membership, join.group.members
        return (
            new.position not in join.parts
            and max(join.since, new.since) <= min(join.sent_at, new.sent_at)
            and self._cohorts.get((members, part.start))
            == self._cohorts.get((members, join.first.start))
        )

    def _form_cohort(self, join: Join) -> None:
        members, room = join.group.members, len(self._cohorts) < _MOST_REMEMBERED
        if len(join.parts) > 1 and room and (members, join.first.start) not in self._cohorts:
            self._note_cohort(members, starts := [part.start for part in join.parts.values()])
            runs = [(run.start, run.stop, run.step) for run in members]
            self._store.put(_COHORT, join.first.key, (runs, starts))

    def _note_cohort(self, members: Members, starts: list[str]) -> None:
        self._cohorts.update(((members, start), starts[0]) for start in starts)

    def _has_ended(self, rank: int, join: Join) -> bool:
        """Whether the rank has run as often as the one that waits for it, each time to its end."""
        theirs = self._starts_of(rank).values()
        ours = self._starts_of(self._ledger.starts[join.first.start].rank)
        return len(theirs) >= max(len(ours), 1) and all(start.ended for start in theirs)

    def _has_passed(self, rank: int, join: Join) -> bool:
        """Whether it has sent a later part much later. Parts are a little out of order."""
        for start in self._starts_of(rank):
            number, sent_at = self._latest.get((join.group, start), (0, 0.0))
            if number > join.number and sent_at > join.sent_at + self._limits.rank_seconds:
                members = join.group.members
                cohort = self._cohorts.get((members, start))
                if cohort and cohort == self._cohorts.get((members, join.first.start)):
                    return True
        return False

    def _starts_of(self, rank: int) -> Mapping[str, Start]:
        """Leave out a process that ran alone, such as a script's preparation."""
        starts = self._ledger.starts
        if self._starts_seen < len(starts):
            for name, start in islice(starts.items(), self._starts_seen, None):
                self._by_rank.setdefault(start.rank, {})[name] = start
            self._starts_seen = len(starts)
        return {
            name: start
            for name, start in self._by_rank.get(rank, {}).items()
            if not (start.withdrawn or (start.ended and start.world_size < 2))
        }


def _is_served(rank: int, chosen: tuple[indices.Span, ...], listed: frozenset[int]) -> bool:
    return rank in indices.Indices(chosen) and (not listed or rank in listed)


@lru_cache(maxsize=4096)
def _served(members: Members, chosen_ranks: str, listed: frozenset[int]) -> tuple[int, str]:
    """Return how many members can send to this server, and why the others cannot."""
    size, chosen = sum(map(len, members)), parse_choice(chosen_ranks)
    ranks = chain.from_iterable(members) if chosen or listed else ()
    if not (others := [rank for rank in ranks if not _is_served(rank, chosen, listed)]):
        return size, ""
    why = f"the agent's --ranks or this server's --rank-list leaves out {_named(others)}"
    return size - len(others), why


def _named(ranks: list[int]) -> str:
    return named("rank", indices.spans_of(ranks))
