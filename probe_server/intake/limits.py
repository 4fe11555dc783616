"""What the server lets a sender ask for. docs/server.md states each limit."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """Return the machine's memory, or the container's if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


@dataclass(frozen=True)
class Limits:
    replay_bytes: int = field(default_factory=lambda: usable_memory() // 2)
    replay_seconds: int = 600  # Without a sign of progress.
    rank_seconds: int = 60  # For a rank that has vanished or failed to come back.
    streams: int = 4096

    @property
    def call_bytes(self) -> int:
        """A replay needs several times a call's size, so a larger one could only fail."""
        return self.replay_bytes // 2

    @property
    def absent_seconds(self) -> int:
        """How long a listed rank has to connect, once every other has finished."""
        return 5 * self.rank_seconds
