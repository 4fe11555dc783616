"""Which of the chosen steps are looked at, and which of their calls are checked."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence

from probe_agent.online import ring
from probe_agent.online.budget import Budget, sidecar_seconds_per_byte
from probe_agent.online.sampler import Pipe, Sampler
from probe_agent.runtime.call_filter import CallFilter
from probe_agent.settings import Coverage, Settings
from probe_proto.call import Fate, Gauge, Site

_MODULE_COUNTER = re.compile(r"^((?:Module|Cell)\..*\.(?:forward|backward))\.\d+$")


class Selection:
    """Applies msprobe's `scope` and `list`, and then the coverage."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self.coverage = Coverage(settings.coverage, settings.budget)
        self.budget = Budget(settings.budget)
        memory = max((settings.memory_mib << 20) - ring.CAPACITY, ring.CAPACITY)
        self.sampler = Sampler(self.budget, rank, memory, settings.spool_mib << 20)
        self._sending = sidecar_seconds_per_byte()
        self._named_steps = {first for first, _ in settings.steps.ranges}
        self._filter = CallFilter(_uncounted(settings.scope), _uncounted(settings.names))

    @property
    def overrun(self) -> bool:
        """Whether the hooks have been in for too long."""
        return self.coverage.calls == "sample" and self.budget.overrun

    def change(self, coverage: Coverage) -> None:
        self.budget.forgive()
        self.coverage, self.budget.percent = coverage, coverage.budget

    def allows(self, step: int, in_flight: int, lag: float) -> bool:
        if self.coverage.calls != "sample":
            return self.coverage.calls == "all"
        named = step in self._named_steps
        keeps_up = self.sampler.server_keeps_up(in_flight, 0.0 if named else lag)
        return keeps_up and self.budget.allows(step, named)

    def allows_part(self, in_flight: int, lag: float) -> bool:
        keeps_up = self.coverage.calls == "sample" and self.sampler.server_keeps_up(in_flight, lag)
        return keeps_up and self.budget.allows_part()

    def begin_step(self) -> None:
        self._filter.begin_step()

    def begin_visit(self, whole_step: bool, in_flight: int, suspects: Collection[str]) -> None:
        if self.coverage.calls == "sample":
            self.sampler.begin_visit(whole_step, in_flight, suspects)

    def decide(
        self,
        site: Site,
        modules: Sequence[str],
        signature: Callable[[], Hashable],
        operator: str,
        pipe: Pipe,
    ) -> Fate:
        """`modules` are those around the call, as `Module.<path>.<Class>`."""
        if self._filter.restricts:
            names = [f"{name}.{site.direction}" for name in (site.api, *modules)]
            if not self._filter.admits([*names, site.api]):
                return Fate.OUT_OF_SCOPE
        if self.coverage.calls == "all":
            return Fate.TAKEN
        return self.sampler.decide(operator, hash((operator, signature())), pipe)

    def spend(self, seconds: float) -> None:
        self.budget.spent += seconds
        self.sampler.note_time(seconds)

    def note_sent(self, size: int) -> None:
        if self.coverage.calls == "sample":
            self.sampler.note_size(size)
            self.spend(size * self._sending)

    def gauges(self, seconds: float) -> dict[Gauge, int]:
        rota = self.sampler.rota
        return {
            Gauge.OPERATORS: rota.operators_seen,
            Gauge.OPERATORS_TAKEN: len(rota.operators_checked),
            Gauge.SIGNATURES: rota.signatures_seen,
            Gauge.SIGNATURES_TAKEN: rota.signatures_checked,
            Gauge.AGENT_MICROSECONDS: max(round(self.budget.spent * 1e6), 0),
            Gauge.JOB_MICROSECONDS: round(seconds * 1e6),
        }


def _uncounted(names: Sequence[str]) -> list[str]:
    """Drop the number from each module's name, since online their calls are not counted."""
    return [_MODULE_COUNTER.sub(r"\1", name) for name in names]
