"""Copies the tensors of a compiled call, which are read at several times, and sends the call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.compiled.checks import Checks
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.excerpt_reader import ExcerptReader, Layout
from probe_agent.pytorch.online.kernel_sender import reading
from probe_agent.pytorch.online.pending_calls import new_download, send_later
from probe_agent.pytorch.online.snapshot import PINNED
from probe_proto.call import Buffer, Call, Site, Tensor
from probe_proto.torch_values import SWAPPED, is_swapped, read_elements, storage_key, to_torch

Later = Callable[[], Tensor]  # It gives a value once the copies have arrived.
_storages = count(1)  # A backward's call also has its forward's copies.


class Copies:
    """One call's copies. A device's are not waited for. Each way to read raises Unreadable."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._download: Download | None = None
        self._storages: dict[Hashable, int] = {}
        self.size = 0

    def expect_device(self) -> None:
        """From now on a pinned tensor is refused, since the device may still be filling it."""
        self._download = self._download or new_download(self._checks.task)

    def read(self, tensor: torch.Tensor, in_place: bool = False) -> Tensor:
        """Those that are read `in_place` must all be alive, and show which share their memory."""
        with self._reading():
            if tensor.layout is not torch.strided or not compat.has_storage(tensor):
                raise Unreadable("it has a tensor that is sparse, or has no memory")
            copy = replace(gradients.with_data(tensor, self._fetch(tensor)), storage=_new_storage())
        if not in_place:
            return copy
        storage = self._storages.setdefault(storage_key(tensor), copy.storage)
        return replace(copy, storage=storage, offset=int(tensor.storage_offset()))

    def read_rows(self, table: torch.Tensor, rows: Sequence[int]) -> Later:
        reader = ExcerptReader(0, Layout.of(table), {0: rows})
        with self._reading():
            pieces = reader.read(table, self._fetch)
        return lambda: reader.record(pieces, _new_storage())

    def read_now(self, tensor: torch.Tensor) -> torch.Tensor:
        """Wait for the device, and return a copy on the host that is no part of the call."""
        with self._reading():
            return to_torch(gradients.copy_to_host(tensor))

    def send(self, site: Site, build: Callable[[Site], Call]) -> None:
        """`build` is called once the copies have arrived."""
        task, download = self._checks.task, self._download
        with task.ordering:
            site = self._checks.dated(site)
            if download is None:
                task.send(build(site))
                return

            def complete() -> Call:
                download.complete()
                with unseen():
                    return build(site)

            send_later(task, download, complete, self.size)
        task.spend(download.device_seconds)
        self._checks.host.note_copies()

    def _fetch(self, tensor: torch.Tensor) -> Buffer:
        if is_swapped(tensor):
            raise Unreadable(SWAPPED)
        if (device_type := tensor.device.type) in DEVICE_TYPES:
            devices.before_copies(device_type)
            self._download = self._download or new_download(self._checks.task)
            data = self._download.read(tensor)
        elif self._download is not None and tensor.numel() and tensor.is_pinned():
            raise Unreadable(PINNED)
        else:
            data = gradients.copy_to_host(tensor).data
        self.size += len(data)
        return data

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with reading():
                try:
                    yield
                finally:
                    if self._download is not None:
                        self._download.mark()
        except Unreadable as error:
            self._checks.task.note_unreadable(error)
            raise


def from_host(tensor: torch.Tensor) -> Tensor:
    """Return for the wire a tensor that the agent has made."""
    return replace(gradients.with_data(tensor, read_elements(tensor)), storage=_new_storage())


def _new_storage() -> int:
    return next(_storages) % (1 << 31)
