"""The result as a CSV or a coloured workbook, written a few thousand rows at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from probe_server.report import tables

_BATCH = 2000
_SHEET_ROWS = 1_048_575  # Excel's limit, less the header.
_COLOURS = {"error": "FFC7CE", "warning": "FFEB9C", "SKIP": "E7E6E6"}


def write(path: Path, columns: Sequence[str], rows: Iterable[list[object]]) -> None:
    (_write_workbook if path.suffix == ".xlsx" else _write_csv)(path, columns, iter(rows))


def _frames(columns: Sequence[str], rows: Iterator[list[object]]) -> Iterator[Any]:
    import pandas  # type: ignore[import-untyped]

    yield pandas.DataFrame([], columns=columns)
    while batch := list(islice(rows, _BATCH)):
        yield pandas.DataFrame(batch, columns=columns, dtype=object)


def _write_csv(path: Path, columns: Sequence[str], rows: Iterator[list[object]]) -> None:
    spelled = ([_for_csv(value) for value in row] for row in rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        for frame in _frames(columns, spelled):
            frame.to_csv(file, index=False, header=frame.empty)


def _for_csv(value: object) -> object:
    if isinstance(value, str):
        return tables.cell(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value}\t"  # As msprobe does: Excel takes a bare -inf for a formula.
    return value


def _write_workbook(path: Path, columns: Sequence[str], rows: Iterator[list[object]]) -> None:
    """pandas's own writer holds every cell in memory, so its frames go to openpyxl directly."""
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

    sheet, result, count = new_sheet(), columns.index("Result"), 0
    for frame in _frames(columns, rows):
        for values in frame.itertuples(index=False, name=None):
            if count and not count % _SHEET_ROWS:
                sheet = new_sheet()
            sheet.append([cell(value, fills.get(values[result])) for value in values])
            count += 1
    book.save(path)
