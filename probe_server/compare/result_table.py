"""msprobe's `compare_result`: its columns, a row's cells, and the CSV or workbook."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from probe_server.compare.exact_checks import shown
from probe_server.compare.rows import Mode, RowPair, Side
from probe_server.dumps.elements import TensorRecord
from probe_server.report import tables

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
_SHEET_ROWS = 1_048_575  # Excel's limit, less the header.
_COLOURS = {"error": "FFC7CE", "warning": "FFEB9C", "SKIP": "E7E6E6"}


def write(path: Path, columns: Sequence[str], rows: Iterable[list[object]]) -> None:
    if path.suffix == ".xlsx":
        _write_workbook(path, columns, rows)
        return
    with path.open("wb") as file:  # msprobe gives this file no BOM, and no CR.
        file.writelines(tables.encode([row], _for_csv, "\n") for row in chain([columns], rows))


def cells(row: RowPair, mode: Mode, frames: Sequence[str]) -> list[object]:
    assert row.outcome is not None
    sides = row.target, row.bench
    records = [s.value if s and isinstance(s.value, TensorRecord) else None for s in sides]
    target, bench = _head(row.target), _head(row.bench)
    head = [cell for pair in zip(target, bench, strict=True) for cell in pair]
    message = str([row.message] if row.message else [])
    tail = [target[3] == bench[3], row.outcome.status.value, message, _stack(frames)]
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
    if max(abs(one), abs(other)) > 1e308 and (isinstance(one, int) or isinstance(other, int)):
        return _ABSENT, _ABSENT  # An integer that no float can hold.
    change = one - other
    if not other or not math.isfinite(change):
        return change, _ABSENT
    return change, f"{abs(change / other) * 100}%"


def _why_no_figures(row: RowPair) -> str:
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


def _for_csv(value: object) -> object:
    if isinstance(value, str):
        return tables.cell(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value}\t"  # As msprobe does: Excel takes a bare -inf for a formula.
    return value


def _write_workbook(path: Path, columns: Sequence[str], rows: Iterable[list[object]]) -> None:
    """Write row by row. pandas's writer of workbooks would hold every cell in memory."""
    from openpyxl import Workbook, styles  # type: ignore[import-untyped]
    from openpyxl.cell import WriteOnlyCell  # type: ignore[import-untyped]

    book = Workbook(write_only=True)
    fills = {word: styles.PatternFill("solid", fgColor=code) for word, code in _COLOURS.items()}

    def new_sheet() -> Any:
        sheet = book.create_sheet(f"compare {len(book.worksheets) + 1}")
        sheet.freeze_panes = "B2"
        for letter in "AB":
            sheet.column_dimensions[letter].width = 52
        sheet.append(list(columns))
        return sheet

    def cell(value: object, fill: object) -> object:
        if isinstance(value, str) or not abs(value) < 1e308:  # type: ignore[arg-type]
            value = tables.printable(str(value))
        # openpyxl would take such text for a formula or an error code.
        mistakable = isinstance(value, str) and value.startswith(("=", "#"))
        if fill is None and not mistakable:
            return value
        made = WriteOnlyCell(sheet, value)
        if mistakable:
            made.data_type = "s"
        if fill is not None:
            made.fill = fill
        return made

    sheet, result = new_sheet(), columns.index("Result")
    for count, values in enumerate(rows):
        if count and not count % _SHEET_ROWS:
            sheet = new_sheet()
        sheet.append([cell(value, fills.get(str(values[result]))) for value in values])
    book.save(path)
