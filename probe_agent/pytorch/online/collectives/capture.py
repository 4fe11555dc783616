"""Follows each collective from its launch to the job's wait, and to any use of it before that."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Places
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.buffers import (
    Buffer,
    Overlap,
    buffers_of,
    used_by,
    worst_overlap,
)
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.checksums import own_arithmetic
from probe_agent.pytorch.online.collectives.choice import Choice
from probe_agent.pytorch.online.collectives.flights import Flight, Flights
from probe_agent.pytorch.online.collectives.fused_launches import FusedCall, FusedReader
from probe_agent.pytorch.online.collectives.launches import HEARS_ALL, Launches, Turn, launches
from probe_agent.pytorch.online.collectives.sender import PartSender
from probe_agent.pytorch.online.collectives.series import Group
from probe_agent.pytorch.operators import Operator
from probe_proto import fused_communication
from probe_proto.call import Fate, Site
from probe_proto.collectives import Kind

_MOST_OPEN = 256
_NEVER_WAITED = "the job was not seen to wait for it"
_FAILED = "the job's wait for it failed"
_CHAINED = "it shares a buffer with another collective, with no wait between the two"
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
        self._task = task
        self._launches = seen
        self._places = Places(enclosing=bool(task.settings.scope or task.settings.names))
        self._numbers = itertools.count()
        self._thread = _Thread()
        self._unused: list[Flight] = []  # That were read, and await their use.
        self._skipped: set[str] = set()
        self._state = (True, False)
        seen.observer = self
        for series in seen.all_series:
            series.forget_checks()

    # The task's state.

    def follow(self, paused: bool) -> None:
        in_window = self._task.wanted and not paused
        if self._state != (state := (paused, in_window)) and self._launches.observer is self:
            self._state = state
            self._launches.attention[HEARS_ALL] = in_window
            for flight in self.flights.open:
                flight.is_watched = False
            for series in self._launches.all_series:
                series.wake()

    def end_step(self, is_last: bool = False) -> None:
        """Send the parts of the calls that have been open for a whole step."""
        if self.flights.open or self._unused:
            step = self._task.step
            is_last = is_last or self._task.settings.steps.ends_before(step + 1)
            with compat.DisableTorchFunction():
                for flight in self.flights.take(lambda f: is_last or f.step < step):
                    self._expire(flight, may_read=flight.on_host or not is_last)
                while self._unused:
                    self.sender.send(self._unused.pop())

    def close(self) -> None:
        if self._launches.observer is self:
            self.end_step(is_last=True)
            self.follow(paused=True)
            self._launches.observer = None

    # Launches.

    def is_on(self) -> bool:
        return not self._state[0] and self.choice.is_on()

    def before_launch(self, turns: Sequence[Turn]) -> Callable[[Any, bool], None] | None:
        with own_arithmetic():
            caller = Caller.PYTHON if self._thread.in_functional else c10d.caller()
            self._settle_earlier(caller)
            flights = [flight for turn in turns if (flight := self._begin(turn, caller))]
        return partial(self._after_launch, flights) if flights else None

    def after_fused(self, turn: Turn, call: FusedCall) -> None:
        if self.choice.chooses(turn.series, turn.number):
            part = turn.series.part(turn.number, fused_communication.KIND)
            flight = Flight(turn, turn.transfer(), part, Caller.PYTHON, self._task.step)
            flight.site, modules = self.site(turn.operator.partition(".")[2])
            if self.choice.admits(flight.site, modules, turn.operator):
                flight.reader = FusedReader(part, call, self.sender.new_reader(flight))
                self.sender.read_result(flight)

    def site(self, name: str) -> tuple[Site, tuple[str, ...]]:
        """Return a site whose API name no other call has, and the modules around it."""
        place, backward = self._places.here(), compat.current_graph_task() != -1
        api = f"Distributed.{name}.{next(self._numbers)}"
        return Site(self._task.step, api, backward, place.module, place.source), place.modules

    def _begin(self, turn: Turn, caller: Caller) -> Flight | None:
        began, series = time.thread_time(), turn.series
        is_chosen = self.choice.chooses(series, turn.number)
        if not (is_chosen or self._state[1] or not series.is_quiet):
            return None
        try:
            transfer = turn.transfer()
            if series.obstacle:
                raise Unreadable(series.obstacle)
        except Unreadable as reason:
            if is_chosen:
                self.choice.note_check(series)
                site = self.site(turn.operator.partition(".")[2].strip("_"))[0]
                self.sender.skip(f"{turn.operator}.default", site, str(reason))
                self.choice.spend(time.thread_time() - began, series)
            return None
        part = series.part(turn.number, transfer.kind.value)
        if self._thread.in_functional and transfer.kind is Kind.SEND and transfer.sent:
            caller = Caller.UNKNOWN  # It is waited for by way of another tensor.
        flight = Flight(turn, transfer, part, caller, self._task.step)
        if not (flight.sent or flight.received):
            return None
        is_chained = self._meet(flight.buffers, turn.operator, flight)
        if is_chosen:
            flight.site, modules = self.site(_api_name(flight))
            is_chosen = self.choice.admits(flight.site, modules, turn.operator)
        self.choice.spend(time.thread_time() - began, series if series.checks else None)
        if is_chosen:
            self.sender.begin(flight)
            if is_chained:
                _forget(flight)
        return flight

    def _after_launch(self, flights: list[Flight], work: Any, is_deferred: bool) -> None:
        with compat.DisableTorchFunction():
            for flight in flights:
                flight.work, flight.is_deferred = work, is_deferred
                flight.is_watched = self._state[1] and current.thread.has_modes
                flight.note_versions()
            if work is None and not is_deferred:  # It ran on the job's own stream.
                self._read(flights)
                return
            self.flights.add(flights)
        if flights[0].caller is Caller.REDUCER:
            self._when_backward_ends(self._read_reducers)

    def end_coalescing(self, group: Group, work: Any) -> None:
        if flights := self.flights.take(lambda f: f.is_deferred and f.turn.group is group):
            self._after_launch(flights, work, False)

    def _settle_earlier(self, caller: Caller) -> None:
        """Let go of the tensors of calls that DDP has waited for, or that nothing will wait for."""
        ddps = [flight for flight in self.flights.open if flight.caller is Caller.DDP]
        if finished := ddps[:-1] if caller is Caller.DDP else ddps:
            self._read(self.flights.take(finished.__contains__))
        if oldest := self.flights.open[:-_MOST_OPEN]:
            for flight in self.flights.take(oldest.__contains__):
                self._expire(flight)

    # Waits.

    def waiting(self, work: Any, tensor: torch.Tensor | None) -> Callable[[bool], None] | None:
        """They are taken out first, since a wait may run kernels that write the result."""
        if tensor is None:
            flights = self.flights.take(lambda f: f.work is work and not f.is_deferred)
        else:
            with compat.DisableTorchFunction():
                storages = {buffer.storage for buffer in buffers_of([tensor], False)}
            flights = self.flights.take(lambda flight: flight.has_result_in(storages))
        return partial(self._after_wait, flights)

    def _after_wait(self, flights: list[Flight], succeeded: bool) -> None:
        with compat.DisableTorchFunction():
            if not succeeded:
                for flight in flights:
                    self.sender.give_up(flight, _FAILED)
                return
            works = [flight.work for flight in flights if flight.work is not None]
            self._read(
                self.flights.take(
                    lambda f: (
                        any(f.work is work for work in works)
                        or (not f.is_ddps and _is_over(f, flights))
                    )
                )
                + flights
            )

    def future_of(self, work: Any, future: Any) -> Any:
        """Return a future that completes once we have read the result, and so before any use."""
        flights = [flight for flight in self.flights.open if flight.work is work]
        if not flights:
            return None
        if compat.current_graph_task() != -1:  # It may be a communication hook of DDP's.
            for flight in flights:
                flight.awaits_use = flight.on_host and flight.transfer.kind is Kind.ALL_REDUCE
            self._when_backward_ends(partial(self._read_used, flights))

        def read(done: Any) -> Any:
            value = done.value()
            self._contain(lambda: self._read(self.flights.take(flights.__contains__)))
            flights.clear()
            return value

        return future.then(read)

    def end_broadcasts(self) -> None:
        with compat.DisableTorchFunction():
            self._read(self.flights.take(lambda flight: flight.caller is Caller.DDP))

    def _when_backward_ends(self, action: Callable[[], None]) -> None:
        """A callback that another adds runs after the reducer's, which waits for its buckets."""
        last = partial(self._contain, action)
        compat.after_backward(lambda: compat.after_backward(last))

    def _read_reducers(self) -> None:
        if compat.current_node() is None:  # Or only a checkpoint's inner backward has ended.
            for flight in self.flights.take(lambda f: f.caller is Caller.REDUCER and _is_done(f)):
                self.sender.read_result(flight, flight.was_written())

    def _read_used(self, flights: list[Flight]) -> None:
        for flight in flights:
            flight.awaits_use = False
        while self._unused:
            self.sender.read_at_use(self._unused.pop())

    def _read(self, flights: Sequence[Flight]) -> None:
        for flight in flights:
            # A device may have been waited for in ways that we do not see.
            is_late = not (flight.on_host or flight.is_watched or flight.is_ddps)
            self.sender.read_result(flight, is_late and flight.was_written())
            if flight.awaits_use and flight.reader is not None:
                self._unused.append(flight)

    def _expire(self, flight: Flight, may_read: bool = True) -> None:
        flight.awaits_use = False
        if may_read and (flight.caller is Caller.DDP or flight.has_finished()):
            is_intact = flight.caller is Caller.DDP or (flight.is_watched and not flight.is_ddps)
            self.sender.read_result(flight, not is_intact)
        else:
            self.sender.give_up(flight, _NEVER_WAITED)

    def _contain(self, action: Callable[[], object]) -> None:
        try:
            with compat.DisableTorchFunction():
                action()
        except Exception as error:
            self.fail(error)

    # Kernels, from inside the dispatch mode.

    def takes(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a kernel that is about to run launches a collective, or races with one."""
        if operator.name.startswith(_LAUNCHES):
            return True
        return bool(self.flights.open) and self._meet(
            used_by(operator, args, kwargs), operator.name
        )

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

    def _meet(self, used: list[Buffer], operator: str, launched: Flight | None = None) -> bool:
        """Return whether a kernel, or a collective that is `launched`, uses a buffer in flight."""
        is_busy = False
        for flight in self.flights.open:
            name = "" if launched else operator
            if flight.is_ddps or not (overlap := worst_overlap(used, flight.buffers, name)):
                continue
            if flight.has_finished():
                self._read(self.flights.take(partial(_is, flight)))
                continue
            is_busy = True
            # A device's stream may order two launches, and one that is deferred reads later.
            if flight.is_deferred or (launched and not flight.on_host):
                _forget(flight)
            elif flight.on_host or flight.caller is Caller.PYTHON:
                self._note_touch(flight, operator, overlap)
            else:  # It may have been waited for in C++.
                for taken in self.flights.take(partial(_is, flight)):
                    self.sender.read_result(taken, is_late=True)
        return is_busy

    def _note_touch(self, flight: Flight, operator: str, overlap: Overlap) -> None:
        # Nothing tells whether gloo has sent a message, so its values have to.
        is_hosts_send = flight.on_host and flight.part.kind == Kind.SEND and not flight.received
        part, raced = flight.part, overlap is Overlap.CERTAIN and not is_hosts_send
        if flight.is_reported or (part.touched and not raced):
            return
        site = self.site(_api_name(flight))[0]
        where = f" at {site.source}" if site.source else ""
        part.touched, part.raced = f"{operator}{where} came before the wait", raced
        flight.site = site
        if raced:
            self.sender.send(flight)


def _api_name(flight: Flight) -> str:
    return "recv" if flight.part.kind == Kind.SEND and flight.received else flight.part.kind


def _is(flight: Flight, other: Flight) -> bool:
    return flight is other


def _is_over(flight: Flight, waited: Sequence[Flight]) -> bool:
    """Whether a wait for other calls, or for a barrier, lets the job use this one's result."""
    if flight.thread != threading.get_ident():  # That may use the result while we read it.
        return False
    if flight.on_host:
        return flight.has_finished()
    # A group's collectives run on one stream of the device, in their order.
    return not flight.is_deferred and any(
        (other.turn.series, other.place) == (flight.turn.series, flight.place)
        and other.turn.number > flight.turn.number
        for other in waited
    )


def _is_done(flight: Flight) -> bool:
    """Whether the reducer can have waited for it. gloo completes its future before its `Work`."""
    return not flight.on_host or flight.has_finished() or c10d.future_is_done(flight.work)


def _forget(flight: Flight) -> None:
    flight.part.unread = _CHAINED
    if flight.reader is not None:
        flight.reader.forget()
