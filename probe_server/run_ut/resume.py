"""`-csv_path`: an earlier run's two CSVs, ours or msprobe's, however they were saved since.

Both are written again in their first form, since new rows cannot be added to any other.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from probe_proto.call import Site
from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_server.dumps.names import operator_of
from probe_server.report import table_reader, tables
from probe_server.report.table_reader import FIGURES, STATUSES, TableReader
from probe_server.verdict.outcome import Row, Status

_NAME = re.compile(r"accuracy_checking_result_(\d{14})\.csv")
_DETAILS = (*tables.DETAILS, *tables.MAGNITUDES)
_NUMBERS = (*FIGURES, "Error/Allowed", *tables.MAGNITUDES)
_VERDICTS = ("Forward Test Success", "Backward Test Success", "Status")


@dataclass(frozen=True)
class EarlierRun:
    """The rows of the calls that an earlier run finished."""

    folder: Path
    stamp: str
    results: list[list[str]]
    details: list[list[str]]

    @property
    def calls(self) -> set[str]:
        return {row[0] for row in self.results}

    def verdicts(self, step: int) -> Iterator[tuple[str, Site, list[Row]]]:
        for name, forward, backward, message, _, module, source in self.results:
            for direction, word in (("forward", forward), ("backward", backward)):
                if word:
                    operator = operator_of(name)
                    site = Site(step, name, direction == "backward", module, source)
                    own = re.search(rf"{direction}, \S+: (.*?)( \| backward, |$)", message)
                    yield operator, site, [Row(Status(word), own[1] if own else message)]

    def rewrite(self) -> None:
        for kind, header, rows in (
            ("result", tables.RESULT, self.results),
            ("details", _DETAILS, self.details),
        ):
            path = self.folder / f"accuracy_checking_{kind}_{self.stamp}.csv"
            write_atomically(path, tables.header(header), tables.encode(rows, _cell))


def read(path: Path) -> EarlierRun:
    if not (match := _NAME.fullmatch(path.name)):
        raise UsageError(
            f"-csv_path: {path} is not named accuracy_checking_result_<time>.csv; give an earlier "
            "run's result file, under its own name"
        )
    results: dict[str, list[str]] = {}
    for row in _table(path, tables.RESULT, required=3):
        if row[1] or row[2]:
            results[row[0]] = row
    other = path.with_name(f"accuracy_checking_details_{match[1]}.csv")
    details = [
        row
        for row in _table(other, _DETAILS, required=23)
        if re.sub(r"\.(forward|backward)(\.output\.\d+)?$", "", row[0]) in results
    ]
    return EarlierRun(path.parent, match[1], list(results.values()), details)


def _table(path: Path, columns: Sequence[str], required: int) -> list[list[str]]:
    """Return the rows as they were first written. One that is cut short is checked again."""
    reader = TableReader(path, columns, columns[:required])
    rows = []
    for number, *cells in (row for frame in reader.read() for row in frame.itertuples(name=None)):
        if not cells[0].strip():
            continue
        row = list(map(_restored, columns, map(str.strip, cells)))
        for column, word in zip(columns, row, strict=True):
            if column in _VERDICTS[:2] and word and word.lower() not in STATUSES:
                raise UsageError(
                    f"{path}, row {number}: {word!r} is no verdict; write pass, warning, "
                    "error or SKIP, or delete the row to check that call again"
                )
        rows.append(row)
    if added := [name for name in reader.header if name and name not in columns]:
        raise UsageError(
            f"{path} has the added column {added[0]!r}, which resuming would lose; remove it"
        )
    return rows


def _restored(column: str, text: str) -> str:
    if column in _VERDICTS and text.lower() in STATUSES:
        return STATUSES[text.lower()].value
    if column in _NUMBERS and ("," in text or "%" in text):
        with contextlib.suppress(ValueError):
            return tables.cell(table_reader.number(text))
    return table_reader.plain_step(text) if column == "Step" else text


def _cell(text: str) -> str:
    is_number = re.fullmatch(r"-(inf|[\d.]+([eE][-+]?\d+)?)", text)
    return text if is_number else tables.cell(text)
