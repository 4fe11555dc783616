"""Whose turn it is to be checked, among the calls of a sampled step.

A step is seen call by call, so the plan for it is made from the steps sampled before. A signature
that came in both of the last two is steady, and has turns of its own. An operator's other calls
share theirs, so dynamic shapes cannot crowd out the rest. Each turn goes to the next of its calls
in the step, which is how every layer gets one.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

# With dynamic shapes there is no end of signatures. Forgetting one only makes it new again.
MAX_SIGNATURES = 50_000
# Beside its bytes, a call costs about as much as copying this many.
_BYTES_PER_CALL = 256 << 10
_SMALL_INTEGER = 16


class Priority(Enum):
    """The reason to check a call, if there is one."""

    NEW_OPERATOR = auto()
    PLANNED = auto()
    NEW_SIGNATURE = auto()
    NONE = auto()


@dataclass(slots=True, eq=False)
class Group:
    """The calls of one signature, or those of one operator that have no steady signature."""

    operator: str
    turn: int
    checked_in: int = -1  # The window.
    seen_in: int = -2
    steady: bool = False
    calls: int = 0  # In this window so far.
    expected: int = 0
    first: int = 0  # The plan: `tickets` calls, from this one on.
    tickets: int = 0
    size: int = 0  # Of the last call that was sent.


class Candidate(NamedTuple):
    """A call that has been seen, and is yet to be taken or left."""

    priority: Priority
    signature: Group
    group: Group


def integer_in_signature(value: int) -> str:
    """Return what an integer adds to a signature.

    A small one is a dimension, a stride or a mode. Other numbers do not pick the kernel.
    It is text, because -1 and -2 have the same hash.
    """
    return str(value) if abs(value) <= _SMALL_INTEGER else "large"


def weight(size: int) -> int:
    """Return what a call of `size` bytes costs the job, in bytes copied."""
    return size + _BYTES_PER_CALL


class SignatureScheduler:
    """The plan of which signatures each window checks. A `Sampler` owns it."""

    def __init__(self, rank: int) -> None:
        self.signatures_seen = self.signatures_checked = 0
        self.operators_checked: set[str] = set()
        self._rank = rank
        self._window = 0
        self._signatures: dict[int, Group] = {}
        self._unsteady: dict[str, Group] = {}
        self._seen: list[Group] = []
        self._queue: list[Group] = []

    @property
    def operators_seen(self) -> int:
        return len(self._unsteady)

    def note_call(self, operator: str, key: int) -> Candidate:
        """Note a call with the signature `key`."""
        if (signature := self._signatures.get(key)) is None:
            signature = self._learn(operator, key)
        group = signature if signature.steady else self._unsteady[operator]
        self._count(signature)
        if group is not signature:
            self._count(group)
        if operator not in self.operators_checked:
            priority = Priority.NEW_OPERATOR
        elif group.tickets and (group.calls - 1 - group.first) % group.expected < group.tickets:
            priority = Priority.PLANNED if group.calls <= group.expected else Priority.NONE
        else:
            priority = Priority.NEW_SIGNATURE if signature.checked_in < 0 else Priority.NONE
        return Candidate(priority, signature, group)

    def take(self, candidate: Candidate) -> None:
        priority, signature, group = candidate
        self.operators_checked.add(signature.operator)
        self.signatures_checked += signature.checked_in < 0
        signature.checked_in = self._window
        served = group if priority is Priority.PLANNED else signature
        served.checked_in = self._window
        served.turn += 1

    def note_size(self, candidate: Candidate, size: int) -> None:
        candidate.signature.size = self._unsteady[candidate.signature.operator].size = size

    def close_window(self) -> None:
        """Learn from the calls since the last window ended."""
        if not self._seen:
            return
        for group in self._queue:
            group.tickets, group.steady = 0, False
        self._queue = []
        for group in self._seen:
            shared = group is self._unsteady[group.operator]
            group.steady = not shared and group.seen_in == self._window - 1
            group.seen_in, group.expected, group.calls = self._window, group.calls, 0
            if group.steady or shared:
                self._queue.append(group)
        self._queue.sort(key=lambda group: group.checked_in)
        self._seen = []
        self._window += 1

    def plan(self, most_weight: float, most_bytes: int, suspects: Collection[str] = ()) -> int:
        """Hand out turns for the next window, and return their weight.

        The first is given whatever it weighs, or a large call would never have one. Suspects get
        up to half. The rest goes to what was never checked, and then to the longest unchecked.
        """
        for group in self._queue:
            group.tickets, group.first = 0, group.turn % group.expected
        total = size = 0
        suspected = [group for group in self._queue if group.operator in suspects]
        for groups, share in (suspected, 0.5), (self._queue, 1.0):
            owed = most_weight > 0
            while groups := [group for group in groups if group.tickets < group.expected]:
                served = []
                for group in groups:
                    more = group.size or self._unsteady[group.operator].size
                    fits = total + weight(more) <= most_weight * share
                    if owed or (fits and size + more <= most_bytes * share):
                        group.tickets += 1
                        total, size, owed = total + weight(more), size + more, False
                        served.append(group)
                groups = served
        return total

    def _count(self, group: Group) -> None:
        if not group.calls and len(self._seen) < MAX_SIGNATURES:
            self._seen.append(group)
        elif not group.calls:
            return
        group.calls += 1

    def _learn(self, operator: str, key: int) -> Group:
        if len(self._signatures) >= MAX_SIGNATURES:
            steady = (item for item in list(self._signatures.items()) if item[1].steady)
            self._signatures = dict(islice(steady, MAX_SIGNATURES // 2))
        if operator not in self._unsteady:
            self._unsteady[operator] = Group(operator, self._rank + 1)
        self.signatures_seen += 1
        # Each rank begins at another layer.
        signature = self._signatures[key] = Group(operator, self._rank)
        return signature
