"""Sends a call once its copies from a device have arrived, and bounds what may wait so."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from probe_agent.online.checker import Checker
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.online.downloads import Download, downloader
from probe_proto import host
from probe_proto.call import Call, Fate, Tensor

# The rest of the pool is for the call that `has_room` lets in last.
_PENDING_SHARE_OF_POOL = 0.3
# Of the host's free memory, for all its ranks. For a moment a call may take twice its size.
_SHARE_OF_MEMORY = 0.25
_RANKS_ON_HOST, _DEVICES = 2, 8  # How many ranks there may be, if the launcher does not say.


@dataclass
class _Pending:
    """A call that has run, while its copies are under way."""

    download: Download
    call: Callable[[], Call | None]

    def has_arrived(self) -> bool:
        return self.download.has_arrived()

    def release(self) -> None:
        self.download.release()


def new_download(checker: Checker) -> Download:
    """Return a download for one call, which makes room by sending the calls before it."""
    downloader().reclaim()
    return Download(partial(_send_arrived, checker))


def read_into(download: Download, tensor: torch.Tensor) -> Tensor:
    """Queue the copy of a device's tensor for a call whose tensors are read at several times."""
    try:
        return gradients.with_data(tensor, download.read(tensor))
    finally:
        download.mark()


def send_later(
    checker: Checker,
    download: Download,
    build: Callable[[], Call],
    bytes_to_send: int | None,
    host_bytes: int = 0,
) -> None:
    """Give a call its place in the stream. `build` completes the download, and makes the call.

    `host_bytes` is what it holds beside its download. Without `bytes_to_send`, the caller has
    charged the budget for them.
    """
    if (sidecar := checker.sidecar) is not None:
        sidecar.count(Fate.TAKEN)
        sidecar.send_later(_Pending(download, build), download.size + host_bytes, _room())
        if bytes_to_send is not None:
            checker.note_sent(bytes_to_send)


def keep_later(checker: Checker, download: Download, keep: Callable[[], object]) -> None:
    """Call `keep` once the copies have arrived, in the stream's order, and send nothing."""

    def arrived() -> None:
        download.complete()
        keep()

    if (sidecar := checker.sidecar) is not None:
        sidecar.send_later(_Pending(download, arrived), download.size, _room())


def largest_call(checker: Checker, device_type: str) -> int:
    """Return how many bytes of one call this host's memory and the spool can now spare.

    It is a power of two, so that the part of a graph that fits, and its gap's text, seldom change.
    """
    ranks = host.local_ranks() or (_RANKS_ON_HOST if device_type == "cpu" else _DEVICES)
    spool = min(checker.settings.spool_mib << 20, host.disk_room(Path(checker.settings.spool)))
    spare = min(int(host.free_memory() * _SHARE_OF_MEMORY / ranks), spool // 2)
    return 1 << spare.bit_length() - 1 if spare > 0 else 0


def _room() -> int:
    return int(downloader().pool.capacity * _PENDING_SHARE_OF_POOL)


def _send_arrived(checker: Checker) -> None:
    if (sidecar := checker.sidecar) is not None:
        sidecar.poll(waits_for_ring=True)
