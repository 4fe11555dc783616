"""Reads each collective's result just after the job's own wait, on the stream that waited.

So nothing waits for a collective on our account, and a wait that the job lacks is not made up for.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.collectives.buffers import buffers_of
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.flights import Flight, Flights
from probe_agent.pytorch.online.collectives.sender import PartSender
from probe_agent.pytorch.online.collectives.series import Group
from probe_proto.collectives import Kind

_MOST_OPEN = 256
_NEVER_WAITED = "the job was not seen to wait for it"
_FAILED = "the job's wait for it failed"


class Waits:
    """Any thread that launches or waits calls it, and so do a backend's, by way of futures."""

    def __init__(
        self, flights: Flights, sender: PartSender, fail: Callable[[BaseException], None]
    ) -> None:
        self._flights = flights
        self._sender = sender
        self._fail = fail
        self._unused: list[Flight] = []  # That were read, and await their use.

    def after_launch(self, flights: list[Flight], work: Any, is_deferred: bool) -> None:
        with compat.DisableTorchFunction():
            for flight in flights:
                flight.work, flight.is_deferred = work, is_deferred
                flight.note_versions()
            if work is None and not is_deferred:  # It ran on the job's own stream.
                self.read(flights)
                return
            self._flights.add(flights)
        if flights[0].caller is Caller.REDUCER:
            self._when_backward_ends(self._read_reducers)

    def end_coalescing(self, group: Group, work: Any) -> None:
        if flights := self._flights.take(lambda f: f.is_deferred and f.turn.group is group):
            self.after_launch(flights, work, False)

    def settle_earlier(self, caller: Caller) -> None:
        """Let go of the tensors of calls that DDP has waited for, or that nothing will wait for."""
        ddps = [flight for flight in self._flights.open if flight.caller is Caller.DDP]
        if finished := ddps[:-1] if caller is Caller.DDP else ddps:
            self.read(self._flights.take(finished.__contains__))
        if oldest := self._flights.open[:-_MOST_OPEN]:
            for flight in self._flights.take(oldest.__contains__):
                self._expire(flight)

    def end_step(self, step: int, is_last: bool) -> None:
        """Send the parts of the calls that have been open for a whole step."""
        if self._flights.open or self._unused:
            with compat.DisableTorchFunction():
                for flight in self._flights.take(lambda f: is_last or f.step < step):
                    self._expire(flight, may_read=flight.on_host or not is_last)
                while self._unused:
                    self._sender.send(self._unused.pop())

    def waiting(self, work: Any, tensor: torch.Tensor | None) -> Callable[[bool], None] | None:
        """They are taken out first, since a wait may run kernels that write the result."""
        if tensor is None:
            flights = self._flights.take(lambda f: f.work is work and not f.is_deferred)
        else:
            with compat.DisableTorchFunction():
                storages = {buffer.storage for buffer in buffers_of([tensor], False)}
            flights = self._flights.take(lambda flight: flight.has_result_in(storages))
        return partial(self._after_wait, flights)

    def _after_wait(self, flights: list[Flight], succeeded: bool) -> None:
        with compat.DisableTorchFunction():
            if not succeeded:
                for flight in flights:
                    self._sender.give_up(flight, _FAILED)
                return
            works = [flight.work for flight in flights if flight.work is not None]
            self.read(
                self._flights.take(
                    lambda f: (
                        any(f.work is work for work in works)
                        or (not f.is_ddps and _is_over(f, flights))
                    )
                )
                + flights
            )

    def future_of(self, work: Any, future: Any) -> Any:
        """Return a future that completes once we have read the result, and so before any use."""
        flights = [flight for flight in self._flights.open if flight.work is work]
        if not flights:
            return None
        if compat.current_graph_task() != -1:  # It may be a communication hook of DDP's.
            for flight in flights:
                flight.awaits_use = flight.on_host and flight.transfer.kind is Kind.ALL_REDUCE
            self._when_backward_ends(partial(self._read_used, flights))

        def read(done: Any) -> Any:
            value = done.value()
            self._contain(lambda: self.read(self._flights.take(flights.__contains__)))
            flights.clear()
            return value

        return future.then(read)

    def end_broadcasts(self) -> None:
        with compat.DisableTorchFunction():
            self.read(self._flights.take(lambda flight: flight.caller is Caller.DDP))

    def _when_backward_ends(self, action: Callable[[], None]) -> None:
        """A callback that another adds runs after the reducer's, which waits for its buckets."""
        last = partial(self._contain, action)
        compat.after_backward(lambda: compat.after_backward(last))

    def _read_reducers(self) -> None:
        if compat.current_node() is None:  # Or only a checkpoint's inner backward has ended.
            for flight in self._flights.take(_is_reduced):
                self._sender.read_result(flight, flight.was_written())

    def _read_used(self, flights: list[Flight]) -> None:
        for flight in flights:
            flight.awaits_use = False
        while self._unused:
            self._sender.read_at_use(self._unused.pop())

    def read(self, flights: Sequence[Flight]) -> None:
        for flight in flights:
            # A device may have been waited for in ways that we do not see.
            is_late = not (flight.on_host or flight.is_watched or flight.is_ddps)
            self._sender.read_result(flight, is_late and flight.was_written())
            if flight.awaits_use and flight.reader is not None:
                self._unused.append(flight)

    def _expire(self, flight: Flight, may_read: bool = True) -> None:
        flight.awaits_use = False
        if may_read and (flight.caller is Caller.DDP or flight.has_finished()):
            is_intact = flight.caller is Caller.DDP or (flight.is_watched and not flight.is_ddps)
            self._sender.read_result(flight, not is_intact)
        else:
            self._sender.give_up(flight, _NEVER_WAITED)

    def _contain(self, action: Callable[[], object]) -> None:
        try:
            with compat.DisableTorchFunction():
                action()
        except Exception as error:
            self._fail(error)


def _is_reduced(flight: Flight) -> bool:
    """Whether it is a bucket that DDP's reducer can have waited for."""
    return flight.caller is Caller.REDUCER and (not flight.on_host or flight.has_delivered())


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
