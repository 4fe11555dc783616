"""The reasons for a SKIP, which tell our own failures from calls that are skipped on purpose.

The mark is part of the reason, since that is all that a result file keeps of a row.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from traceback import format_exception, walk_tb

from probe_proto.errors import WireError

_MARK = "; this leaves a gap"
# A worker answers a call of this name with a SKIP whose reason lists its references, as JSON.
LIST_REFERENCES = "probe-server.references"
_logged: set[tuple[object, ...]] = set()
OUT_OF_MEMORY = "the server ran out of memory in the replay" + _MARK
# How PyTorch, C++ and NumPy say it, also in the reason that a plugin's failure is given.
_MEMORY_ERRORS = ("can't allocate memory", "bad_alloc", "Unable to allocate", "MemoryError")


class NotJudged(Exception):
    """The error that makes a call a SKIP. Its text is worded so that equal causes count as one."""


class GapError(NotJudged):
    """The error that makes a call a SKIP which leaves a gap."""

    def __init__(self, reason: str) -> None:
        super().__init__(failed(reason))


class CpuFallback(str, Enum):
    """The reason why a replay that was meant for a GPU ran on the CPU."""

    WRITTEN_REFERENCE = "written_reference"  # These are not tried there.
    NO_KERNEL = "no_kernel"
    DID_NOT_FIT = "did_not_fit"


def failed(reason: str) -> str:
    """Return the reason for a SKIP that makes the check incomplete."""
    return reason + _MARK


def is_failure(reason: str) -> bool:
    return _MARK in reason


def log_first(error: BaseException, title: str = "A call could not be judged") -> None:
    """Print the traceback, unless this process has printed one of that type from that line."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    ours = [place for place in places if "probe_server" in place[0]] or places
    if (kind := (type(error), *ours[-1:])) not in _logged:
        _logged.add(kind)
        text = "".join(format_exception(error, limit=-20))[-10_000:]
        with suppress(OSError, ValueError):
            print(f"{title}:\n{text}", end="", file=sys.stderr, flush=True)


def reason_of(error: Exception) -> str:
    """Return the reason for the SKIP. Our own failure must not read as the device's."""
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, NotJudged):
        return str(error)
    if isinstance(error, WireError):
        return failed(f"the call cannot be read: {error}")
    log_first(error)
    return failed(f"the replay failed on the server: {first_line(error)}")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]


def is_out_of_memory(error: Exception) -> bool:
    """Tell a lack of the host's memory from an operator's refusal. PyTorch has no type for it.

    A replay that did not fit might have shown the device right, so no verdict may follow.
    """

    return isinstance(error, MemoryError) or any(text in str(error) for text in _MEMORY_ERRORS)


@contextmanager
def suppress_unless_out_of_memory(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress errors of these `kinds`, except a lack of memory."""
    try:
        yield
    except kinds as error:
        if is_out_of_memory(error):
            raise
