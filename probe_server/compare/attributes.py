"""Verdicts that need no tolerance: on partners, shapes, dtypes and plain arguments."""

import math
import re

from probe_proto.call import READ_FAILED, Symbol
from probe_server.compare.distance import grain_of
from probe_server.compare.rows import Finding, Row
from probe_server.dumps.elements import Element, Opaque, TensorRecord

_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|gpu|ascend)(:\d+)?", re.IGNORECASE)


def difference(row: Row, tolerance: float) -> tuple[Finding, str] | None:
    """Return the verdict, or None if the values of two tensors are to decide.

    `tolerance` is for a number, which the job may have read from a tensor.
    """
    if row.target is None or row.bench is None:
        return Finding.UNPAIRED, f"only the {'NPU' if row.target else 'bench'}'s dump has it"
    if records := row.records:
        one, other = records
        if not row.shapes_agree:
            return Finding.PARTS, f"the shape is {list(one.shape)}, not {list(other.shape)}"
        if bool(grain_of(one)) != bool(grain_of(other)):
            return Finding.PARTS, f"the dtype is {one.dtype}, not {other.dtype}"
        if row.distance is None:
            unread = one.fields.get("unread") or other.fields.get("unread")
            damaged = row.damage or any(map(_lacks_figures, records))
            message = f"a dump has no values for it ({unread or row.damage or 'no statistics'})"
            return Finding.DAMAGED if damaged else Finding.UNJUDGED, message
        return None
    return _between_plain(row.target.value, row.bench.value, tolerance)


def remark(row: Row) -> str:
    """Return what else sets two tensors apart."""
    if not (records := row.records):
        return ""
    one, other = records
    indices = row.crossed and {one.plain_dtype, other.plain_dtype} == {"int32", "int64"}
    if one.plain_dtype != other.plain_dtype and not indices:
        return f"the dtype is {one.dtype}, not {other.dtype}"
    if {one.requires_grad, other.requires_grad} == {True, False} and not row.crossed:
        return f"requires_grad is {one.requires_grad}, not {other.requires_grad}"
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


def _between_plain(one: Element, other: Element, tolerance: float) -> tuple[Finding, str]:
    if isinstance(one, Opaque) or isinstance(other, Opaque):
        return Finding.UNJUDGED, "a dump does not record its value"
    if one == other or (_is_device(one) and _is_device(other)):
        return Finding.AGREES, ""
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        if both_nan or math.isclose(one, other, rel_tol=tolerance):
            return Finding.AGREES, ""
    message = f"it is {shown(one)}, not {shown(other)}"
    kinds = {value.kind if isinstance(value, Symbol) else value for value in (one, other)}
    # What these do shows in the result. msprobe writes null for whatever it cannot record.
    harmless = kinds <= {"dtype", "memory_format", "layout", "device", None}
    return Finding.REMARK if harmless else Finding.PARTS, message


def _is_device(value: Element) -> bool:
    """Two runs are meant to be on different devices."""
    if isinstance(value, Symbol):
        return value.kind == "device"
    return isinstance(value, str) and bool(_DEVICE.fullmatch(value))
