"""Keeps the two short ways past the hooks in line with the task, and accounts for their calls.

An API call that needs only a name stays in `NamingMode`. A kernel that is not taken stays in the
native `Gate`, if that has been built, and so does a plain one on the host under coverage `all`.
"""

import time
from typing import Any

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.hooks.naming_mode import NamingMode
from probe_agent.pytorch.online import gate_build
from probe_agent.pytorch.online.gate import Count, Gate
from probe_agent.pytorch.online.host_calls import HostCalls
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Fate

# Timing them would double their cost. See `benchmarks.hooks`; a real job's caches are colder.
_SECONDS_PER_API_CALL = 4e-6
_SECONDS_PER_GATED_CALL = 1.5e-6
# A shorter job would end before the build.
_BUILD_AFTER_SECONDS = 10.0
_FATES = {
    Count.REPEATS: Fate.REPEAT,
    Count.NOT_COMPUTING: Fate.NOT_COMPUTING,
    Count.ON_HOST: Fate.ON_HOST,
}


class ShortWays:
    """`Capture` calls it, from one thread at a time."""

    def __init__(
        self, task: OnlineTask, naming: NamingMode, modes: Modes, kernels: Kernels, labels: Labels
    ) -> None:
        self._host_calls = HostCalls(naming.observer, task, kernels, labels)
        self._task = task
        self._naming = naming
        self._mode = modes.kernel_mode
        self._kernels = kernels
        self._labels = labels
        settings = task.settings
        self._needs_every_call = settings.unit == "api" or bool(settings.scope or settings.names)
        self._gate: Gate | None = None
        self._looked_at = time.monotonic()
        self._build_at = self._looked_at + _BUILD_AFTER_SECONDS
        self._state: tuple[object, ...] = ()
        self._active = False

    def follow(self, active: bool, hears_all: bool) -> None:
        """`hears_all` asks for each API call to go the long way."""
        turns = None if self._needs_every_call else self._task.turns
        wanted = active and self._task.wanted
        takes_all = self._task.checks_all and not self._needs_every_call
        state = active, wanted, hears_all, turns, takes_all
        if self._state == state and not (takes_all and self._gate is None and self._may_look()):
            return
        self.settle()
        self._state, self._active = state, wanted
        self._naming.names = None if active and (hears_all or self._needs_every_call) else active
        if self._gate is None and active:
            self._find_gate()
        if self._gate is not None:
            self._gate.follow(
                self._mode, turns, not wanted, self._host_calls if takes_all else None
            )
            self._labels.sees_every_kernel = turns is None

    def settle(self) -> None:
        """Count and charge the calls since the last time."""
        calls, self._naming.calls = self._naming.calls, 0
        seconds = calls * _SECONDS_PER_API_CALL
        if not self._active:
            self._task.note_overhead(seconds / 2)
            return
        if self._gate is not None:
            for which in Count:
                calls = self._gate.count(which)
                seconds += calls * _SECONDS_PER_GATED_CALL
                if calls and which in _FATES:
                    self._task.count(_FATES[which], calls)
        self._task.spend_on_hooks(seconds)

    def _may_look(self) -> bool:
        """Under `all` little else changes, and the gate may have been built meanwhile."""
        return time.monotonic() > self._looked_at + _BUILD_AFTER_SECONDS

    def _find_gate(self) -> None:
        self._looked_at = time.monotonic()
        gate = self._gate = gate_build.find()
        if gate is not None and self._mode is not None:
            for which in Count:  # They are an earlier task's, or the parent's.
                gate.count(which)
            self._kernels.remember, self._mode.on_operator = gate.remember, self._add
        elif time.monotonic() > self._build_at:
            self._build_at = float("inf")
            gate_build.build_in_the_background()

    def _add(self, overload: Any, operator: Operator) -> None:
        if self._gate is not None and operator.name not in self._gate.operators:
            self._gate.add(overload, operator)
