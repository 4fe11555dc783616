"""How much of a job was checked, and what that cost it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from probe_server.report.tables import printable
from probe_server.report.wording import percent, several


class Coverage(NamedTuple):
    """summary.json's `coverage`. The defaults are for the keys that an earlier release lacks."""

    share: float | None = None  # Of the whole job's calls. An estimate, if they are `uncounted`.
    uncounted: str = "these results do not record the job's size"  # Empty if all were counted.
    ranks: int = 0  # That the job has, or 0 if that is not known.
    ranks_sampled: int = 0
    steps_known: bool = False  # Whether `steps` are all that those ranks ran.
    # The rest are sums over the ranks.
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
        given = {
            key: type(default)(values[key])
            for key, default in cls._field_defaults.items()
            if key in values and default is not None
        }
        share = values.get("share")
        coverage = cls(None if share is None else float(share), **given)
        return coverage._replace(uncounted=printable(coverage.uncounted))

    def statement(self, checked: int, seen: int) -> str:
        """Say how much was checked. Only a job whose calls were all counted gets a share."""
        if not checked:
            return "No call was checked."
        verb = "was" if checked == 1 else "were"
        if not self.uncounted:
            share = percent(checked / max(seen, checked))
            return f"{checked:,} of {several(seen, 'call')} {verb} checked ({share})."
        known = [f"{several(checked, 'call')} {verb} checked", self._steps(), self._ranks()]
        unknown = f"Their share of the job is not known: {self.uncounted}."
        return f"{', '.join(filter(None, known))}. {unknown}"

    def sampling(self) -> str:
        if not self.signatures:
            return ""
        return (
            f"Sampled, summed over the ranks: {self.operators_sampled:,} of {self.operators:,} "
            f"operators seen, {self.signatures_sampled:,} of {self.signatures:,} signatures."
        )

    def cost(self) -> str:
        """There is none for a dump, whose calls no agent chose."""
        if not self.job_seconds:
            return ""
        share = percent(self.agent_seconds / self.job_seconds)
        return f"The agent took {self.agent_seconds:,.2f} s, or {share} of the job's time."

    def _steps(self) -> str:
        if not self.steps_sampled:
            return ""
        text = f"in {several(self.steps_sampled, 'step')}"
        if self.steps_known:
            text = f"in {self.steps_sampled:,} of {several(self.steps, 'step')}"
        if self.ranks_sampled > 1:
            text += " over all ranks"
        if self.steps_known and self.steps_sampled < self.steps and not self._ranks():
            text += f" ({percent(self.steps_sampled / self.steps)} of the steps)"
        return text

    def _ranks(self) -> str:
        some = self.ranks_sampled < self.ranks
        return f"on {self.ranks_sampled:,} of {self.ranks:,} ranks" if some else ""
