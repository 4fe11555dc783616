"""The binding of native/statistics.cpp, which measures values in the host's memory."""

import ctypes
import math
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PATH = Path(__file__).with_name("libprobe_statistics.so.1")
_LAYOUT = struct.Struct("7d")
_Memory = ctypes.c_char * _LAYOUT.size
_EMPTY = _LAYOUT.pack(math.inf, -math.inf, 0, 0, 0, 0, 0)


class Totals(NamedTuple):
    """What one pass finds in a tensor's values."""

    low: float  # Of the finite values. The wrong way round if there is none.
    high: float
    total: float  # The two sums hold only if `squares` is finite.
    squares: float
    nan: float
    posinf: float
    neginf: float


class Library:
    """The loaded native library."""

    def __init__(self, path: Path = _PATH) -> None:
        self._add = ctypes.CDLL(str(path)).probe_add_values
        self._add.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p)
        self._add.restype = None

    def measure(self, pieces: Iterable[tuple[int, int]], width: int) -> Totals:
        """Add up pieces of memory, each given as an address and a count.

        A piece must last until the next is asked for. `width` is 4 for float32 and 2 for bfloat16.
        """
        memory = _Memory.from_buffer_copy(_EMPTY)
        for address, count in pieces:
            self._add(address, count, width, memory)
        return Totals._make(_LAYOUT.unpack(memory))


@cache
def library() -> Library | None:
    """Return the library, or None if it was not built."""
    try:
        return Library()
    except OSError:
        return None
