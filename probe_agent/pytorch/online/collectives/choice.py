"""Decides which collectives a rank checks, and keeps their cost within its share of the budget."""

import time
from collections.abc import Callable
from weakref import WeakSet

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch.online.collectives.series import Series
from probe_agent.runtime import identity
from probe_proto.call import Fate, Site

_SHARE_OF_BUDGET = 0.25
# A short job earns next to nothing, so each series' first calls are all chosen, while this lasts.
_HEAD_START_SECONDS = 1.0
_HEAD_START_CHECKS = 256
# So many calls before a chosen one have their buffers watched, since it may read their results.
_NOTICE = 8
_RATE_IN_DEBT = 1 / 256  # Of a series whose cost is not known yet.
_MOST_UNSENT_BYTES = 256 << 20


class Choice:
    """Any thread that launches a collective calls it."""

    def __init__(self, task: OnlineTask, join: Callable[[], bool]) -> None:
        """`join` is called when the process computes."""
        self._task = task
        self._join = join
        self._has_scope = bool(task.settings.scope or task.settings.names)
        self._spent, self._began = 0.0, time.monotonic()
        self._series: WeakSet[Series] = WeakSet()  # That have had a check.

    def is_on(self) -> bool:
        task = self._task
        if not (task.over or (task.streams and task.rank.in_group)):
            self._join()
        return task.streams and task.in_chosen_step and not task.is_off

    def chooses(self, series: Series, count: int) -> bool:
        """Return whether every rank is to check a call, and plan for the calls after it."""
        task = self._task
        if task.samples and self._has_scope:
            series.rest()
            return self._leave(Fate.OUT_OF_SCOPE)
        if task.checks_all:
            return True
        if count < series.due:
            return self._leave(Fate.OVER_BUDGET)
        assert task.sidecar is not None
        job = identity.find_job(task.settings.job_id, task.settings.launch_id).name
        rate = self._rate(series, task.sidecar.coverage.budget / 100)
        if not series.due:
            series.plan(job, rate, count, _NOTICE)
        is_chosen = series.is_chosen(count)
        series.plan(job, rate, count + 1, _NOTICE)
        if not is_chosen:
            return self._leave(Fate.OVER_BUDGET)
        if task.sidecar.in_flight > _MOST_UNSENT_BYTES:
            return self._leave(Fate.SERVER_BEHIND)
        return task.sidecar.has_room() or self._leave(Fate.RING_FULL)

    def admits(self, site: Site, modules: tuple[str, ...], operator: str) -> bool:
        """Whether a chosen call is in the scope of `config.json`."""
        return not self._task.checks_all or self._task.decide(site, modules, tuple, operator)

    def note_check(self, series: Series) -> None:
        series.checks += 1
        self._series.add(series)

    def spend(self, seconds: float, series: Series | None = None) -> None:
        """Charge the time, and put it down to the checks of a `series`."""
        self._task.spend_on_collectives(seconds)
        if series is not None:
            series.seconds += seconds
            self._spent += seconds

    def _rate(self, series: Series, budget: float) -> float:
        if series.checks < _HEAD_START_CHECKS and self._spent < _HEAD_START_SECONDS:
            return 1.0
        share = budget * _SHARE_OF_BUDGET
        if series.checks:
            return series.affordable_rate(share / max(len(self._series), 1))
        earned = _HEAD_START_SECONDS + share * (time.monotonic() - self._began)
        return 1.0 if self._spent < earned else _RATE_IN_DEBT

    def _leave(self, fate: Fate) -> bool:
        if self._task.wanted:  # As for kernels, only the calls in a window are counted.
            self._task.count(fate)
        return False
