"""Shared memory for the host's tensors, which the sidecar reads where they lie.

A call's inputs have to be copied before its kernel runs, and so before its record can be written.
Here that one copy serves both to send them and to see whether the kernel has changed them. An input
is mostly the output of a call just before, and is then only compared with the copy of that.
"""

import ctypes
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

CAPACITY = 32 << 20
# How far back a copy may be used again. The sidecar's being done with it does not free it.
_REUSED_BYTES = 8 << 20
# Room for a result, whose size is not known beforehand.
_RESULT_BYTES = 4 << 20
_MOST_REMEMBERED = 4096
_ALIGNMENT = 64


class TensorStore:
    """A ring of copies, which one call at a time adds to. Its records refer to them by offset."""

    def __init__(self, memory: memoryview, is_read: Callable[[int], bool]) -> None:
        """`is_read` tells whether the sidecar has read so much of the stream. It may wait."""
        self.offsets: dict[int, int] = {}  # Of the open call's copies, by their `id`.
        self._memory = memory
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._is_read = is_read
        self._copies: list[memoryview] = []
        self._head = 0
        self._oldest = 0  # No call will refer to anything before this position any more,
        self._freed = 0  # and the sidecar has done with all before this one.
        self._closed: deque[tuple[int, int]] = deque()  # The stream's end, and `_oldest` by then.
        self._positions: dict[tuple[int, int], int] = {}  # By the original's address and size.
        self._lent = array("q", [self._start, CAPACITY, 0, 0, 0])  # `Store` in host_call.h.
        self._copy, self._differs = _libc("memmove", None), _libc("memcmp", ctypes.c_int)

    def keep(self, address: int, size: int) -> memoryview | None:
        """Return a copy of the job's memory that lasts until `close`, or None for lack of room."""
        at = self._positions.get((address, size), -1)
        if at < self._oldest or self._differs(self._start + at % CAPACITY, address, size):
            at = self._head
            if at % CAPACITY + size > CAPACITY:
                at += -at % CAPACITY
            if at + size - CAPACITY > self._freed and not self._free(at + size - CAPACITY):
                return None
            self._head = at + size + -size % _ALIGNMENT
            self._copy(self._start + at % CAPACITY, address, size)
            self._positions[address, size] = at
        at %= CAPACITY
        self._copies.append(copy := self._memory[at : at + size])
        self.offsets[id(copy)] = at
        return copy

    def is_unchanged(self, copy: object, address: int) -> bool:
        """Whether it is a copy of the open call's, and equals what is at `address`."""
        if (at := self.offsets.get(id(copy))) is None or not isinstance(copy, memoryview):
            return False
        return not self._differs(self._start + at, address, len(copy))

    def lend(self, size: int) -> int:
        """Let native code add copies until `take_back`. Return what it needs, or 0 for no room."""
        end = self._head + size + _RESULT_BYTES
        if end - CAPACITY > self._freed and not self._free(end - CAPACITY):
            return 0
        lent = self._lent
        lent[2], lent[3], lent[4] = self._head, self._oldest, self._freed + CAPACITY
        return lent.buffer_info()[0]

    def take_back(self) -> None:
        self._head = self._lent[2]

    def copies(self, parts: Sequence[int]) -> list[memoryview]:
        """Return the copies at these offsets and sizes, which alternate."""
        return [
            self._memory[at : at + size] for at, size in zip(parts[::2], parts[1::2], strict=True)
        ]

    def close(self, written: int) -> None:
        """End a call. Whatever refers to its copies lies in the stream's first `written` bytes."""
        self.offsets.clear()
        self._copies.clear()
        if len(self._positions) > _MOST_REMEMBERED:
            self._positions.clear()
        if (oldest := self._head - _REUSED_BYTES) > self._oldest:
            self._oldest = oldest
            self._closed.append((written, oldest))

    def _free(self, position: int) -> bool:
        closed = self._closed
        if not closed or position > closed[-1][1]:  # The open call itself is in the way.
            return False
        while self._freed < position:
            if not self._is_read(closed[0][0]):
                return False
            self._freed = closed.popleft()[1]
        return True


@cache
def _libc(name: str, returned: Any) -> Any:
    """These keep the GIL, which would take longer to get back than most copies do."""
    kind = ctypes.PYFUNCTYPE(returned, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return kind((name, ctypes.pythonapi))
