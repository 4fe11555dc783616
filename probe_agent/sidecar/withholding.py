"""Keeps back the tensors of calls that the server at the other end cannot judge.

The job leaves those unread once it knows, but its first calls come before any server has spoken.
Only the connection is shortened: a spool, or a later server with other plugins, gets them whole.
"""

from typing import cast

from probe_agent.sidecar.backlog import Backlog, Overtaken
from probe_agent.sidecar.dedup import DedupEncoder
from probe_proto import codec, messages, stream
from probe_proto.capabilities import Capabilities

# A smaller payload is sent, which costs less than reading each header and a message of its own.
_LEAST_BYTES = 16 << 10


class _Cleared:
    """A backlog that seems to end where the records that are cleared for sending do."""

    def __init__(self, backlog: Backlog) -> None:
        self.committed = backlog.acknowledged
        self.views = backlog.views
        self._backlog = backlog

    @property
    def acknowledged(self) -> int:
        return self._backlog.acknowledged


class WithholdingEncoder:
    """The uploads of one connection. gRPC's sending thread calls it."""

    def __init__(self, backlog: Backlog) -> None:
        self.capabilities: Capabilities | None = None
        self._backlog = backlog
        self._cleared = _Cleared(backlog)
        self.dedup = DedupEncoder(cast(Backlog, self._cleared))

    def next_upload(self) -> bytes:
        """Return the next message, of what is committed. It is empty if there is nothing."""
        cleared, dedup = self._cleared, self.dedup
        cleared.committed = max(cleared.committed, cleared.acknowledged)
        try:
            withheld = self._clear(self.capabilities)
        except Overtaken:  # An earlier connection had delivered it.
            return b""
        if withheld is None or dedup.offset < cleared.committed:
            return dedup.next_upload()
        (head, size), start = withheld, dedup.offset
        dedup.offset = cleared.committed = start + len(head) + size
        return messages.join_upload([head], offset=start, withheld=size)

    def _clear(self, capabilities: Capabilities | None) -> tuple[bytes, int] | None:
        """Clear records up to one that is withheld. Return its head, and its payload's size."""
        cleared = self._cleared
        end = min(self._backlog.committed, self.dedup.offset + messages.CHUNK_BYTES)
        while (start := cleared.committed) < end:
            header, payload = stream.PREFIX.unpack(self._read(start, stream.PREFIX.size))
            size = stream.PREFIX.size + header
            if capabilities and payload >= _LEAST_BYTES and size <= messages.CHUNK_BYTES:
                head = self._read(start, size)
                operator = codec.operator_in_need_of_reference(head[stream.PREFIX.size :])
                if payload > capabilities.call_bytes or (
                    operator and not capabilities.has_reference(operator)
                ):
                    return head, payload
            cleared.committed += size + payload
        return None

    def _read(self, start: int, size: int) -> bytes:
        return b"".join(self._backlog.views(start, start + size))
