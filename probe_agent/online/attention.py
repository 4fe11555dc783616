"""The close checking of the passes that follow an anomaly, and what it may cost.

It has an account of its own, apart from the budget.
"""

import time

from probe_agent.online.budget import Budget

PASSES = 2
SECONDS_PER_ANOMALY = 1.0
# The account begins with this much and holds no more. It earns as much again as the budget.
MOST_SECONDS = 3.0


class Attention:
    """Which calls an anomaly has drawn attention to. A `Sampler` owns it."""

    def __init__(self, budget: Budget) -> None:
        self.spent = 0.0
        self._budget = budget
        self._credit, self._settled, self._settled_at = MOST_SECONDS, 0.0, time.monotonic()
        self._passes = 0
        self._allowed = 0.0  # What `spent` may come to.
        self._module = ""
        self._takes_all = False

    @property
    def is_due(self) -> bool:
        """Whether the next pass is to have a window."""
        return self._passes > 0 and self.spent < self._allowed

    def draw(self, module: str) -> None:
        """Note an anomaly that began in `module`, or outside any."""
        now, share = time.monotonic(), self._budget.earnings / self._budget.period
        balance = (now - self._settled_at) * share - (self.spent - self._settled)
        self._credit = min(self._credit + balance, MOST_SECONDS)
        self._settled, self._settled_at = self.spent, now
        if self._credit >= SECONDS_PER_ANOMALY:
            self._passes, self._allowed = PASSES, self.spent + SECONDS_PER_ANOMALY
            self._module = module

    def begin_pass(self, seconds: float) -> None:
        """`seconds` is about what all of its calls would cost."""
        self._takes_all = seconds * self._passes <= self._allowed - self.spent
        self._passes -= 1

    def wants(self, module: str) -> bool:
        """Return whether to take a call of that module, whether or not it is its turn."""
        focus = self._module
        inside = module == focus or module.startswith(f"{focus}.")
        return (self._takes_all or inside) and self.spent < self._allowed
