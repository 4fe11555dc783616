"""A JSON file that grows member by member, and is valid after each write."""

import contextlib
import os


class GrowingJson:
    """Each member is written over the closing brackets, together with new ones."""

    def __init__(self, descriptor: int, opening: bytes, closing: bytes) -> None:
        self._descriptor = descriptor
        self._closing = closing
        self._end = len(opening)
        self._separator = b"\n"
        write_at(descriptor, opening + closing, 0)

    def add(self, member: str) -> int:
        """Return the bytes added. If this raises, the file is as it was."""
        data, end = self._separator + member.encode(), self._end
        try:
            write_at(self._descriptor, data + self._closing, end)
            self._end, self._separator = end + len(data), b",\n"
        except BaseException:
            self._end = end
            with contextlib.suppress(OSError):  # Neither needs room that the file had not.
                os.ftruncate(self._descriptor, end + len(self._closing))
                write_at(self._descriptor, self._closing, end)
            raise
        return len(data)

    def overwrite(self, data: bytes, offset: int) -> None:
        write_at(self._descriptor, data, offset)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
