"""Finds the NaNs and infinities of two runs that are neither a mask nor unwritten memory."""

import math
from collections.abc import Sequence

from probe_server.compare import allowance
from probe_server.compare.rows import MASK, RowOutcome, RowPair, Side
from probe_server.dumps.elements import TensorRecord
from probe_server.dumps.names import Name


class NonFiniteSearch:
    """Looks through one pair of dumps, call by call, once their rows are judged."""

    def __init__(self) -> None:
        # Under deterministic algorithms, `empty` gives NaNs in both runs. These are their sizes.
        self.unwritten: set[int] = set()

    def first_in(self, name: Name, rows: Sequence[RowPair]) -> tuple[RowPair, str] | None:
        """Return the first such row of a call, and what it holds."""
        kinds = allowance.families(name.api)
        unwritten = "allocating" in kinds
        for row in rows:
            ours, theirs = _kind(row.target, row.bench), _kind(row.bench, row.target)
            record = (row.target if ours else row.bench) if ours or theirs else None
            if not (record and isinstance(record.value, TensorRecord)):
                continue
            size, is_output = record.value.size, row.side.role == "output"
            if row.outcome is RowOutcome.UNINITIALIZED or (unwritten and is_output):
                self.unwritten.add(size)
            elif size in self.unwritten and not is_output and (ours == theirs or not row.distance):
                unwritten |= "overwriting" not in kinds
            elif ours == theirs:
                return row, f"both runs have {ours}"
            elif not (row.records and row.distance and row.outcome is RowOutcome.UNJUDGED):
                return row, f"the {'tested' if ours else 'trusted'} run has {ours or theirs}"
        return None


def _kind(side: Side | None, other: Side | None) -> str:
    """Minus infinity is a mask, unless the other run has ordinary numbers there."""
    if not (side and isinstance(record := side.value, TensorRecord)):
        return ""
    if any(isinstance(end, float) and math.isnan(end) for end in (record.max, record.min)):
        return "a NaN"
    least = other.value.min if other and isinstance(other.value, TensorRecord) else None
    unmasked = record.min == -math.inf and least is not None and least > MASK
    return "an infinity" if record.max == math.inf or unmasked else ""
