"""Keeps a kernel from being blamed for what another thread wrote while it ran."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call
from probe_proto.torch_values import storage_key, tensors_in

_RACED = "another thread wrote to the storage of one of its tensors while it ran"


@dataclass
class Race:
    """One call that is taken, from before its inputs are read until its outputs are."""

    used: set[Hashable]  # Storages.
    written: set[Hashable]
    overlapped: bool = False

    def amend(self, call: Call) -> Call:
        if self.overlapped:
            return Call(call.operator, call.site, call.schema, unreadable=_RACED)
        return call


class Races:
    """The calls that are being taken, and the optimizers that are updating, on all threads."""

    def __init__(self) -> None:
        self.are_possible = False  # Whether another thread has started or computed.
        self.several_compute = False
        self._first: int | None = None
        # Weakly, since a call that raises never reports its end.
        self._calls: weakref.WeakValueDictionary[int, Race] = weakref.WeakValueDictionary()
        self._updates: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note_thread(self) -> None:
        if self._first is None:
            self._first = threading.get_ident()
        elif self._first != threading.get_ident():
            self.are_possible = self.several_compute = True

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.note_thread()
        if self.are_possible:
            self._updates[threading.get_ident()] = optimizer
            for race in _of_other_threads(self._calls):
                race.overlapped |= not race.used.isdisjoint(_weights(optimizer))

    def end_update(self) -> None:
        if self.are_possible:
            self._updates.pop(threading.get_ident(), None)

    def begin_call(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Race:
        used = tensors_in(args, *kwargs.values())
        return self.begin(_storages(used), _storages(operator.written_tensors(args, kwargs)))

    def begin(self, used: set[Hashable], written: set[Hashable]) -> Race:
        """The same for a call of which only the storages are known."""
        race = Race(used, written)
        self._calls[threading.get_ident()] = race
        for other in _of_other_threads(self._calls):
            race.overlapped |= not race.used.isdisjoint(other.written)
            other.overlapped |= not other.used.isdisjoint(race.written)
        for optimizer in _of_other_threads(self._updates):
            race.overlapped |= not race.used.isdisjoint(_weights(optimizer))
        return race

    def end_call(self, race: Race) -> None:
        if self._calls.get(threading.get_ident()) is race:
            del self._calls[threading.get_ident()]


def _of_other_threads(by_thread: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    mine = by_thread.get(threading.get_ident())
    values = (known() for known in by_thread.valuerefs())
    return [value for value in values if value is not None and value is not mine]


def _weights(optimizer: torch.optim.Optimizer) -> set[Hashable]:
    with compat.DisableTorchFunction():
        return _storages(weight for group in optimizer.param_groups for weight in group["params"])


def _storages(tensors: Iterable[torch.Tensor]) -> set[Hashable]:
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)  # A DTensor's.
    return {storage_key(t) for t in local if compat.has_storage(t) and not t.is_nested}
