"""Copies the values of the calls that are taken, and sends them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.online.ring import StoreLoan
from probe_agent.online.task import OnlineTask
from probe_agent.online.tensor_store import TensorStore
from probe_agent.pytorch import devices, graph_captures
from probe_agent.pytorch.online.api_capture import Finish
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.pending_calls import new_download, send_later
from probe_agent.pytorch.online.snapshot import Snapshot, is_non_blocking
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Site
from probe_proto.torch_values import storage_key

_MAX_BUSY_STORAGES = 100_000

# It takes the kernel's result, just after the kernel has run.
After = Callable[[object], None]
# It has the last word on a call before that is sent. A tensor's `data` is only lent to it.
Amend = Callable[[Call], Call]


class KernelSender:
    """The way of a call that is taken, up to the sidecar. Any thread that computes calls it."""

    def __init__(self, task: OnlineTask) -> None:
        self._task = task
        self._busy_storages: set[Hashable] = set()
        if torch.backends.cuda.is_built():  # Another thread may begin one before our first copy.
            graph_captures.watch("cuda")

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
        download: Download | None = None,
    ) -> After:
        """Take a kernel that is about to run. `download` has other copies that `amend` needs."""
        try:
            if device_type in DEVICE_TYPES:
                send = self._begin_download(operator, args, kwargs, site, device_type, download)
                return partial(send, amend)
            loan = sidecar.borrow_store() if (sidecar := self._task.sidecar) else None
            store = loan.store if loan else None
            snapshot = self._snapshot(operator, args, kwargs, device_type, store)
        except Unreadable as error:
            unread = self._unreadable(operator, site, error)
            return lambda result: self._task.send(unread)
        return partial(self._send, snapshot, operator, site, loan, amend)

    def begin_whole(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
    ) -> Finish:
        """Take a whole API call, whose values may be kept for its backward. Raises Unreadable."""
        if device_type in DEVICE_TYPES:
            send = self._begin_download(operator, args, kwargs, site, device_type)
        else:
            snapshot = self._snapshot(operator, args, kwargs, device_type)
            send = partial(self._send, snapshot, operator, site, None)
        return Finish(Call(operator.name, site, operator.schema), send)

    def complete(
        self, call: Call, operator: Operator, storages: Sequence[int], loan: StoreLoan, rest: Any
    ) -> Call:
        """Add to a call what the gate could not copy: its result, and each write by position.

        `storages` are the addresses of those that the call has numbered.
        """
        result, *changed = rest
        snapshot = Snapshot(operator, (), {}, "cpu", set(), loan.store)
        snapshot.number_storages(storages)
        outputs = self._finish(snapshot, operator, call.site, (changed, result))
        if outputs.unreadable:
            return outputs
        writes, result = cast(Any, outputs.result)
        return replace(call, result=result, writes=dict(writes))

    def poll(self) -> bool:
        """Send the calls whose copies have arrived, without waiting. Return whether any is left."""
        return (sidecar := self._task.sidecar) is not None and sidecar.poll()

    def _begin_download(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        download: Download | None = None,
    ) -> Callable[[Amend | None, object], None]:
        download = download or new_download(self._task)
        with _marking(download):
            snapshot = self._snapshot(operator, args, kwargs, device_type, download=download)
        return partial(self._send_later, snapshot, operator, site, download)

    def _send_later(
        self,
        snapshot: Snapshot,
        operator: Operator,
        site: Site,
        download: Download,
        amend: Amend | None,
        result: object,
    ) -> None:
        task = self._task
        try:
            with _marking(download):
                snapshot.read_outputs(result)
        except Unreadable as error:
            unread = self._unreadable(operator, site, error)
            task.send(amend(unread) if amend else unread)
        else:
            build = partial(self._arrived_call, snapshot, operator, site, download, amend)
            send_later(task, download, build, snapshot.bytes_to_send, snapshot.host_bytes)
        task.spend(download.device_seconds)
        self.poll()

    def _arrived_call(
        self,
        snapshot: Snapshot,
        operator: Operator,
        site: Site,
        download: Download,
        amend: Amend | None,
    ) -> Call:
        try:
            with reading():
                download.complete()
                call = snapshot.call(site)
        except Unreadable as error:
            return self._unreadable(operator, site, error)
        return amend(call) if amend else call

    def _send(
        self,
        snapshot: Snapshot,
        operator: Operator,
        site: Site,
        loan: StoreLoan | None,
        amend: Amend | None,
        result: object,
    ) -> None:
        call = self._finish(snapshot, operator, site, result)
        self._task.send(amend(call) if amend else call)
        if loan:
            loan.end()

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
        store: TensorStore | None = None,
        download: Download | None = None,
    ) -> Snapshot:
        if operator.collective:
            raise Unreadable("a collective cannot be replayed from one rank's data")
        try:
            busy = self._busy_storages
            return Snapshot(operator, args, kwargs, device_type, busy, store, download)
        except (MemoryError, RuntimeError) as error:
            raise _failed_reading(error) from None


def _writes_in_background(operator: Operator, args: Sequence[Any], device_type: str) -> bool:
    non_blocking = is_non_blocking(operator, args, {})
    on_side_stream = (
        bool(operator.written) and device_type != "cpu" and devices.on_side_stream(device_type)
    )
    return operator.collective or non_blocking or on_side_stream


@contextmanager
def reading() -> Iterator[None]:
    """Turn the failure of a copy into Unreadable."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        raise _failed_reading(error) from None


@contextmanager
def _marking(download: Download) -> Iterator[None]:
    """Mark the end of the block's copies, even if it fails, so that their memory can be reused."""
    with reading():
        try:
            yield
        finally:
            download.mark()


def _failed_reading(error: Exception) -> Unreadable:
    return Unreadable(str(error)) if isinstance(error, devices.CannotWait) else ReadFailed(error)
