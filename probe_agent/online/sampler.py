"""Coverage `sample`: takes the calls whose turn it is, as far as time and the server allow."""

from collections.abc import Collection
from dataclasses import dataclass, field

from probe_agent.online import ring
from probe_agent.online.budget import Budget, sidecar_seconds_per_byte
from probe_agent.online.scheduler import Candidate, Priority, SignatureScheduler, weight
from probe_agent.settings import RING_BYTES, Settings
from probe_proto.call import Fate, Gauge

# What may be unacknowledged before a call is left, beside what fits in memory: for a new signature
# during the head start, and for a new operator, which may never come again.
_EARLY_BYTES = 1 << 30
_NEW_OPERATOR_BYTES = 2 << 30
_NEW_OPERATOR_PATIENCE_SECONDS = 1.0
# Small calls can be hours of replay, and hardly any bytes.
_MOST_LAG_SECONDS = 10.0
_FIRST_GUESS_SECONDS_PER_BYTE = 1e-9


@dataclass
class _Take:
    candidate: Candidate
    seconds: float = 0.0
    size: int = 0


@dataclass
class _Window:
    whole_step: bool
    spare: float  # For new signatures, which no plan can foresee.
    takes: list[_Take] = field(default_factory=list)
    hooks: list[float] = field(default_factory=list)
    calls: int = 0
    found_new: bool = False


class Sampler:
    """The choice of the steps to hook and the calls to take. A `Checker` drives it.

    The `Budget` says how much time a window may cost, and the scheduler whose turn it is.
    """

    def __init__(self, settings: Settings, rank: int) -> None:
        self._scheduler = SignatureScheduler(rank)
        self.budget = Budget(settings.budget)
        self._named_steps = {first for first, _ in settings.steps.ranges}
        self._sending = sidecar_seconds_per_byte()
        # The bytes that can wait for the server, in the sidecar's memory and in its spool.
        memory = self._memory = max((settings.memory_mib << 20) - RING_BYTES, RING_BYTES)
        spool = settings.spool_mib << 20
        self._early_bytes, self._new_operator_bytes = (
            memory + min(more, spool // 2) for more in (_EARLY_BYTES, _NEW_OPERATOR_BYTES)
        )
        self._seconds_per_byte = _FIRST_GUESS_SECONDS_PER_BYTE
        self._window: _Window | None = None
        self._taking: _Take | None = None

    def set_budget(self, percent: float) -> None:
        self.budget.reset_credit()
        self.budget.percent = percent

    def allows_step(self, step: int, in_flight: int, lag: float) -> bool:
        named = step in self._named_steps
        keeps_up = self._server_keeps_up(in_flight, 0.0 if named else lag)
        return keeps_up and self.budget.allows(step, named)

    def allows_part(self, in_flight: int, lag: float) -> bool:
        return self._server_keeps_up(in_flight, lag) and self.budget.allows_part()

    def open_window(self, whole_step: bool, in_flight: int, suspects: Collection[str]) -> None:
        budget = self.budget
        seconds = budget.open_window(whole_step)
        most = max(seconds / self._seconds_per_byte, 0 if budget.early else 1)
        planned = (
            self._scheduler.plan(most, self._memory - in_flight, suspects) * self._seconds_per_byte
        )
        self._window = _Window(whole_step, max(seconds - planned, seconds / 2))

    def close_window(self, whole_step: bool) -> None:
        """Learn from the window. Only a `whole_step` tells what another step's hooks will cost."""
        window, self._window, self._taking = self._window, None, None
        if window is None or not window.calls:
            return
        budget = self.budget
        self._scheduler.close_window()
        if rate := _typical_rate(window.takes):
            # A first call also pays for imports and fresh pages.
            self._seconds_per_byte = min(rate, 2 * self._seconds_per_byte)
        hooks = None
        # Only the calls that were left show what the hooks alone cost.
        if whole_step and window.whole_step and (left := window.calls - len(window.takes)):
            hooks = _sum_without_outliers(window.hooks) * window.calls / left
        wish = self._scheduler.plan(
            budget.usual_capture_seconds / self._seconds_per_byte, self._memory
        )
        budget.close_window(hooks, wish * self._seconds_per_byte, window.found_new)

    def decide(self, operator: str, key: int, writer: ring.Writer) -> Fate:
        if (window := self._window) is None:
            return Fate.OVER_BUDGET
        window.calls, self._taking = window.calls + 1, None
        candidate = self._scheduler.note_call(operator, key)
        if (priority := candidate.priority) is Priority.NONE:
            return Fate.REPEAT
        most_bytes, patience = 2 * self._memory, 0.0  # The plan has allowed for them.
        if priority is Priority.NEW_OPERATOR:
            most_bytes, patience = self._new_operator_bytes, _NEW_OPERATOR_PATIENCE_SECONDS
        elif self.budget.early:
            most_bytes = self._early_bytes
        elif priority is Priority.NEW_SIGNATURE:
            if window.spare <= 0:
                return Fate.OVER_BUDGET
            most_bytes = self._memory
        window.found_new |= candidate.signature.checked_in < 0
        if writer.in_flight >= most_bytes:
            return Fate.SERVER_BEHIND
        if not writer.has_room(patience):
            return Fate.RING_FULL
        self._scheduler.take(candidate)
        self._taking = _Take(candidate)
        window.takes.append(self._taking)
        return Fate.TAKEN

    def spend(self, seconds: float) -> None:
        """Charge a hook's time. Up to the next decision, it is put down to the call last taken."""
        self.budget.spent += seconds
        if (window := self._window) is None:
            return
        if (take := self._taking) is None:
            window.hooks.append(seconds)
            return
        take.seconds += seconds
        if take.candidate.priority is not Priority.PLANNED:
            window.spare -= seconds

    def note_sent(self, size: int) -> None:
        if (take := self._taking) is not None:
            take.size += size
            self._scheduler.note_size(take.candidate, take.size)
        self.spend(size * self._sending)

    def gauges(self, job_seconds: float) -> dict[Gauge, int]:
        scheduler = self._scheduler
        return {
            Gauge.OPERATORS: scheduler.operators_seen,
            Gauge.OPERATORS_TAKEN: len(scheduler.operators_checked),
            Gauge.SIGNATURES: scheduler.signatures_seen,
            Gauge.SIGNATURES_TAKEN: scheduler.signatures_checked,
            Gauge.AGENT_MICROSECONDS: max(round(self.budget.spent * 1e6), 0),
            Gauge.JOB_MICROSECONDS: round(job_seconds * 1e6),
        }

    def _server_keeps_up(self, in_flight: int, lag: float) -> bool:
        if self.budget.early:
            return in_flight < self._early_bytes
        return in_flight < self._memory // 2 and lag < _MOST_LAG_SECONDS


def _sum_without_outliers(times: list[float]) -> float:
    """Return their sum, with the outliers clipped that preemption causes."""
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
