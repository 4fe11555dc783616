"""Copies the values of the calls that are taken, and sends them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.api_capture import Finish
from probe_agent.pytorch.online.snapshot import Scratch, Snapshot
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Site
from probe_proto.torch_values import storage_key

_MAX_BUSY_STORAGES = 100_000

# It takes the kernel's result, just after the kernel has run.
After = Callable[[object], None]
# It has the last word on a call before that is sent, and reads no tensor's `data`.
Amend = Callable[[Call], Call]


class KernelSender:
    """The way of a call that is taken, up to the sidecar. Any thread that computes calls it."""

    def __init__(self, task: OnlineTask) -> None:
        self._task = task
        self._busy_storages: set[Hashable] = set()
        self._scratches: list[Scratch] = []

    def note_call(
        self,
        operator: Operator,
        args: Sequence[Any],
        tensors: Sequence[torch.Tensor],
        device_type: str,
    ) -> None:
        """Remember the memory that a call, taken or not, goes on writing after it has returned."""
        if _writes_in_background(operator, args, device_type):
            if len(self._busy_storages) > _MAX_BUSY_STORAGES:
                self._busy_storages.clear()
            self._busy_storages.update(storage_key(t) for t in tensors if t.layout == torch.strided)

    def begin(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        amend: Amend | None = None,
    ) -> After:
        """Take a kernel that is about to run."""
        try:
            scratch = self._scratches.pop()
        except IndexError:  # Another thread has it, or a kernel that raised did.
            scratch = Scratch()
        try:
            snapshot = self._snapshot(operator, args, kwargs, device_type, scratch)
        except Unreadable as error:
            unread = self._unreadable(operator, site, error)
            return lambda result: self._task.send(unread)
        return partial(self._send, snapshot, operator, site, scratch, amend)

    def begin_whole(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
    ) -> Finish:
        """Take a whole API call, whose values are kept for its backward. Raises Unreadable."""
        snapshot = self._snapshot(operator, args, kwargs, device_type)
        return partial(self._finish, snapshot, operator, site)

    def poll(self) -> bool:
        """Send the calls whose copies have arrived, without waiting. Return whether any is left."""
        return False

    def _send(
        self,
        snapshot: Snapshot,
        operator: Operator,
        site: Site,
        scratch: Scratch,
        amend: Amend | None,
        result: object,
    ) -> None:
        call = self._finish(snapshot, operator, site, result)
        self._task.send(amend(call) if amend else call)
        scratch.clear()
        self._scratches.append(scratch)

    def _finish(self, snapshot: Snapshot, operator: Operator, site: Site, result: object) -> Call:
        try:
            return snapshot.finish(site, result)
        except Unreadable as error:
            return self._unreadable(operator, site, error)
        except (MemoryError, RuntimeError) as error:
            return self._unreadable(operator, site, _failed_reading(error))

    def _unreadable(self, operator: Operator, site: Site, error: Unreadable) -> Call:
        self._task.note_unreadable(error)
        return Call(operator.name, site, operator.schema, unreadable=str(error)[:500])

    def _snapshot(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
        scratch: Scratch | None = None,
    ) -> Snapshot:
        if operator.collective:
            raise Unreadable("a collective cannot be replayed from one rank's data")
        try:
            return Snapshot(operator, args, kwargs, device_type, self._busy_storages, scratch)
        except (MemoryError, RuntimeError) as error:
            raise _failed_reading(error) from None


def _writes_in_background(operator: Operator, args: Sequence[Any], device_type: str) -> bool:
    non_blocking = operator.name == "aten.copy_.default" and any(args[2:])
    on_side_stream = (
        bool(operator.written) and device_type != "cpu" and devices.on_side_stream(device_type)
    )
    return operator.collective or non_blocking or on_side_stream


def _failed_reading(error: Exception) -> Unreadable:
    return Unreadable(str(error)) if isinstance(error, devices.CannotWait) else ReadFailed(error)
