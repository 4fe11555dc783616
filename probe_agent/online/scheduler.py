"""Whose turn it is to be checked, among the calls of a window.

Calls fall into **groups**: those of one operator whose signatures agree when each size is rounded
to a power of two, so that dynamic shapes make few. Operators take turns, and so do the groups of
each. Their priority is the time since their last check, divided by the root of their bytes, which
gives the least mean wait for the cost. Each turn goes to the group's next call in the pass, which
is how every layer gets one.
"""

import math
import time
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

# Beyond these all is forgotten, which only makes it new again.
MAX_SIGNATURES = 50_000
MAX_GROUPS = 4096
NEVER = -1
# Beside its bytes, a call costs about as much as copying this many.
BYTES_PER_CALL = 256 << 10
_SUSPECT_FACTOR = 4
_SMALL_INTEGER = 16


@dataclass(slots=True, eq=False)
class Group:
    """Calls that take their turns together."""

    operator: str
    index: int  # In the `Turns`.
    next_call: int  # Counted round and round the pass.
    checked_at: float
    size: int  # Of the last call that was sent.
    calls: int = 1  # In the last window that had any.
    tickets: int = 1  # That are left in this window.
    foreseen: bool = False  # Whether this window's plan has allowed for it.


@dataclass(slots=True)
class Signature:
    """An operator with exact dtypes, shapes and layouts."""

    group: Group
    checked: bool = False


class Turns:
    """The plan of a window as plain numbers, by group. Native code can follow it too."""

    def __init__(self) -> None:
        self.calls = array("q", bytes(8 * MAX_GROUPS))  # In this window so far.
        self.taken = array("q", bytes(8 * MAX_GROUPS))  # The number of the next call to take.
        # Its one element changes when the groups are numbered anew.
        self.generation = array("q", [0])


def integer_in_signature(value: int) -> str:
    """Return what an integer adds to a signature.

    A small one is a dimension, a stride or a mode. Other numbers do not pick the kernel.
    It is text, because -1 and -2 have the same hash.
    """
    return str(value) if abs(value) <= _SMALL_INTEGER else "large"


class Scheduler:
    """The groups of one rank, and their turns. A `Sampler` owns it."""

    def __init__(self, rank: int) -> None:
        self.turns = Turns()
        self.signatures_seen = self.signatures_checked = 0
        self.operators_checked: set[str] = set()
        self._rank = rank
        self._began = time.monotonic()
        self._sizes: dict[str, int] = {}  # Of each operator's last call.
        self._signatures: dict[int, Signature] = {}
        self._groups: dict[int, Group] = {}

    @property
    def operators_seen(self) -> int:
        return len(self._sizes)

    def find(self, operator: str, signature: Hashable) -> Signature:
        if (found := self._signatures.get(key := hash((operator, signature)))) is None:
            if len(self._signatures) >= MAX_SIGNATURES:
                self._signatures = {}
            self.signatures_seen += 1
            found = Signature(self._group(operator, hash((operator, _rounded(signature)))))
            self._signatures[key] = found
        return found

    def count_call(self, group: Group) -> bool:
        """Return whether it is this call's turn. If it is not taken, the next one has that."""
        calls, taken, index = self.turns.calls, self.turns.taken, group.index
        calls[index] = number = calls[index] + 1
        if not 0 <= taken[index] < number:
            return False
        taken[index] = number
        return True

    def pass_over(self, group: Group) -> None:
        self.turns.taken[group.index] = NEVER

    def take(self, signature: Signature, in_turn: bool) -> None:
        group = signature.group
        self.operators_checked.add(group.operator)
        self.signatures_checked += not signature.checked
        signature.checked, group.checked_at = True, time.monotonic()
        if in_turn:
            group.next_call, group.tickets = group.next_call + 1, group.tickets - 1
            if group.tickets <= 0:
                self.pass_over(group)

    def note_size(self, group: Group, size: int) -> None:
        group.size = self._sizes[group.operator] = size

    def plan(
        self, expected: Sequence[Group], most: float, may_exceed: bool, suspects: Collection[str]
    ) -> None:
        """Hand out turns, so that those of the `expected` groups come to about `most` bytes.

        With `may_exceed`, a call that is larger than all that can have its turn too.
        """
        priorities = self._priorities(expected, suspects)
        for group in () if may_exceed else priorities:
            if group.size + BYTES_PER_CALL > most:
                priorities[group] = -1.0
        least, total = 0.0, 0
        for group in sorted(expected, key=lambda group: -priorities.get(group, -1.0)):
            if priorities.get(group, -1.0) < 0:
                break
            if (total := total + group.size + BYTES_PER_CALL) >= most:
                least = priorities[group]
                break
        tickets, foreseen = max(int(most // total), 1) if total else 1, set(expected)
        for group, value in priorities.items():
            group.foreseen = group in foreseen
            group.tickets = tickets * (_SUSPECT_FACTOR if group.operator in suspects else 1)
            self.turns.taken[group.index], self.turns.calls[group.index] = NEVER, 0
            if value >= least:
                self._give_turn(group)

    def plan_suspects(
        self, expected: Sequence[Group], suspects: Collection[str], most: int
    ) -> None:
        """Hand out about `most` turns, all to the `expected` groups of suspects."""
        groups = list(self._groups.values())
        for group in groups:
            self.turns.taken[group.index], self.turns.calls[group.index] = NEVER, 0
        queue = [group for group in set(expected) & set(groups) if group.operator in suspects]
        for group in sorted(queue, key=lambda group: group.checked_at)[:most]:
            group.foreseen, group.tickets = True, max(most // len(queue), 1)
            self._give_turn(group)

    def close_window(self) -> list[Group]:
        """Return the groups that had calls since the `plan`."""
        calls = self.turns.calls
        seen = [group for group in list(self._groups.values()) if calls[group.index]]
        for group in seen:
            group.calls = calls[group.index]
        return seen

    def _give_turn(self, group: Group) -> None:
        first = group.next_call % group.calls if group.tickets < group.calls else 0
        self.turns.taken[group.index] = first

    def _priorities(
        self, expected: Sequence[Group], suspects: Collection[str]
    ) -> dict[Group, float]:
        """A group has its operator's wait, divided by its place in that operator's queue.

        A large one would then never have a turn beside small ones, so its own wait counts too.
        """
        now, groups = time.monotonic(), list(self._groups.values())
        roots = {group: math.sqrt(group.size + BYTES_PER_CALL) for group in groups}
        own = {group: (now - group.checked_at) / roots[group] for group in groups}
        queues, checked_at = defaultdict(list), defaultdict[str, float](lambda: self._began)
        for group in sorted(own.keys() & expected, key=own.__getitem__):
            queues[group.operator].append(own[group])
        for group in groups:
            checked_at[group.operator] = max(checked_at[group.operator], group.checked_at)
        priorities, ties = {}, Counter[tuple[str, float]]()
        for group in groups:
            operator, queue = group.operator, queues[group.operator]
            ties[operator, own[group]] += 1
            place = len(queue) - bisect_right(queue, own[group]) + ties[operator, own[group]]
            shared = (now - checked_at[operator]) / roots[group] / place
            factor = _SUSPECT_FACTOR if operator in suspects else 1
            priorities[group] = factor * max(shared, own[group] / (len(queue) or 1))
        return priorities

    def _group(self, operator: str, key: int) -> Group:
        if (group := self._groups.get(key)) is None:
            if len(self._groups) >= MAX_GROUPS:
                self._groups, self._signatures = {}, {}
                self.turns.generation[0] += 1
            index, size = len(self._groups), self._sizes.setdefault(operator, 0)
            # Each rank begins at another layer.
            group = self._groups[key] = Group(operator, index, self._rank, self._began, size)
            self.turns.calls[index] = self.turns.taken[index] = 0
        return group


def _rounded(part: object) -> Hashable:
    if isinstance(part, tuple):
        return tuple(map(_rounded, part))
    return part.bit_length() if type(part) is int else part
