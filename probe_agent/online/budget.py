"""The agent's share of the job's time: which steps are sampled, and what each may cost.

The job earns credit as it runs, and the agent's measured time uses it up. A **window** is a stretch
with the hooks installed: one step, or part of a very long one.
"""

import math
import time
from collections import deque
from collections.abc import Callable

from probe_proto import host

# Start-up happens only once, and a short job earns next to nothing. So the first windows are free.
HEAD_START_SECONDS = 5.0
_HEAD_START_WINDOWS = range(3, 9)  # At least, and at most.
# Hooks cost the same whatever they take, so windows are made few and full.
_CAPTURE_PER_HOOKS = 4
_LEAST_WINDOW_SECONDS = 0.005
# A step's hooks are cut short after this long, or after twice what they took before.
_LONG_STEP_SECONDS = 2.0
_PART_SECONDS = 0.05
# A quick job earns a window only every thousand steps. So at these steps, if it has had none since
# the one before, it may borrow against its next minute.
_MILESTONES = frozenset(64 * 4**power for power in range(8))
_BORROWED_SECONDS = 60.0
# With no more than these, the sidecar has no core of its own.
_FEW_CORES = 4
_SIDECAR_SECONDS_PER_BYTE = 1.5e-9  # About what `benchmarks.transport` measures.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def sidecar_seconds_per_byte() -> float:
    """Return what sending costs the job, which is nothing if the sidecar has a core."""
    return _SIDECAR_SECONDS_PER_BYTE if host.usable_cores() <= _FEW_CORES else 0.0


class Budget:
    """The account of what the job has earned and the agent has spent. A `Sampler` owns it."""

    def __init__(self, percent: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.percent = percent
        self.spent = 0.0
        self._clock = clock
        self._settled_at = self._step_began = clock()
        self._settled = self._credit = 0.0
        self._head_start, self._early_windows = HEAD_START_SECONDS, 0
        self._hooks: deque[float] = deque([0.0], maxlen=3)
        self._measured = False
        self._steps: deque[float] = deque(maxlen=64)
        self._step_seconds = 0.0
        self._windows = deque([_LEAST_WINDOW_SECONDS], maxlen=4)  # What each was expected to cost.
        self._limit = math.inf
        self._last_step = 0  # That was allowed.
        self._borrows = False

    @property
    def early(self) -> bool:
        """Whether the head start lasts."""
        return self._head_start > self.spent - self._settled

    @property
    def hook_seconds(self) -> float:
        """What a step's hooks cost. The least of a few, so that one outlier does not set it."""
        return min(self._hooks)

    @property
    def usual_capture_seconds(self) -> float:
        return max(_CAPTURE_PER_HOOKS * self.hook_seconds, _LEAST_WINDOW_SECONDS)

    @property
    def overrun(self) -> bool:
        """Whether the hooks have been in for too long."""
        return self.spent > self._limit

    def renew_head_start(self) -> None:
        """Restore the head start as training begins, since loading may have used it up."""
        self._settle()
        self._head_start, self._early_windows = HEAD_START_SECONDS, 0
        self._credit = max(self._credit, 0.0)
        self._limit = self.spent + HEAD_START_SECONDS + _LONG_STEP_SECONDS

    def end_step(self) -> None:
        now = self._clock()
        if len(self._steps) == self._steps.maxlen:
            self._step_seconds -= self._steps[0]
        self._steps.append(now - self._step_began)
        self._step_seconds += self._steps[-1]
        self._step_began = now

    def allows(self, step: int, named: bool) -> bool:
        """Return whether to hook `step`. One `named` by --steps is, unless the credit is negative.

        Ranks wait for each other, so their costs would add up if each had its own steps. They all
        draw from one sequence, which is evenly spread and follows no period of the job's.
        """
        allowed = self.early or self._affords(step, named)
        overdue = step in _MILESTONES and self._last_step <= step // 4
        self._borrows = overdue and self._settle() > -_BORROWED_SECONDS * self.percent / 100
        if allowed or self._borrows:
            self._last_step = step
        return allowed or self._borrows

    def allows_part(self) -> bool:
        """Return whether to open another window, in a step that has outlasted the others."""
        endless = self._clock() - self._step_began > 2 * max(self._steps, default=0)
        return endless and (self.early or self._settle() >= _PART_SECONDS)

    def open_window(self, whole_step: bool) -> float:
        """Return the seconds that the window may spend on capturing, beside the head start."""
        borrowed = self.hook_seconds + self.usual_capture_seconds / 2 if self._borrows else 0.0
        credit, self._borrows = max(self._settle(), borrowed), False
        hooks = self.hook_seconds if whole_step else credit / 2
        grace = max(_LONG_STEP_SECONDS, 2 * hooks) if whole_step else 0.0
        self._limit = self.spent + self._head_start + credit + grace
        return max(credit - hooks, 0.0)

    def close_window(self, hooks: float | None, next_captures: float, found_new: bool) -> None:
        """Settle a window. `hooks` is what they cost, if that tells anything of a whole step."""
        if hooks is not None:
            if self.overrun or not self._measured:
                self._hooks.clear()
            self._hooks.append(hooks)
            self._measured = True
        self._windows.append(max(self.hook_seconds + next_captures, _LEAST_WINDOW_SECONDS))
        self._settle()
        self._limit = math.inf
        self._early_windows += 1
        enough = _HEAD_START_WINDOWS[-1 if found_new else 0]
        if self._early_windows >= enough:
            self._head_start = 0.0

    def reset_credit(self) -> None:
        """Start afresh, after a time in which the budget did not apply."""
        self._settle()
        self._credit = 0.0

    def _affords(self, step: int, named: bool) -> bool:
        credit, cost = self._settle(), self._windows[-1]
        if named:
            return credit >= 0
        pace = self._earned_per_step / cost * (2 if credit > 2 * cost else 1)
        return (step * _GOLDEN_RATIO) % 1 < pace and credit >= self.hook_seconds

    @property
    def _earned_per_step(self) -> float:
        return self.percent / 100 * self._step_seconds / max(len(self._steps), 1)

    def _settle(self) -> float:
        now, cost = self._clock(), self.spent - self._settled
        free = min(cost, self._head_start)
        self._head_start -= free
        self._credit += (now - self._settled_at - cost) * self.percent / 100 - (cost - free)
        # Or a long pause would be followed by a long stall.
        most = max(3 * max(self._windows), 2 * self._earned_per_step, 2 * _PART_SECONDS)
        self._credit = min(self._credit, most)
        self._settled_at, self._settled = now, self.spent
        return self._credit
