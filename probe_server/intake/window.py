"""The latest bytes of one connection, so that its sender can refer to them and not repeat them."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import WireError

MOST_BYTES = 128 << 20
_BYTES_PER_CHUNK = 256  # What Python needs to hold one, however short.


class Forgotten(Exception):
    """The window shrank before the sender heard of it. A new connection mends that."""


class Window:
    def __init__(self) -> None:
        self._chunks: list[Buffer] = []
        self._starts: list[int] = []
        self._end = 0

    def unpack(self, upload: Any, chunk: Buffer) -> Iterator[tuple[Buffer, bool]]:
        """Yield the stream's bytes, and whether each piece is a repeat. Raises WireError."""
        view, done = memoryview(chunk), 0
        if upload.keep and view:
            self._chunks.append(view)
            self._starts.append(self._end)
            self._end += len(view)
        for repeat in upload.repeats:
            if not done <= repeat.at <= len(view) or repeat.source + repeat.size > self._end:
                raise WireError("a repeat lies outside what the connection has carried")
            if repeat.at > done:
                yield view[done : repeat.at], False
            done = repeat.at
            for piece in self._recall(repeat.source, repeat.source + repeat.size):
                yield piece, True
        if done < len(view):
            yield view[done:], False

    def trim(self, size: int) -> None:
        """Forget all but the last `size` bytes."""
        whole = bisect_right(self._starts, self._end - size) - 1
        spare = max(whole, len(self._chunks) - 1 - size // _BYTES_PER_CHUNK)
        if spare > 0:
            del self._chunks[:spare], self._starts[:spare]

    def _recall(self, start: int, end: int) -> list[Buffer]:
        if start == end:
            return []
        if (first := bisect_right(self._starts, start) - 1) < 0:
            raise Forgotten("the server has more ranks now, and remembers less of each")
        last = bisect_right(self._starts, end - 1)
        pairs = zip(self._starts[first:last], self._chunks[first:last], strict=True)
        return [chunk[max(start - at, 0) : end - at] for at, chunk in pairs]
