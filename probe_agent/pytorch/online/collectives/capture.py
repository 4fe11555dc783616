"""Runs the check of collectives in a process: what is done at each launch, and at each kernel."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from probe_agent.online.gaps import Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.checksums import own_arithmetic
from probe_agent.pytorch.online.collectives.choice import Choice
from probe_agent.pytorch.online.collectives.flights import Flight, Flights
from probe_agent.pytorch.online.collectives.fused_launches import FusedCall, FusedReader
from probe_agent.pytorch.online.collectives.launches import ALL_REDUCES, Launches, Turn, launches
from probe_agent.pytorch.online.collectives.sender import PartSender
from probe_agent.pytorch.online.collectives.touches import Touches, forget
from probe_agent.pytorch.online.collectives.waits import Waits
from probe_agent.pytorch.online.gate import HEARS_ALL
from probe_agent.pytorch.operators import Operator
from probe_proto import fused_communication
from probe_proto.call import Fate, Site
from probe_proto.collectives import Kind

_RACES = "it used a buffer that was still in flight between ranks"
_NOT_LAUNCHED = "a collective cannot be checked outside the process groups of torch.distributed"
# The namespaces whose operators launch by those that `Launches` sees.
_LAUNCHES = (
    "c10d.", "_c10d_functional", "c10d_functional.", "_dtensor.", "npu_custom_dist.",
    *(f"{name}." for name in fused_communication.OPERATORS),
)  # fmt: skip
# These only order calls, or wrap a result.
_MOVES_NOTHING = ("barrier", "wait_tensor", "_wrap_tensor_autograd", "mesh_get_process_group")


def begin_collectives(
    task: OnlineTask,
    join: Callable[[], bool],
    note_pending: Callable[[], None],
    fail: Callable[[BaseException], None],
) -> "Collectives | None":
    """Return None if this torch has no way to check them."""
    seen = launches()
    return None if seen is None else Collectives(task, seen, join, note_pending, fail)


class _Thread(threading.local):
    in_functional = False  # Whether the dispatch mode is running a functional collective.


class Collectives:
    """The observer of `Launches`. `Capture` tells it the task's state, and `Kernels` the calls."""

    def __init__(
        self,
        task: OnlineTask,
        seen: Launches,
        join: Callable[[], bool],
        note_pending: Callable[[], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.fail = fail
        self.flights = Flights(seen.attention)
        self.choice = Choice(task, join)
        self.sender = PartSender(task, self.choice, note_pending)
        self.waits = Waits(self.flights, self.sender, fail)
        self._touches = Touches(self.flights, self.sender, self.waits)
        self._task = task
        self._launches = seen
        self._thread = _Thread()
        self._skipped: set[str] = set()
        self._paused, self._in_window = True, False
        seen.observer = self
        for series in seen.all_series:
            series.forget_checks()

    # The task's state.

    def follow(self, paused: bool) -> None:
        in_window = self._task.wanted and not paused
        if self._launches.observer is not self:
            return
        if (self._paused, self._in_window) != (paused, in_window):
            self._paused, self._in_window = paused, in_window
            self._launches.attention[HEARS_ALL] = in_window
            for flight in self.flights.open:
                flight.is_watched = False
            for series in self._launches.all_series:
                series.wake()

    def end_step(self, is_last: bool = False) -> None:
        step = self._task.step
        self.waits.end_step(step, is_last or self._task.settings.steps.ends_before(step + 1))

    def close(self) -> None:
        if self._launches.observer is self:
            self.end_step(is_last=True)
            self.follow(paused=True)
            self._launches.observer = None

    # Launches.

    def is_on(self) -> bool:
        return not self._paused and self.choice.is_on()

    def before_launch(self, turns: Sequence[Turn]) -> Callable[[Any, bool], None] | None:
        with own_arithmetic():
            is_all_reduce = any(turn.operator in ALL_REDUCES for turn in turns)
            caller = Caller.PYTHON if self._thread.in_functional else c10d.caller(is_all_reduce)
            self.waits.settle_earlier(caller)
            flights = [flight for turn in turns if (flight := self._begin(turn, caller))]
        return partial(self.waits.after_launch, flights) if flights else None

    def after_fused(self, turn: Turn, call: FusedCall) -> None:
        if self.choice.chooses(turn.series, turn.number):
            part = turn.series.part(turn.number, fused_communication.KIND)
            flight = Flight(turn, turn.transfer(), part, Caller.PYTHON, self._task.step)
            flight.site, modules = self.sender.site(turn.operator.partition(".")[2])
            if self.choice.admits(flight.site, modules, turn.operator):
                flight.reader = FusedReader(part, call, self.sender.new_reader(flight))
                self.sender.read_result(flight)

    def _begin(self, turn: Turn, caller: Caller) -> Flight | None:
        began, series = time.thread_time(), turn.series
        is_chosen = self.choice.chooses(series, turn.number)
        if not (is_chosen or self._in_window or not series.is_quiet):
            return None
        try:
            transfer = turn.transfer()
            if series.obstacle:
                raise Unreadable(series.obstacle)
        except Unreadable as reason:
            if is_chosen:
                self.choice.note_check(series)
                site = self.sender.site(turn.operator.partition(".")[2].strip("_"))[0]
                self.sender.skip(f"{turn.operator}.default", site, str(reason))
                self.choice.spend(time.thread_time() - began, series)
            return None
        part = series.part(turn.number, transfer.kind.value)
        if self._thread.in_functional and transfer.kind is Kind.SEND and transfer.sent:
            caller = Caller.UNKNOWN  # It is waited for by way of another tensor.
        flight = Flight(turn, transfer, part, caller, self._task.step)
        if not (flight.sent or flight.received):
            return None
        has_modes = current.thread.has_modes or compat.current_graph_task() != -1
        flight.is_watched = self._in_window and has_modes
        is_chained = self._touches.of_launch(flight)
        if is_chosen:
            flight.site, modules = self.sender.site(flight.api)
            is_chosen = self.choice.admits(flight.site, modules, turn.operator)
        is_for_check = is_chosen or (series.checks and not self._in_window)
        self.choice.spend(time.thread_time() - began, series if is_for_check else None)
        if is_chosen:
            self.sender.begin(flight)
            if is_chained:
                forget(flight)
        return flight

    # Kernels, from inside the dispatch mode.

    def takes(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a kernel that is about to run launches a collective, or races with one."""
        if operator.name.startswith(_LAUNCHES):
            return True
        return self._touches.of_kernel(operator, args, kwargs)

    def begin_kernel(self, operator: Operator, site: Site) -> Callable[[object], None] | None:
        """Return what to call after a kernel that it `takes`, if anything."""
        thread = self._launches.thread
        if not operator.name.startswith(_LAUNCHES):
            self._skip(operator, site, _RACES)
        elif operator.name.split(".")[1].endswith(_MOVES_NOTHING):
            self._task.count(Fate.NOT_COMPUTING)
        elif not thread.in_backend:
            self._thread.in_functional = not operator.name.startswith("c10d.")
            return partial(self._after_operator, operator, site, thread.launches)
        return None

    def _after_operator(self, operator: Operator, site: Site, before: int, _: object) -> None:
        self._thread.in_functional = False
        if before == self._launches.thread.launches:
            self._skip(operator, site, _NOT_LAUNCHED)

    def _skip(self, operator: Operator, site: Site, reason: str) -> None:
        if self._task.checks_all or operator.name not in self._skipped:
            self._skipped.add(operator.name)
            self.sender.skip(operator.name, site, reason)
        else:
            self._task.count(Fate.REPEAT)
