"""The agent's share of the job's time, and the clock by which it is paid out."""

import math
import time

from probe_proto import host

# A short job earns next to nothing, so this much of its first passes' cost is never charged.
HEAD_START_SECONDS = 3.0
# A round has fixed costs, so it waits until the job has earned this much.
_LEAST_ROUND_SECONDS = 0.03


class Budget:
    """The account of what the job has earned and the agent has spent. A `Sampler` owns it.

    Ranks wait for each other, so their costs would add up if each chose its own times. Rounds
    therefore begin at multiples of a power of two seconds on the wall clock.
    """

    def __init__(self, percent: float) -> None:
        self.spent = 0.0
        self.head_start = HEAD_START_SECONDS  # What is left of it.
        self.has_spare_core = True  # For the sidecar, whose work otherwise delays the job.
        self._share = percent / 100
        self._credit = self._settled = self._hooks = 0.0
        self._round_at, self._cpu_at = time.time(), time.process_time()
        self.period = self._period()

    @property
    def earnings(self) -> float:
        """The agent's seconds for one round."""
        return self._share * self.period

    @property
    def in_debt(self) -> bool:
        return self._credit < 0

    def set_percent(self, percent: float) -> None:
        """Start afresh, also after a time in which the budget did not apply."""
        self._share, self._credit, self._settled = percent / 100, 0.0, self.spent
        self.period = self._period()

    def set_hook_seconds(self, seconds: float) -> None:
        """Space the rounds so that hooks of this cost take at most half of each."""
        self._hooks = seconds
        self.period = self._period()

    def round_is_due(self) -> bool:
        """Return whether the clock has passed a tick. A deep debt leaves out every other."""
        period = 2 * self.period if self._credit < -self.earnings else self.period
        return time.time() // period != self._round_at // period

    def seconds_to_tick(self) -> float:
        return -time.time() % self.period

    def begin_round(self) -> float:
        """Return the seconds that it may spend."""
        now, cpu = time.time(), time.process_time()
        elapsed = max(now - self._round_at, 0.0)
        busy = (cpu - self._cpu_at) * (host.local_ranks() or 1)
        self.has_spare_core = busy <= (host.usable_cores() - 0.5) * elapsed
        self._round_at, self._cpu_at = now, cpu
        self.settle()
        earned = elapsed * self._share
        self._credit = min(self._credit + earned, max(earned, 2 * self.earnings))
        return self.earnings if self.in_debt or self.head_start > 0 else self._credit

    def settle(self) -> None:
        """Charge what was spent. What overruns the head start is forgiven, and so is no debt."""
        cost, self._settled = self.spent - self._settled, self.spent
        if self.head_start > 0:
            self.head_start -= cost
        else:
            self._credit -= cost

    def has_head_start(self) -> bool:
        return self.head_start > self.spent - self._settled

    def _period(self) -> float:
        least = max(2 * self._hooks, _LEAST_ROUND_SECONDS) / self._share
        return float(2 ** math.ceil(math.log2(least)))
