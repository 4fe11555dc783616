"""Verdicts that need no tolerance: on partners, shapes, dtypes, and writes that were lost.

In 16 bits an optimizer's update is within a weight's rounding, so the two results agree. But our
figures are sums in float32, and those of an unwritten tensor stay the same to the last digit.
"""

import math
import re
from collections.abc import Sequence

from probe_proto.call import READ_FAILED, Symbol
from probe_proto.formats import FLOAT16
from probe_server.compare import allowance
from probe_server.compare.rows import RowOutcome, RowPair, unit_roundoff
from probe_server.dumps.elements import Element, Opaque, TensorRecord
from probe_server.dumps.names import Name

_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|gpu|ascend)(:\d+)?", re.IGNORECASE)
# Rounding may turn a few elements in one run and none in the other, but not this many.
_ROUNDINGS = 16


def difference(row: RowPair, tolerance: float) -> tuple[RowOutcome, str] | None:
    """Return the verdict, or None if the values of two tensors are to decide.

    `tolerance` is for a number, which the job may have read from a tensor.
    """
    if row.target is None or row.bench is None:
        return RowOutcome.UNPAIRED, f"only the {'NPU' if row.target else 'bench'}'s dump has it"
    if records := row.records:
        one, other = records
        if not row.shapes_agree:
            return RowOutcome.DIVERGES, f"the shape is {list(one.shape)}, not {list(other.shape)}"
        if bool(unit_roundoff(one)) != bool(unit_roundoff(other)):
            return RowOutcome.DIVERGES, f"the dtype is {one.dtype}, not {other.dtype}"
        if row.distance is None:
            unread = one.fields.get("unread") or other.fields.get("unread")
            damaged = row.damage or any(map(_lacks_figures, records))
            message = f"a dump has no values for it ({unread or row.damage or 'no statistics'})"
            return RowOutcome.DAMAGED if damaged else RowOutcome.UNJUDGED, message
        return None
    return _between_plain(row.target.value, row.bench.value, tolerance)


def remark(row: RowPair) -> str:
    """Return what else sets two tensors apart."""
    if not (records := row.records):
        return ""
    one, other = records
    indices = row.across_frameworks and {one.plain_dtype, other.plain_dtype} == {"int32", "int64"}
    if one.plain_dtype != other.plain_dtype and not indices:
        return f"the dtype is {one.dtype}, not {other.dtype}"
    if {one.requires_grad, other.requires_grad} == {True, False} and not row.across_frameworks:
        return f"requires_grad is {one.requires_grad}, not {other.requires_grad}"
    return ""


def lost_write(name: Name, inputs: Sequence[RowPair], output: RowPair) -> str:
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


def shown(value: Element) -> str:
    if isinstance(value, Symbol):
        return f"{value.kind} {value.name}".strip()
    if isinstance(value, Opaque):
        return value.kind or "unknown"
    return "a tensor" if isinstance(value, TensorRecord) else repr(value)[:200]


def _lacks_figures(record: TensorRecord) -> bool:
    """Whether figures are missing by mishap, and not because such a tensor has none."""
    failed = str(record.fields.get("unread")).startswith(READ_FAILED)
    return failed or (record.max is None) != (record.min is None)


def _between_plain(one: Element, other: Element, tolerance: float) -> tuple[RowOutcome, str]:
    if isinstance(one, Opaque) or isinstance(other, Opaque):
        return RowOutcome.UNJUDGED, "a dump does not record its value"
    if one == other or (_is_device(one) and _is_device(other)):
        return RowOutcome.AGREES, ""
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        if both_nan or math.isclose(one, other, rel_tol=tolerance):
            return RowOutcome.AGREES, ""
    message = f"it is {shown(one)}, not {shown(other)}"
    kinds = {value.kind if isinstance(value, Symbol) else value for value in (one, other)}
    # What these do shows in the result. msprobe writes null for whatever it cannot record.
    harmless = kinds <= {"dtype", "memory_format", "layout", "device", None}
    return RowOutcome.REMARK if harmless else RowOutcome.DIVERGES, message


def _is_device(value: Element) -> bool:
    """Two runs are meant to be on different devices."""
    if isinstance(value, Symbol):
        return value.kind == "device"
    return isinstance(value, str) and bool(_DEVICE.fullmatch(value))


def _is_sound(row: RowPair) -> bool:
    """An update that is only rounding may be exactly zero in one run."""
    agrees = row.outcome is RowOutcome.AGREES and row.distance is not None
    return agrees and max(allowance.measured(row.distance)) < allowance.TOO_NOISY  # type: ignore[arg-type]


def _figures(record: TensorRecord) -> tuple[object, ...]:
    return record.size, record.max, record.min, record.mean, record.norm


def _moved(before: TensorRecord, after: TensorRecord) -> bool:
    high, low, mean, later = before.max, before.min, before.mean, after.mean
    if high is None or low is None or mean is None or later is None or before.size != after.size:
        return False
    if (roundoff := unit_roundoff(before)) < FLOAT16.unit:  # float32 sums round as much as values.
        return False
    least = _ROUNDINGS * roundoff * max(abs(high), abs(low))
    # Nearly equal elements, such as a norm's weights, may all round the same way.
    return high - low > least and abs(later - mean) * before.size > least
