"""Coverage `sample`: when the hooks are in, and which calls they take.

Every few seconds a **round** begins. In it, each **kind** of pass (a training step, a model's
prefill, its decoding) gets one **window**: a pass with the hooks in. The round's share of the job's
time pays for those hooks, and for the calls whose turn it is. A head start pays for a window in
passes 0, 1, 2, 4 and so on to 64, and for the first call of each signature.
"""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from probe_agent.online.attention import SECONDS_PER_ANOMALY, Attention
from probe_agent.online.budget import HEAD_START_SECONDS, Budget
from probe_agent.online.scheduler import BYTES_PER_CALL, Group, Scheduler
from probe_agent.online.scrutiny import Scrutiny
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.settings import RING_BYTES, Settings
from probe_proto.call import Fate, Gauge

# The kinds of the window that begins with a step, and of one that begins outside any module.
STEP, NO_MODULE = "step", "no module"
_HEAD_START_PASSES = 64
# What may be unacknowledged during the head start, beside what fits in memory.
_HEAD_START_BYTES = 1 << 30
# Small calls can be hours of replay, and hardly any bytes.
_MOST_LAG_SECONDS = 10.0
# A hook that took longer has imported something, or was preempted.
_LONGEST_HOOK_SECONDS = 1e-4
# About what `benchmarks.transport` measures for a sidecar. It is the first guess for a copy too.
_SECONDS_PER_BYTE = 1e-9
_EXTRA_SHARE = 0.1


@dataclass
class _Kind:
    """What the last window of a kind of pass showed."""

    groups: Sequence[Group] = ()
    hooks: float = 0.0


@dataclass
class _Window:
    kind: Hashable
    most_bytes: float
    most_hooks: float
    opened_at: float = field(default_factory=lambda: time.monotonic())
    thread: int = field(default_factory=threading.get_ident)
    modules: set[tuple[int, int]] = field(default_factory=set)  # The outermost, by thread.
    hooks: float = 0.0
    hooks_of_a_pass: float | None = None
    taking: float = 0.0  # The seconds, for these bytes.
    bytes: int = 0
    for_suspects: bool = False  # The `Scrutiny` pays for it, and not the budget.
    attends: bool = False  # The `Attention` does.


class Sampler:
    """The choice of the passes to hook and the calls to take. A `Checker` drives it."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self.scheduler = Scheduler(rank)
        self.budget = Budget(settings.budget)
        self.scrutiny = Scrutiny(self.budget)
        self.attention = Attention(self.budget)
        # The bytes that can wait for the server, in the sidecar's memory and in its spool.
        self._memory = max((settings.memory_mib << 20) - RING_BYTES, RING_BYTES)
        self._early_bytes = self._memory + min(_HEAD_START_BYTES, (settings.spool_mib << 20) // 2)
        self._seconds_per_byte = _SECONDS_PER_BYTE
        self._passes = 0
        self._watch_share = 0.0
        self._kinds: dict[Hashable, _Kind] = {}
        self._opened: set[Hashable] = set()  # The kinds that have had a window in this round.
        self._recent: set[Hashable] = set()  # In this round or the last.
        self._seen: set[Hashable] = set()  # In this round's windows.
        self._allowance = self.budget.earnings
        self._window: _Window | None = None
        self._taking: Group | None = None

    # When the hooks are in.

    def renew_head_start(self) -> None:
        """Restore it as the first pass begins, since loading the model may have used it up."""
        self.budget.settle()
        self.budget.head_start, self._passes = HEAD_START_SECONDS, int(self._window is not None)
        if (window := self._window) is not None:
            window.hooks, window.opened_at = 0.0, time.monotonic()
            window.most_hooks = max(window.most_hooks, HEAD_START_SECONDS / 4)

    def begin_pass(self, sidecar: SidecarClient | None, forced: bool = False) -> bool:
        """Count a pass, and return whether a round begins with it."""
        number, self._passes = self._passes, self._passes + 1
        if number > _HEAD_START_PASSES and self.budget.head_start > 0:
            self.budget.settle()
            self.budget.head_start = 0.0
        early = number & (number - 1) == 0 and self.budget.has_head_start()
        return self.begin_round(sidecar, early or (forced and not self.budget.in_debt))

    def begin_round(self, sidecar: SidecarClient | None, forced: bool = False) -> bool:
        """Begin one if it is due, and return whether it was. A server that is behind loses it."""
        if not (forced or self.budget.round_is_due()):
            return False
        self._allowance = self.budget.begin_round()
        if sidecar is not None and not self._keeps_up(sidecar, forced):
            return False
        self._recent, self._opened, self._seen = self._opened, set(), set()
        return True

    def minds(self, kind: Hashable, has_steps: bool) -> bool:
        """Return whether a window may open for such a pass before the next round."""
        is_early = not (has_steps or self._passes > _HEAD_START_PASSES)
        return kind not in self._seen or is_early or self.attention.is_due

    def lacks(self, kind: Hashable, sidecar: SidecarClient | None) -> bool:
        """Return whether this round, or an anomaly, still owes such a pass a window."""
        is_owed = kind not in self._seen or (self.attention.is_due and kind != NO_MODULE)
        return is_owed and (sidecar is None or self._keeps_up(sidecar, False))

    def open_window(self, kind: Hashable, in_flight: int, suspects: Collection[str]) -> None:
        budget, known = self.budget, self._kinds.setdefault(kind, _Kind())
        for kinds in (self._opened, self._recent, self._seen):
            kinds.add(kind)
        seconds = self._allowance - sum(self._kinds[each].hooks for each in self._recent)
        most = seconds / len(self._recent) / self._seconds_per_byte
        most = max(min(most, self._memory - in_flight), BYTES_PER_CALL)
        self.scheduler.plan(known.groups, most, not budget.in_debt, suspects)
        if kind == STEP:  # Threads that load batches are in it too.
            self._seen.add(NO_MODULE)
        early = HEAD_START_SECONDS / 4 if kind != NO_MODULE and budget.has_head_start() else 0.0
        hooks = max(budget.earnings / 2, self._allowance / 2, early)
        if attends := self.attention.is_due and kind != NO_MODULE:
            size = sum((group.size + BYTES_PER_CALL) * group.calls for group in known.groups)
            self.attention.begin_pass(2 * size * self._seconds_per_byte)
            hooks = max(hooks, SECONDS_PER_ANOMALY)
        self._window = _Window(kind, most, hooks, attends=attends)

    @property
    def attends(self) -> bool:
        return (window := self._window) is not None and window.attends

    @property
    def is_for_suspects(self) -> bool:
        return (window := self._window) is not None and window.for_suspects

    def suspects_need(self, kind: Hashable, sidecar: SidecarClient | None) -> bool:
        """Return whether such a pass is to have a window for suspects, between the rounds."""
        if sidecar is None or not self.scrutiny.is_due(sidecar) or kind not in self._kinds:
            return False
        suspects, groups = self.scrutiny.operators, self._kinds[kind].groups
        return sidecar.in_flight < self._memory // 2 and any(g.operator in suspects for g in groups)

    def open_window_for_suspects(self, kind: Hashable) -> None:
        scrutiny, groups = self.scrutiny, self._kinds[kind].groups
        self.scheduler.plan_suspects(groups, scrutiny.operators, scrutiny.affordable_calls)
        self._window = _Window(kind, 0.0, self.budget.earnings, for_suspects=True)

    def ends_at_module(self, module: int, has_steps: bool) -> bool:
        """Return whether the window ends before this call of an outermost module.

        A pass is over when its thread comes back to a module. A step may have many.
        """
        if (window := self._window) is None:
            return False
        thread = threading.get_ident()
        if (thread, module) in window.modules and (thread == window.thread or self._is_old(window)):
            if window.hooks_of_a_pass is None:
                window.hooks_of_a_pass = window.hooks
            if not (has_steps and window.kind == STEP) or window.hooks > window.most_hooks:
                return True
        return bool(window.modules) and self.ends_between_calls(has_steps)

    def note_module(self, module: int, kind: Hashable) -> None:
        """Note that the window covers this call of an outermost module."""
        if (window := self._window) is not None:
            if not window.modules:
                window.thread = threading.get_ident()
            window.modules.add((threading.get_ident(), module))
            if threading.get_ident() == window.thread:
                self._seen.add(kind)

    def ends_between_calls(self, has_steps: bool) -> bool:
        """Return whether the window ends here, outside any module."""
        if (window := self._window) is None:
            return False
        # A pass through a module is cut only when it has clearly become something else.
        too_dear = window.hooks > window.most_hooks * (4 if window.modules else 1)
        return too_dear or (not (has_steps and window.kind == STEP) and self._is_old(window))

    def close_window(self) -> None:
        window, self._window, self._taking = self._window, None, None
        if window is None or window.for_suspects or window.attends:
            return
        if groups := self.scheduler.close_window():
            hooks = window.hooks_of_a_pass
            if hooks is None:  # With no module and no step, any stretch of calls will do.
                hooks = window.hooks if window.modules or window.kind == STEP else 0.0
            self._kinds[window.kind] = _Kind(groups, hooks)
            # Further kinds take from the calls, or each would make a fault wait longer.
            dearest = sorted(self._kinds[kind].hooks for kind in self._recent)[-2:]
            self.budget.set_hook_seconds(sum(dearest) / (1 - self._watch_share))
        if window.bytes:  # A first call also pays for imports and fresh pages.
            self._seconds_per_byte = min(window.taking / window.bytes, 2 * self._seconds_per_byte)
        self.budget.settle()

    # Which calls they take.

    def decide(
        self,
        operator: str,
        key: Hashable,
        sidecar: SidecarClient,
        remember: Callable[[int], object] | None = None,
        module: str = "",
        early: bool = False,
    ) -> Fate:
        """`remember` is given the group's index, if the `Turns` alone can decide such calls."""
        if (window := self._window) is None:
            if early and sidecar.in_flight >= self._early_bytes:
                return Fate.SERVER_BEHIND
            return Fate.TAKEN if early and sidecar.has_room(1.0) else Fate.OVER_BUDGET
        scheduler, self._taking = self.scheduler, None
        signature = scheduler.find(operator, key)
        in_turn = scheduler.count_call(group := signature.group)
        new_operator = operator not in scheduler.operators_checked  # It may never come again.
        early = early or (not signature.checked and self.budget.has_head_start())
        if early or new_operator:
            most_in_flight = self._early_bytes * (2 if new_operator else 1)
        elif window.attends and self.attention.wants(module):
            most_in_flight = self._early_bytes
        else:
            most_in_flight = 2 * self._memory
            if remember is not None:
                remember(group.index)
            if not in_turn:
                return Fate.REPEAT
            overdrawn = window.for_suspects and self.scrutiny.is_overdrawn
            if overdrawn or (not group.foreseen and window.bytes > 2 * window.most_bytes):
                scheduler.pass_over(group)
                return Fate.OVER_BUDGET
        if sidecar.in_flight >= most_in_flight:
            return Fate.SERVER_BEHIND
        if not sidecar.has_room(1.0 if new_operator else 0.0):
            return Fate.RING_FULL
        scheduler.take(signature, in_turn)
        if remember is not None and (early or new_operator):
            remember(group.index)
        self._taking, window.bytes = group, window.bytes + BYTES_PER_CALL
        self._send(BYTES_PER_CALL)
        return Fate.TAKEN

    def affords_extra(self, spent: float, sidecar: SidecarClient) -> bool:
        """Whether a check beside the calls may go on, which has had `spent` seconds so far."""
        is_due = spent < _EXTRA_SHARE * (self.budget.spent + HEAD_START_SECONDS)
        return is_due and not self.budget.in_debt and self._keeps_up(sidecar, False)

    def end_call(self) -> None:
        """What is spent and sent next belongs to no call that was taken."""
        self._taking = None

    def spend(self, seconds: float) -> None:
        """Charge a hook's time. Up to the next decision, it is put down to the call last taken."""
        self._account.spent += seconds
        if (window := self._window) is None:
            return
        if self._taking is None:
            window.hooks += min(seconds, _LONGEST_HOOK_SECONDS)
        else:
            window.taking += seconds

    def spend_on_hooks(self, seconds: float) -> None:
        self._account.spent += seconds
        if (window := self._window) is not None:
            window.hooks += seconds

    def spend_on_watch(self, seconds: float, share: float) -> None:
        """Charge the watch's time. It has lately taken this `share` of the budget."""
        self.budget.spent += seconds
        self._watch_share = share

    def note_sent(self, size: int) -> None:
        if (group := self._taking) is not None and (window := self._window) is not None:
            self.scheduler.note_size(group, size)
            window.bytes += size
        self._send(size)

    def gauges(self) -> dict[Gauge, int]:
        scheduler = self.scheduler
        return {
            Gauge.OPERATORS: scheduler.operators_seen,
            Gauge.OPERATORS_TAKEN: len(scheduler.operators_checked),
            Gauge.SIGNATURES: scheduler.signatures_seen,
            Gauge.SIGNATURES_TAKEN: scheduler.signatures_checked,
        }

    @property
    def _account(self) -> Budget | Scrutiny | Attention:
        if (window := self._window) is None:
            return self.budget
        if window.for_suspects:
            return self.scrutiny
        return self.attention if window.attends else self.budget

    def _send(self, size: int) -> None:
        if not self.budget.has_spare_core:
            self.spend(size * _SECONDS_PER_BYTE)

    def _is_old(self, window: _Window) -> bool:
        return time.monotonic() - window.opened_at > self.budget.period

    def _keeps_up(self, sidecar: SidecarClient, forced: bool) -> bool:
        if self.budget.has_head_start():
            return sidecar.in_flight < self._early_bytes
        return sidecar.in_flight < self._memory // 2 and (forced or sidecar.lag < _MOST_LAG_SECONDS)
