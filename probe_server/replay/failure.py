"""Tells a call that we failed to judge from one that is skipped on purpose.

The mark is part of the reason, since that is all that a result file keeps of a row.
"""

import contextlib
import sys
import traceback

_MARK = "; this leaves a gap"
_logged: set[tuple[type, str, int | None]] = set()


def failed(reason: str) -> str:
    """Return the reason for a SKIP that makes the check incomplete."""
    return reason + _MARK


def is_failure(reason: str) -> bool:
    return _MARK in reason


def log_first(error: BaseException) -> None:
    """Print the traceback, unless this process has printed one of that type from that line."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "probe_server" in frame.filename] or frames
    kind = (type(error), ours[-1].filename, ours[-1].lineno) if ours else (type(error), "", 0)
    if kind not in _logged:
        _logged.add(kind)
        text = "".join(traceback.format_exception(error, limit=-20))[-10_000:]
        with contextlib.suppress(OSError, ValueError):
            print(f"A call could not be judged:\n{text}", end="", file=sys.stderr, flush=True)
