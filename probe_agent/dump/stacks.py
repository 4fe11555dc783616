"""The Python stack, as stack.json spells it."""

import linecache
import os
import sys
from functools import lru_cache
from types import FrameType

from probe_agent.dump.folder import Stack

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEEPEST = 100


def current() -> Stack:
    """Return the job's frames, innermost first."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _DEEPEST:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            lines.append(_spelt(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(lines)


@lru_cache(maxsize=1 << 14)
def _spelt(path: str, line: int, function: str) -> str:
    return f"File {path}, line {line}, in {function}, \n {linecache.getline(path, line).strip()}"
