"""Memory for a call's inputs that is used again and again. Fresh pages cost more than the copy."""

from typing import NamedTuple

from probe_proto.call import Buffer

_LEAST_BYTES = 1 << 20
_MOST_BYTES = 32 << 20
_ALIGNMENT = 64


class Copy(NamedTuple):
    holder: bytes | bytearray
    start: int
    size: int

    @property
    def view(self) -> memoryview:
        return memoryview(self.holder)[self.start : self.start + self.size]

    def equals(self, other: Buffer) -> bool:
        # Comparing two memoryviews would go byte by byte.
        return len(other) == self.size and self.holder.startswith(other, self.start)


class Scratch:
    def __init__(self) -> None:
        self._memory = bytearray()
        self._used = 0

    def keep(self, data: memoryview) -> Copy:
        """Return a copy that lasts until `clear`."""
        start, end = self._used, self._used + len(data)
        if end > _MOST_BYTES:
            return Copy(bytes(data), 0, len(data))
        if end > len(self._memory):  # The earlier copies hold on to the old memory.
            self._memory = bytearray(min(max(2 * end, _LEAST_BYTES), _MOST_BYTES))
        memoryview(self._memory)[start:end] = data
        self._used = end + -end % _ALIGNMENT
        return Copy(self._memory, start, len(data))

    def clear(self) -> None:
        self._used = 0
