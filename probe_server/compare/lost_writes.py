"""Finds by statistics an in-place call that wrote in only one run.

In 16 bits an optimizer's update is within a weight's rounding, so the two results agree. But our
figures are sums in float32, and those of an unwritten tensor stay the same to the last digit.
"""

from collections.abc import Sequence

from probe_proto.formats import FLOAT16
from probe_server.compare import allowance
from probe_server.compare.distance import grain_of
from probe_server.compare.rows import Finding, Row
from probe_server.dumps.elements import TensorRecord
from probe_server.dumps.names import Name

# Rounding may turn a few elements in one run and none in the other, but not this many.
_ROUNDINGS = 16
_NOISY = 1 / 8


def lost_write(name: Name, inputs: Sequence[Row], output: Row) -> str:
    """Return what shows that a write was lost, or nothing."""
    in_place = name.api.endswith("_") and (name.api[:3] == "__i" or name.api[-2:] != "__")
    tensors = [row for row in inputs if row.records]
    if name.direction != "forward" or not (in_place and tensors and output.records):
        return ""
    if not all(map(_is_sound, tensors)):
        return ""
    before, after = tensors[0].records, output.records
    assert before is not None
    for idle, busy, side in ((0, 1, "NPU"), (1, 0, "bench")):
        if _figures(before[idle]) == _figures(after[idle]) and _moved(before[busy], after[busy]):
            return f"in the {side}'s run the call left it as it was, and in the other changed it"
    return ""


def _is_sound(row: Row) -> bool:
    """An update that is only rounding may be exactly zero in one run."""
    agrees = row.finding is Finding.AGREES and row.distance is not None
    return agrees and max(allowance.measured(row.distance)) < _NOISY  # type: ignore[arg-type]


def _figures(record: TensorRecord) -> tuple[object, ...]:
    return record.size, record.max, record.min, record.mean, record.norm


def _moved(before: TensorRecord, after: TensorRecord) -> bool:
    high, low, mean, later = before.max, before.min, before.mean, after.mean
    if high is None or low is None or mean is None or later is None or before.size != after.size:
        return False
    if (grain := grain_of(before)) < FLOAT16.unit:  # In float32, sums round as much as values.
        return False
    least = _ROUNDINGS * grain * max(abs(high), abs(low))
    # Nearly equal elements, such as a norm's weights, may all round the same way.
    return high - low > least and abs(later - mean) * before.size > least
