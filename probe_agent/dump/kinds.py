"""What a dump needs to know of a framework's function."""

from enum import IntEnum
from typing import NamedTuple


class Risk(IntEnum):
    """A dump takes the functions from its `risk_level` up. The names are msprobe's."""

    NONE = 0  # Views, questions and bookkeeping.
    ALL = 1
    FOCUS = 2
    CORE = 3


class Kind(NamedTuple):
    risk: Risk
    in_place: bool
    overwrites: bool  # What its first argument held before is of no account, and may be garbage.
    collective: bool
    updates_out: bool = False  # It reads its `out` before it writes it.


def writes_first_argument(bare: str) -> bool:
    if bare.endswith("__"):
        return bare.startswith(("__i", "__set")) and bare != "__invert__"
    return bare.endswith("_")
