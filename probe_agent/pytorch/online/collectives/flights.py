"""The collectives that have been launched, and whose results have not been read yet."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import devices, graph_captures
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.buffers import Buffer, buffers_of
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.launches import Turn
from probe_agent.pytorch.online.collectives.parts import PartReader
from probe_agent.pytorch.online.collectives.transfers import Transfer, tensors_of
from probe_agent.pytorch.online.gate import IN_FLIGHT, WATCHES_KERNELS
from probe_proto.call import Site
from probe_proto.collectives import Kind, Part


@dataclass(eq=False)
class Flight:
    """One collective or message. If it was not chosen, only its buffers are watched."""

    turn: Turn
    transfer: Transfer
    part: Part
    caller: Caller
    step: int
    site: Site = field(default_factory=Site)
    reader: PartReader | None = None
    failure: Unreadable | None = None
    work: Any = None
    thread: int = field(default_factory=threading.get_ident)
    is_deferred: bool = False  # Whether it is launched later, with others, or has no `Work`.
    is_watched: bool = False  # Whether each kernel of its thread has been seen since the launch.
    is_reported: bool = False
    awaits_use: bool = False  # Whether it is to be read once more, when backward ends.
    versions: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.sent, self.received = (
            tensors_of(self.transfer.sent),
            tensors_of(self.transfer.received),
        )
        self.buffers: list[Buffer] = buffers_of(self.received, True) + buffers_of(self.sent, False)
        # The call's arguments would keep a process group alive that the job has destroyed.
        transfer = self.transfer
        self.turn = self.turn._replace(transfer=lambda: transfer)
        is_on_device = bool(self.sent or self.received) and not self.on_host
        self._is_recorded = is_on_device and devices.is_recording_graph(self.place.type)

    @property
    def place(self) -> torch.device:
        return (self.received or self.sent)[0].device

    @property
    def on_host(self) -> bool:
        return self.place.type == "cpu"

    @property
    def is_ddps(self) -> bool:
        return self.caller in (Caller.REDUCER, Caller.DDP)

    @property
    def may_be_raced(self) -> bool:
        """Whether a use before its end can be told. On a device, DDP's waits cannot be seen."""
        if self.on_host:
            return self.caller is not Caller.DDP
        return not self.is_ddps and self._may_be_queried

    @property
    def _may_be_queried(self) -> bool:
        """Asking for a device's event breaks a graph's capture, and fails for one in a graph."""
        return self.on_host or not (self._is_recorded or graph_captures.under_way())

    @property
    def api(self) -> str:
        return "recv" if self.part.kind == Kind.SEND and self.received else self.part.kind

    def has_result_in(self, storages: set[int]) -> bool:
        """A broadcast's root has its input for a result."""
        return any(
            b.storage in storages and (b.is_written or not self.received) for b in self.buffers
        )

    def note_versions(self) -> None:
        self.versions = c10d.versions(self.received)

    def was_written(self) -> bool:
        """Whether an operator has written a result's storage, or gloo's threads have."""
        return self.versions != c10d.versions(self.received)

    def has_finished(self) -> bool:
        """Whether that is known without a wait. For gloo's messages it is only after one."""
        is_launched = self.work is not None and not self.is_deferred
        return is_launched and self._may_be_queried and c10d.is_completed(self.work)

    def has_delivered(self) -> bool:
        """Likewise, but C++ waits for the future of gloo's sum, which is done before the `Work`."""
        by_future = self.on_host and self.caller in (Caller.REDUCER, Caller.UNKNOWN)
        by_future &= self.transfer.kind is Kind.ALL_REDUCE and self.work is not None
        return self.has_finished() or (by_future and c10d.future_is_done(self.work))


class Flights:
    """Any thread may take some out, and each is taken only once."""

    def __init__(self, attention: Any) -> None:
        self.open: list[Flight] = []  # In the order of their launches. It is replaced, not changed.
        self._attention = attention
        self._lock = threading.RLock()
        self._set([])

    def add(self, flights: Sequence[Flight]) -> None:
        with self._lock:
            self._set([*self.open, *flights])

    def take(self, wanted: Callable[[Flight], object]) -> list[Flight]:
        candidates = [flight for flight in self.open if wanted(flight)]  # It may ask a device.
        with self._lock:
            taken = [flight for flight in candidates if flight in self.open]
            self._set([flight for flight in self.open if flight not in taken])
        return taken

    def _set(self, flights: list[Flight]) -> None:
        self.open = flights
        self._attention[IN_FLIGHT] = len(flights)
        self._attention[WATCHES_KERNELS] = any(flight.may_be_raced for flight in flights)
