"""Which of the chosen steps are looked at, and which of their calls are checked."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence

from probe_agent.online import ring
from probe_agent.online.budget import Budget, sidecar_seconds_per_byte
from probe_agent.online.sampler import Pipe, Sampler
from probe_agent.settings import Coverage, Settings
from probe_proto.call import Fate, Gauge, Site

_MODULE_COUNTER = re.compile(r"^((?:Module|Cell)\..*\.(?:forward|backward))\.\d+$")


class Scope:
    """msprobe's `scope`: a step's calls from the first name to the last, or all if it has none."""

    def __init__(self, ends: Sequence[str]) -> None:
        self.ends = ends
        self._began = self._reached_last = False

    def begin_step(self) -> None:
        self._began = self._reached_last = False

    def admits(self, names: Sequence[str]) -> bool:
        """`names` are those of a call and of whatever it is part of."""
        if not self.ends:
            return True
        first, last = self.ends
        self._began = self._began or first in names
        if self._began and last in names:  # True for each part of the last call.
            self._reached_last = True
            return True
        return self._began and not self._reached_last

    @property
    def unmet(self) -> str:
        """The name that this step is still waiting for, if any."""
        return self.ends[self._began] if self.ends and not self._reached_last else ""


class Selection:
    """Applies msprobe's `scope` and `list`, and then the coverage."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self.coverage = Coverage(settings.coverage, settings.budget)
        self.budget = Budget(settings.budget)
        memory = max((settings.memory_mib << 20) - ring.CAPACITY, ring.CAPACITY)
        self.sampler = Sampler(self.budget, rank, memory, settings.spool_mib << 20)
        self._sending = sidecar_seconds_per_byte()
        self._named_steps = {first for first, _ in settings.steps.ranges}
        self._scope = Scope([_MODULE_COUNTER.sub(r"\1", name) for name in settings.scope])
        self._substrings = [_MODULE_COUNTER.sub(r"\1", name) for name in settings.names]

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
        self._scope.begin_step()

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
        if self._scope.ends or self._substrings:
            names = [f"{name}.{site.direction}" for name in (site.api, *modules)]
            if not (self._scope.admits([*names, site.api]) and self._in_list(names)):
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

    def _in_list(self, names: Sequence[str]) -> bool:
        # A module's name counts only where the entry says so: "linear" must not mean all of
        # `Module.linear_attention`.
        return not self._substrings or any(
            part in name
            for part in self._substrings
            for name in (names if part.startswith(("Module", "Cell")) else names[:1])
        )
