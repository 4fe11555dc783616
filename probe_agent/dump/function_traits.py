"""What a dump needs to know of a framework's function."""

from enum import IntEnum
from typing import NamedTuple


class Risk(IntEnum):
    """How likely a function is to be at fault, in msprobe's words for `risk_level`."""

    NONE = 0  # Views, questions and bookkeeping.
    ALL = 1
    FOCUS = 2
    CORE = 3


class Kind(NamedTuple):
    """A function's risk, and what it does to its arguments."""

    risk: Risk
    in_place: bool
    overwrites: bool  # What its first argument held before is of no account, and may be garbage.
    collective: bool
    updates_out: bool = False  # It reads its `out` before it writes it.


def writes_first_argument(bare: str) -> bool:
    if bare.endswith("__"):
        return bare.startswith(("__i", "__set")) and bare != "__invert__"
    return bare.endswith("_")
