"""The columns of msprobe 26.2.0's `compare_result`, and a row's cells."""

import math
from collections.abc import Sequence

from probe_server.compare.attributes import shown
from probe_server.compare.rows import Row, Side
from probe_server.dumps.elements import TensorRecord

_ABSENT = "N/A"
_HEAD = (
    "NPU Name", "Bench Name", "NPU Dtype", "Bench Dtype", "NPU Tensor Shape", "Bench Tensor Shape",
    "NPU Requires_grad", "Bench Requires_grad",
)  # fmt: skip
_STATISTICS = tuple(
    f"{side} {figure}" for side in ("NPU", "Bench") for figure in ("max", "min", "mean", "l2norm")
)
_TAIL = ("Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info")
COLUMNS = {
    "statistics": (
        *_HEAD, "Max diff", "Min diff", "Mean diff", "L2norm diff", "MaxRelativeErr",
        "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr", *_STATISTICS, *_TAIL,
    ),
    "tensor": (
        *_HEAD, "Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr", "One Thousandth Err Ratio",
        "Five Thousandths Err Ratio", *_STATISTICS, *_TAIL, "Data_name",
    ),
    "md5": (*_HEAD, "NPU MD5", "BENCH MD5", *_TAIL),
}  # fmt: skip
_LONGEST_STACK = 3900  # A cell is cut at 4,000 characters.


def cells(row: Row, mode: str, frames: Sequence[str]) -> list[object]:
    assert row.finding is not None
    sides = row.target, row.bench
    records = [s.value if s and isinstance(s.value, TensorRecord) else None for s in sides]
    target, bench = _head(row.target), _head(row.bench)
    head = [cell for pair in zip(target, bench, strict=True) for cell in pair]
    message = str([row.message] if row.message else [])
    tail = [target[3] == bench[3], row.finding.status.value, message, _stack(frames)]
    if mode == "md5":
        return [*head, *((record and record.md5) or _ABSENT for record in records), *tail]
    ours, theirs = _statistics(row.target), _statistics(row.bench)
    if mode == "tensor":
        figures = (row.distance and row.distance.cells) or [_why_no_figures(row)] * 6
        files = str([(record and record.file) or "-1" for record in records])
        return [*head, *figures, *ours, *theirs, *tail, files]
    differences, shares = zip(*map(_difference, ours, theirs), strict=True)
    return [*head, *differences, *shares, *ours, *theirs, *tail]


def _head(side: Side | None) -> list[object]:
    if side is None:
        return [_ABSENT] * 4
    if isinstance(value := side.value, TensorRecord):
        needs_grad = _ABSENT if value.requires_grad is None else value.requires_grad
        return [side.name, value.dtype, str(list(value.shape)), needs_grad]
    if value is None:
        return [side.name, "None", "None", _ABSENT]
    plain = isinstance(value, int | float | complex | str)
    kind = str(type(value)) if plain else getattr(value, "kind", "torch.Size")
    return [side.name, kind or _ABSENT, "[]", _ABSENT]


def _statistics(side: Side | None) -> list[object]:
    if side is None:
        return [_ABSENT] * 4
    if isinstance(value := side.value, TensorRecord):
        figures = (value.max, value.min, value.mean, value.norm)
        return ["None" if figure is None else figure for figure in figures]
    return [value if isinstance(value, int | float | str) else shown(value)] * 4


def _difference(one: object, other: object) -> tuple[object, object]:
    if one == other != _ABSENT:
        return 0, 0
    if not (isinstance(one, int | float) and isinstance(other, int | float)):
        return _ABSENT, _ABSENT
    if max(abs(one), abs(other)) > 1e308 and not (
        isinstance(one, float) and isinstance(other, float)
    ):
        return _ABSENT, _ABSENT  # An integer that no float can hold.
    change = one - other
    if not other or not math.isfinite(change):
        return change, _ABSENT
    return change, f"{abs(change / other) * 100}%"


def _why_no_figures(row: Row) -> str:
    if row.records:
        return _ABSENT if row.shapes_agree else "shape unmatched"
    return "unsupported" if row.target and row.bench else _ABSENT


def _stack(frames: Sequence[str]) -> str:
    kept, length = [], 0
    for frame in frames:
        if (length := length + len(repr(frame)) + 2) > _LONGEST_STACK:
            break
        kept.append(frame)
    return str(kept) if kept else _ABSENT
