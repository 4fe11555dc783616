"""How delivery is getting on. A transport writes it, and the sidecar's main thread reads it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

# Work on one call counts as progress for this long, so a server that dies at the same call again
# and again cannot hold the job.
_LONGEST_CALL_SECONDS = 600.0


class Diagnosis(NamedTuple):
    text: str
    certain: bool  # True if waiting cannot help.


@dataclass
class Progress:
    advanced: float = field(default_factory=time.monotonic)
    acknowledged: float = field(default_factory=time.monotonic)
    trouble: Diagnosis | None = None
    counts: dict[str, int] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)  # Replaced whole, never changed.
    gaps: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)  # As JSON, if they were asked for.

    def advance(self) -> None:
        """Note that more was acknowledged, or that nothing waits."""
        self.advanced = self.acknowledged = time.monotonic()

    def work(self) -> None:
        """Note that the server is busy with a call of ours."""
        self.advanced = min(time.monotonic(), self.acknowledged + _LONGEST_CALL_SECONDS)
