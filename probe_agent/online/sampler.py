"""Coverage `sample`: takes the calls whose turn it is, as far as time and the server allow."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from probe_agent.online.budget import Budget
from probe_agent.online.scheduler import Candidate, Claim, SignatureScheduler, weight
from probe_proto.call import Fate

# What may be unacknowledged before a call is left, beside what fits in memory: for a new signature
# during the head start, and for a new operator, which may never come again.
_EARLY_BYTES = 1 << 30
_NEW_OPERATOR_BYTES = 2 << 30
_NEW_OPERATOR_PATIENCE_SECONDS = 1.0
# Small calls can be hours of replay, and hardly any bytes.
_MOST_LAG_SECONDS = 10.0
_FIRST_GUESS_SECONDS_PER_BYTE = 1e-9


class Pipe(Protocol):
    """The way to the server, as the job sees it."""

    @property
    def in_flight(self) -> int: ...
    def has_room(self, patience: float = 0.0) -> bool: ...


@dataclass
class _Take:
    candidate: Candidate
    seconds: float = 0.0
    size: int = 0


@dataclass
class _Visit:
    whole_step: bool
    spare: float  # For new signatures, which no plan can foresee.
    takes: list[_Take] = field(default_factory=list)
    hooks: list[float] = field(default_factory=list)
    calls: int = 0
    found_new: bool = False


class Sampler:
    def __init__(self, budget: Budget, rank: int, memory: int, spool: int) -> None:
        """`memory` and `spool` are the bytes that can wait for the server in each."""
        self.rota = SignatureScheduler(rank)
        self._budget = budget
        self._memory = memory
        self._early_bytes, self._new_operator_bytes = (
            memory + min(more, spool // 2) for more in (_EARLY_BYTES, _NEW_OPERATOR_BYTES)
        )
        self._seconds_per_byte = _FIRST_GUESS_SECONDS_PER_BYTE
        self._visit: _Visit | None = None
        self._taking: _Take | None = None

    def server_keeps_up(self, in_flight: int, lag: float = 0.0) -> bool:
        if self._budget.early:
            return in_flight < self._early_bytes
        return in_flight < self._memory // 2 and lag < _MOST_LAG_SECONDS

    def begin_visit(self, whole_step: bool, in_flight: int, suspects: Collection[str]) -> None:
        budget = self._budget
        seconds = budget.begin_visit(whole_step)
        most = max(seconds / self._seconds_per_byte, 0 if budget.early else 1)
        planned = self.rota.plan(most, self._memory - in_flight, suspects) * self._seconds_per_byte
        self._visit = _Visit(whole_step, max(seconds - planned, seconds / 2))

    def end_visit(self, whole_step: bool) -> None:
        """`whole_step` is false if its calls say nothing of what another step's hooks cost."""
        visit, self._visit, self._taking = self._visit, None, None
        if visit is None or not visit.calls:
            return
        budget = self._budget
        self.rota.end_visit()
        if rate := _typical_rate(visit.takes):
            # A first call also pays for imports and fresh pages.
            self._seconds_per_byte = min(rate, 2 * self._seconds_per_byte)
        hooks = None
        # Only the calls that were left show what the hooks alone cost.
        if whole_step and visit.whole_step and (left := visit.calls - len(visit.takes)):
            hooks = _without_hiccups(visit.hooks) * visit.calls / left
        wish = self.rota.plan(budget.usual_capture_seconds / self._seconds_per_byte, self._memory)
        budget.end_visit(hooks, wish * self._seconds_per_byte, visit.found_new)

    def decide(self, operator: str, key: int, pipe: Pipe) -> Fate:
        if (visit := self._visit) is None:
            return Fate.OVER_BUDGET
        visit.calls, self._taking = visit.calls + 1, None
        candidate = self.rota.look(operator, key)
        if (claim := candidate.claim) is Claim.NONE:
            return Fate.REPEAT
        most_bytes, patience = 2 * self._memory, 0.0  # The plan has allowed for them.
        if claim is Claim.NEW_OPERATOR:
            most_bytes, patience = self._new_operator_bytes, _NEW_OPERATOR_PATIENCE_SECONDS
        elif self._budget.early:
            most_bytes = self._early_bytes
        elif claim is Claim.NEW_SIGNATURE:
            if visit.spare <= 0:
                return Fate.OVER_BUDGET
            most_bytes = self._memory
        visit.found_new |= candidate.signature.checked_in < 0
        if pipe.in_flight >= most_bytes:
            return Fate.SERVER_BEHIND
        if not pipe.has_room(patience):
            return Fate.RING_FULL
        self.rota.take(candidate)
        self._taking = _Take(candidate)
        visit.takes.append(self._taking)
        return Fate.TAKEN

    def note_time(self, seconds: float) -> None:
        """Time up to the next decision is put down to the call that was last taken."""
        if (visit := self._visit) is None:
            return
        if (take := self._taking) is None:
            visit.hooks.append(seconds)
            return
        take.seconds += seconds
        if take.candidate.claim is not Claim.PLANNED:
            visit.spare -= seconds

    def note_size(self, size: int) -> None:
        if (take := self._taking) is not None:
            take.size += size
            self.rota.note_size(take.candidate, take.size)


def _without_hiccups(times: list[float]) -> float:
    """Return their sum. What the job was kept from the processor for would not come again."""
    most = 2 * sorted(times)[len(times) * 9 // 10] if times else 0.0
    return sum(min(seconds, most) for seconds in times)


def _typical_rate(takes: list[_Take]) -> float:
    """Return the seconds per byte of the median byte, which one slow call does not move."""
    rates = sorted((take.seconds / weight(take.size), weight(take.size)) for take in takes)
    left = sum(size for _, size in rates) / 2
    for rate, size in rates:
        if (left := left - size) <= 0:
            return rate
    return 0.0
