"""How much of a job was checked, in calls, ranks and steps, and what that cost it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from probe_proto.call import Fate, Gauge
from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_server.report import spans
from probe_server.report.spans import Span
from probe_server.report.tables import printable
from probe_server.report.wording import named, percent, several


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


if TYPE_CHECKING:
    from probe_server.report.ledger import Start

# In place of an agent's coverage. The dump is then the whole of what there is to check.
DUMP = "dump"


class Extent:
    def __init__(self, starts: Iterable[Start], expected_ranks: Collection[int]) -> None:
        """`expected_ranks` are those of the server's --rank-list, which takes no other."""
        self.starts = [start for start in starts if not start.withdrawn]
        self.is_dump = any(start.coverage == DUMP for start in self.starts)
        self.came = spans.of(start.rank for start in self.starts)
        self.ended_early = [s for s in self.starts if s.tally.get(Gauge.ENDED_EARLY)]
        world = max((start.world_size for start in self.starts), default=0)
        whole, choices = [(0, world - 1)], {start.chosen_ranks for start in self.starts}
        chosen = [span for text in choices for span in _parsed(text) or whole]
        self.absent_ranks = spans.without(spans.of(expected_ranks) or chosen, self.came)
        known = spans.joined([*whole, *chosen, *self.came, *self.absent_ranks])
        self.unchosen_ranks = spans.without(known, [*self.came, *self.absent_ranks])
        # With no sign of any other rank, the job is taken to be what came.
        alone = not any(choices) and len(known) == 1 and known[0][0] == 0
        self.ranks = spans.size(known) if world or alone else 0

    @property
    def uncounted(self) -> str:
        """Why the calls that were seen are not all of the job's, if they are not."""
        if self.is_dump:
            return ""
        starts = self.starts
        reasons = {
            "the check has not finished": not all(s.finished for s in starts),
            "some of the job could not be seen": self._hidden,
            "the job went on after the last chosen step": self.ended_early,
            "the calls of the other steps were not counted": self.unsampled_steps,
            "the agent's hooks were out for parts of a step": self.partial_steps,
            "the calls of the other ranks were not counted": self.ranks > spans.size(self.came),
            "the job may have other ranks": not self.ranks,
            "the agent did not say what it was told to check": not self._told,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    @property
    def steps_known(self) -> bool:
        return self._told and not self.ended_early and not any(s.problem for s in self.starts)

    @property
    def share_seen(self) -> float | None:
        """The share of the job that had hooks in, if its steps and its ranks are all alike."""
        if self.is_dump:
            return 1.0
        if not (self.ranks and self.steps_known) or self._hidden or self.partial_steps:
            return None
        steps = max(sum(start.steps_run for start in self.starts), 1)
        sampled = sum(start.steps_sampled for start in self.starts)
        return min(sampled / steps, 1) * spans.size(self.came) / self.ranks

    @property
    def partial_steps(self) -> bool:
        return any(start.tally.get(Gauge.PARTIAL_STEPS) for start in self.starts)

    @cached_property
    def unsampled_steps(self) -> list[Span]:
        """Those that ran with no hook on some rank, as far as the starts list them."""
        if self.is_dump:
            return []
        alike = {(s.steps_run, s.unlisted_span, *map(tuple, s.steps)): s for s in self.starts}
        return spans.joined(span for start in alike.values() for span in start.unsampled_steps)

    @cached_property
    def unchosen_steps(self) -> list[Span]:
        """The part of `unsampled_steps` that --steps leaves out."""
        choices = [_parsed(text) for text in {start.chosen_steps for start in self.starts}]
        if not all(choices):
            return []
        return spans.without(self.unsampled_steps, (span for each in choices for span in each))

    @property
    def first_step_after_the_end(self) -> int | None:
        return min((start.steps_run for start in self.ended_early), default=None)

    def left_out(self) -> list[str]:
        """Return a phrase for each group of ranks or steps that was not checked, by choice."""
        if self.is_dump:
            return ["whatever the job computed outside this dump"]
        lines = []
        if self.unchosen_ranks:
            lines.append(f"{named('rank', self.unchosen_ranks)}: not in --ranks or --rank-list")
        elif not self.ranks and any(start.chosen_ranks for start in self.starts):
            lines.append("any other rank that the job has: not in --ranks")
        unchosen = [named("step", self.unchosen_steps)] if self.unchosen_steps else []
        if (first := self.first_step_after_the_end) is not None:
            unchosen.append(f"every step from {first} on")
        if unchosen:
            lines.append(f"{', and '.join(unchosen)}: not in --steps")
        why = "to stay within the budget" if self.budgets else "no call was seen there"
        if rest := spans.without(self.unsampled_steps, self.unchosen_steps):
            more = ", and more in between" if any(s.steps_unlisted for s in self.starts) else ""
            lines.append(f"{named('step', rest)}{more}: {why}")
        if self.partial_steps:
            lines.append(f"parts of the steps that were sampled: {why}")
        return lines

    def advice(self) -> str:
        """Say how to check more, if sampling has left anything out."""
        fates = (Fate.REPEAT, Fate.OVER_BUDGET, Fate.SERVER_BEHIND, Fate.RING_FULL)
        calls = any(start.tally.get(fate) for start in self.starts for fate in fates)
        steps = self.partial_steps or self.unsampled_steps != self.unchosen_steps
        if not (self.budgets and (calls or steps)):
            return ""
        budget = f" of {max(self.budgets):g}% of the job's time" if any(self.budgets) else ""
        return (
            f"The agent samples, to stay within its budget{budget}. To check more, give "
            "probe-agent a larger --budget, or --coverage all with a few --steps."
        )

    @cached_property
    def budgets(self) -> set[float]:
        """Those of the starts that sampled, whether from the beginning or after an `adjust`."""
        return {
            start.budget
            for start in self.starts
            if start.coverage == "sample" or start.tally.get(Gauge.SIGNATURES)
        }

    @property
    def _told(self) -> bool:
        """An agent of the first release says neither its choices nor that it ended early."""
        return all(start.coverage for start in self.starts)

    @property
    def _hidden(self) -> bool:
        return any(s.unseen or s.problem or s.tally.get(Fate.COMPILED) for s in self.starts)


@lru_cache(maxsize=64)
def _parsed(choice: str) -> tuple[Span, ...]:
    """Return no range for a choice of all. The text is from the wire, and may be anything."""
    try:
        return Indices.parse(choice, "").ranges
    except UsageError:
        return ()
