"""The way to one worker, whether it runs on this machine or on another."""

import mmap
from collections.abc import Sequence
from typing import Protocol

from probe_proto.call import Buffer

PULSE_SECONDS = 1.0


class Lost(Exception):
    """The worker has ended, or never began. The text is the cause."""


class Channel(Protocol):
    tray: mmap.mmap | None

    @property
    def alive(self) -> bool:
        """False if the worker is known to have ended."""

    async def write(self, parts: Sequence[Buffer]) -> None:
        """Return when more may be written. It raises nothing."""

    async def read(self) -> list[bytes]:
        """Return the worker's next lines, or none after a pulse. Raises Lost after its last."""

    def close(self) -> None:
        """End the worker."""
