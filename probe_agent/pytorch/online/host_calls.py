"""Labels and sends the calls that the gate copies and encodes by itself, with host_call.h."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probe_agent.online.ring import StoreLoan
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.modes import Observer
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.races import Race
from probe_agent.pytorch.operators import Operator
from probe_proto import codec
from probe_proto.call import Fate, Site
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import memory_at


@dataclass(slots=True)
class _Open:
    """A call between its `begin` and its `end`."""

    operator: Operator
    site: Site
    loan: StoreLoan
    race: Race | None
    began: float


class _Local(threading.local):
    """Two threads have a call open at once if the sidecar, with its store, was replaced between."""

    call: _Open | None = None


class HostCalls:
    """What the gate calls around such a kernel. The tensor store admits one call at a time."""

    def __init__(self, owner: Observer, task: OnlineTask, kernels: Kernels, labels: Labels) -> None:
        self._owner = owner
        self._task = task
        self._kernels = kernels
        self._labels = labels
        self._open = _Local()

    def begin(
        self, operator: Operator, room: int, storages: Sequence[int], written: Sequence[int]
    ) -> int:
        """Return the store's address, with that much room, or 0 to leave the call to the mode."""
        began, thread, task = time.perf_counter(), current.thread, self._task
        self._open.call = None  # One that was interrupted gives the store back.
        if thread.in_own_kernel or thread.modes_above or compat.in_compiled_function():
            return 0
        try:
            if not (self._owner.active and task.wanted and self._kernels.takes_on_host(operator)):
                return 0
            if (sidecar := task.sidecar) is None or (loan := sidecar.borrow_store()) is None:
                return 0
            if not (address := loan.store.lend(room)):
                return 0
            api, backward, place = self._labels.kernel(operator.api)
            site = Site(task.step, api, backward, place.module, place.source)
            self._kernels.seen += 1
            races = self._kernels.races
            if thread.has_modes:
                races.note_thread()
            race = races.begin(set(storages), set(written)) if races.are_possible else None
            self._open.call = _Open(operator, site, loan, race, began)
            return address
        except Exception as error:
            self._owner.fail(error)
            return 0

    def end(self, parts: list[int], storages: list[int], rest: Any, kernel_seconds: float) -> None:
        """`parts` and `rest` are those of `HostCall`. There are no parts if nothing was taken."""
        call, self._open.call = self._open.call, None
        if call is None:
            return
        try:
            call.loan.store.take_back()
            if parts:
                with self._task.ordering:  # Another thread may end the step or the stream.
                    self._send(call, parts, storages, rest)
                self._task.spend(time.perf_counter() - call.began - kernel_seconds)
        except Exception as error:
            self._owner.fail(error)
        finally:
            call.loan.end()
            if call.race is not None:
                self._kernels.races.end_call(call.race)

    def _send(self, call: _Open, parts: list[int], storages: list[int], rest: Any) -> None:
        task, operator, site, race = self._task, call.operator, call.site, call.race
        if task.finished or (sidecar := task.sidecar) is None or not sidecar.lent(call.loan):
            return
        site.step = task.step
        header = codec.heading(operator.name, operator.schema, precision_flags("cpu"), site)
        header += memory_at(parts[0], parts[1])
        del parts[:2]
        if rest is None and not (race and race.overlapped):
            sidecar.count(Fate.TAKEN)
            sidecar.send_stored(header, parts)
            return
        whole = codec.decode(header, b"".join(call.loan.store.copies(parts)))
        if rest is not None:
            with compat.DisableTorchFunction():
                whole = self._kernels.sender.complete(whole, operator, storages, call.loan, rest)
        task.send(race.amend(whole) if race else whole)
