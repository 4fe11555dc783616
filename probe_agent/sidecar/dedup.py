"""Cuts a connection's part of the stream into uploads, and leaves out what it has carried before.

Only the connection is shortened. The stream keeps its offsets, so a spool, a restart and a second
connection need nothing that an earlier one held.
"""

from collections import OrderedDict, deque
from typing import Any, NamedTuple

import xxhash

from probe_agent.sidecar.backlog import Backlog, Overtaken
from probe_proto import codec, messages, stream
from probe_proto.call import Buffer
from probe_proto.messages import CHUNK_BYTES

# Anything smaller is sent again, which costs less than remembering it.
_LEAST_BYTES = 4 << 10


class _Stretch(NamedTuple):
    end: int
    is_tensor: bool


class DedupEncoder:
    """The uploads of one connection. gRPC's sending thread calls it."""

    def __init__(self, backlog: Backlog) -> None:
        self.window = 0  # How far back the server remembers.
        self.offset = backlog.acknowledged
        self._backlog = backlog
        self._kept = 0
        self._sent: OrderedDict[bytes, int] = OrderedDict()  # Where in the kept bytes, by hash.
        self._stretches: deque[_Stretch] = deque()  # The rest of the record under way.
        self._keeping = False  # Whether the stretch under way is to be remembered.

    def next_upload(self) -> bytes:
        """Return the next message, of what is committed. It is empty if there is nothing."""
        try:
            return self._pack()
        except Overtaken:  # An earlier connection had delivered it.
            self.offset = self._backlog.acknowledged
            self._sent.clear()
            self._stretches.clear()
            self._keeping = False
            return b""

    def _pack(self) -> bytes:
        first, size, keep = self.offset, 0, False
        parts: list[Buffer] = []
        repeats: list[dict[str, Any]] = []
        while self._sent and next(iter(self._sent.values())) < self._kept - self.window:
            self._sent.popitem(last=False)
        while size < CHUNK_BYTES and len(repeats) < messages.MOST_REPEATS:
            if not self._stretches:
                if self.offset >= self._backlog.committed:
                    break
                self._stretches = self._find_tensors()
            end, is_tensor = self._stretches[0]
            if is_tensor:
                self._stretches[0] = _Stretch(end, False)
                if (source := self._sent.get(digest := self._digest(end))) is not None:
                    repeats.append({"at": size, "source": source, "size": end - self.offset})
                    self.offset = self._stretches.popleft().end
                    continue
                self._sent[digest], self._keeping = self._kept + size, True
            stop = min(end, self.offset + CHUNK_BYTES - size)
            parts += self._backlog.views(self.offset, stop)
            size, keep, self.offset = size + stop - self.offset, keep or self._keeping, stop
            if stop == end:
                self._stretches.popleft()
                self._keeping = False
        if self.offset == first:
            return b""
        if keep:
            self._kept += size
        return messages.join_upload(parts, offset=first, keep=keep, repeats=repeats)

    def _find_tensors(self) -> deque[_Stretch]:
        """Find the tensors worth remembering in the record that begins at `offset`."""
        start = self.offset + stream.PREFIX.size
        header, payload = stream.PREFIX.unpack(b"".join(self._backlog.views(self.offset, start)))
        at, stretches = start + header, deque[_Stretch]()
        if payload >= _LEAST_BYTES:
            for size in codec.buffer_sizes(b"".join(self._backlog.views(start, at))):
                if _LEAST_BYTES <= size <= self.window:
                    stretches += _Stretch(at, False), _Stretch(at + size, True)
                at += size
        stretches.append(_Stretch(start + header + payload, False))
        return stretches

    def _digest(self, end: int) -> bytes:
        digest = xxhash.xxh3_128()
        for view in self._backlog.views(self.offset, end):
            digest.update(view)
        return digest.digest()
