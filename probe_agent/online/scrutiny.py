"""The harder checking of suspect operators, and what it may cost.

It has an account of its own, apart from the budget. That pays for windows between the rounds, in
which only suspects have turns, and for the reruns of their calls.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

from probe_agent.online.budget import Budget
from probe_agent.online.sidecar_client import SidecarClient

# So much may be spent at once. After that it has this many times the budget's share of the time.
BURST_SECONDS = 3.0
TIMES_THE_BUDGET = 10
# An operator is given up after either, even if the server still asks for it.
MOST_SECONDS = 30.0
MOST_CALLS = 2048
# A call that cannot be run again tells less, and counts as this many.
_WITHOUT_RERUN = 8
# It is paid at multiples of this on the wall clock, so that ranks in step spend it together.
_PAY_SECONDS = 8.0
# After so many calls it waits for their verdicts, which may settle the blame.
_CALLS_IN_A_BATCH = 256
_FIRST_GUESS_SECONDS = 0.05


@dataclass
class _Use:
    calls: int = 0
    seconds: float = 0.0


class Scrutiny:
    """The suspects of one rank, and their account. A `Sampler` owns it."""

    def __init__(self, budget: Budget) -> None:
        self.spent = 0.0
        self.operators: Collection[str] = ()  # That are to be checked harder now.
        self._budget = budget
        self._uses: dict[str, _Use] = {}
        self._credit, self._settled = BURST_SECONDS, 0.0
        self._paid_at = time.time() // _PAY_SECONDS
        self._calls = self._in_batch = 0
        self._waits = False

    @property
    def affordable_calls(self) -> int:
        """About how many calls the account can pay for now. At least one."""
        each = (self.spent + _FIRST_GUESS_SECONDS) / (self._calls + 1)
        return max(min(int(self._credit / each), _CALLS_IN_A_BATCH), 1)

    @property
    def is_overdrawn(self) -> bool:
        return self.spent - self._settled > self._credit

    def is_due(self, sidecar: SidecarClient | None) -> bool:
        """Take up the server's suspects, and return whether any is to be checked harder now."""
        if sidecar is None or not ((suspects := sidecar.findings.suspects) or self._uses):
            return False
        self._settle()
        self._uses = {operator: self._uses.get(operator) or _Use() for operator in suspects}
        self.operators = {
            operator
            for operator, use in self._uses.items()
            if use.calls < MOST_CALLS and use.seconds < MOST_SECONDS
        }
        if self._in_batch >= _CALLS_IN_A_BATCH:
            self._in_batch, self._waits = 0, True
            sidecar.mark()
        self._waits = self._waits and sidecar.lag > 0
        return bool(self.operators) and self._credit > 0 and not self._waits

    def note_call(self, operator: str, rerun: bool) -> int:
        """Count a call that was taken, and return its operator's count."""
        self._calls, self._in_batch = self._calls + 1, self._in_batch + 1
        use = self._uses.get(operator) or _Use()
        use.calls += 1 if rerun else _WITHOUT_RERUN
        return use.calls

    def _settle(self) -> None:
        cost, self._settled = self.spent - self._settled, self.spent
        for operator in self.operators:
            if use := self._uses.get(operator):
                use.seconds += cost / len(self.operators)
        now = time.time() // _PAY_SECONDS
        share = min(TIMES_THE_BUDGET * self._budget.earnings / self._budget.period, 0.5)
        earned = max(now - self._paid_at, 0) * _PAY_SECONDS * share
        self._credit, self._paid_at = min(self._credit - cost + earned, BURST_SECONDS), now
