"""Notices the use of a buffer in flight, by a kernel or by another collective."""

from collections.abc import Mapping, Sequence
from typing import Any

from probe_agent.pytorch.online.collectives.buffers import Buffer, Overlap, used_by, worst_overlap
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.flights import Flight, Flights
from probe_agent.pytorch.online.collectives.sender import PartSender
from probe_agent.pytorch.online.collectives.waits import Waits
from probe_agent.pytorch.operators import Operator
from probe_proto.collectives import Kind

_CHAINED = "it shares a buffer with another collective, with no wait between the two"


class Touches:
    """Each method returns whether the call that is about to run uses a buffer in flight."""

    def __init__(self, flights: Flights, sender: PartSender, waits: Waits) -> None:
        self._flights = flights
        self._sender = sender
        self._waits = waits

    def of_kernel(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not self._flights.open:
            return False
        is_busy = False
        for flight, overlap in self._unfinished(used_by(operator, args, kwargs), operator.name):
            if flight.is_deferred:  # It has yet to read what we have read.
                forget(flight)
            elif flight.on_host or (flight.caller is Caller.PYTHON and flight.is_watched):
                self._note(flight, operator.name, overlap)
            else:  # It may have been waited for where we could not see.
                if self._flights.take([flight].__contains__):
                    self._sender.read_result(flight, is_late=True)
                continue
            is_busy = True
        return is_busy

    def of_launch(self, launched: Flight) -> bool:
        found = self._unfinished(launched.buffers, "")
        for flight, overlap in found:
            if flight.on_host and not flight.is_deferred:
                self._note(flight, launched.turn.operator, overlap)
            else:  # A device's stream may order the two.
                forget(flight)
        return bool(found)

    def _unfinished(self, used: list[Buffer], operator: str) -> list[tuple[Flight, Overlap]]:
        """Return the calls with such buffers. Those that are over are read, before the use."""
        found = []
        for flight in self._flights.open:
            if flight.may_be_raced and (overlap := worst_overlap(used, flight.buffers, operator)):
                if not flight.has_delivered():
                    found.append((flight, overlap))
                elif not flight.is_ddps:
                    self._waits.read(self._flights.take([flight].__contains__))
        return found

    def _note(self, flight: Flight, operator: str, overlap: Overlap) -> None:
        # Nothing tells whether gloo has sent a message, so its values have to.
        is_hosts_send = flight.on_host and flight.part.kind == Kind.SEND and not flight.received
        part, raced = flight.part, overlap is Overlap.CERTAIN and not is_hosts_send
        if flight.is_reported or (part.touched and not raced):
            return
        site = self._sender.site(flight.api)[0]
        where = f" at {site.source}" if site.source else ""
        part.touched, part.raced = f"{operator}{where} came before the wait", raced
        flight.site = site
        if raced:
            self._sender.send(flight)


def forget(flight: Flight) -> None:
    """Drop what was read of a call, since that need not be what it will send."""
    flight.part.unread = _CHAINED
    if flight.reader is not None:
        flight.reader.forget()
