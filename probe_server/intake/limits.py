"""What the server lets a sender ask for. docs/server.md states each limit."""

from dataclasses import dataclass, field

from probe_proto.host import usable_cores, usable_memory

__all__ = ["Limits", "usable_cores", "usable_memory"]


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
