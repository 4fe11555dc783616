"""How much of a job was checked, and what that cost it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Coverage(NamedTuple):
    """summary.json's `coverage`. All but `share` are sums over the ranks."""

    share: float = 0.0  # Of the calls that compute. An estimate, unless every step was sampled.
    steps: int = 0
    steps_sampled: int = 0
    operators: int = 0
    operators_sampled: int = 0
    signatures: int = 0
    signatures_sampled: int = 0
    agent_seconds: float = 0.0
    job_seconds: float = 0.0

    @classmethod
    def from_summary(cls, values: Mapping[str, Any]) -> Coverage:
        defaults = cls._field_defaults.items()
        return cls(**{key: type(zero)(values.get(key, zero)) for key, zero in defaults})

    def sentences(self) -> list[str]:
        """There are none for a dump, whose calls no agent chose."""
        if not self.job_seconds:
            return []
        about = "About " * (self.steps_sampled < self.steps)
        parts = [
            f"{sampled:,} of {total:,} {noun}"
            for noun, sampled, total in (
                ("steps", self.steps_sampled, self.steps),
                ("operators", self.operators_sampled, self.operators),
                ("signatures", self.signatures_sampled, self.signatures),
            )
            if total
        ]
        sampled = f" Sampled, over all ranks: {', '.join(parts)}." * bool(parts)
        return [
            f"{about}{_percent(self.share)} of the calls were checked.{sampled}",
            f"The agent took {self.agent_seconds:,.2f} s, or "
            f"{_percent(self.agent_seconds / self.job_seconds)} of the job's time.",
        ]


def _percent(share: float) -> str:
    """Nearly all is never rounded up to all."""
    return "over 99%" if 0.99 < share < 1 else f"{share * 100:.{3 if share >= 0.1 else 2}g}%"
