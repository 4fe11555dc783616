"""`-csv_path`: an earlier run's two CSVs, ours or msprobe's, however they were saved since.

Both are written again in their first form, since new rows cannot be added to any other.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from probe_proto.call import Site
from probe_proto.errors import UsageError
from probe_server.dumps.json_files import read_large_text
from probe_server.dumps.names import operator_of
from probe_server.report import tables
from probe_server.verdict.outcome import Row, Status

_NAME = re.compile(r"accuracy_checking_result_(\d{14})\.csv")
_STATUSES = {status.value.lower(): status for status in Status}
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_HEADER_WITHIN = 50  # Lines: people put titles above it.


@dataclass(frozen=True)
class Earlier:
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
            ("details", tables.DETAILS, self.details),
        ):
            path = self.folder / f"accuracy_checking_{kind}_{self.stamp}.csv"
            draft = path.with_name(f".{path.name}.new")
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                cells = ([_cell(text) for text in row] for row in rows)
                csv.writer(file).writerows(itertools.chain([header], cells))
            draft.replace(path)


def read(path: Path) -> Earlier:
    if not (match := _NAME.fullmatch(path.name)):
        raise UsageError(
            f"-csv_path: {path} is not named accuracy_checking_result_<time>.csv; give an earlier "
            "run's result file, under its own name"
        )
    results: dict[str, list[str]] = {}
    for line, row in _table(path, tables.RESULT, required=3):
        for at in (1, 2):
            if row[at] and row[at].lower() not in _STATUSES:
                raise UsageError(
                    f"{path}, line {line}: {row[at]!r} is no verdict; write pass, warning, error "
                    "or SKIP, or delete the row to check that call again"
                )
            row[at] = row[at] and _STATUSES[row[at].lower()].value
        if row[1] or row[2]:
            results[row[0]] = row
    other = path.with_name(path.name.replace("result", "details"))
    details = [
        row
        for _, row in _table(other, tables.DETAILS, required=23)
        if re.sub(r"\.(forward|backward)(\.output\.\d+)?$", "", row[0]) in results
    ]
    return Earlier(path.parent, match[1], list(results.values()), details)


def _table(path: Path, columns: Sequence[str], required: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells for `columns`, found by their headers."""
    text = read_large_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text.replace("\0", ""), newline=None), delimiter=delimiter)
        try:
            rows = (
                [_key(cell) for cell in row] for row in itertools.islice(reader, _HEADER_WITHIN)
            )
            header = next(
                (row for row in rows if {_key(columns[0]), _key(columns[1])} <= set(row)), []
            )
        except csv.Error:
            continue
        if header:
            break
    keys = [_key(column) for column in columns]
    if missing := [
        c for c, key in zip(columns[:required], keys, strict=False) if key not in header
    ]:
        raise UsageError(
            f"{path} has no column {missing[0]!r}; give the file that run-ut wrote, and if you "
            "save it again keep its headers and choose CSV UTF-8"
        )
    if foreign := [key for key in header if key and key not in keys]:
        raise UsageError(
            f"{path} has the added column {foreign[0]!r}, which resuming would lose; remove it"
        )
    places = [header.index(key) if key in header else None for key in keys]
    try:
        numbered = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}; delete that row") from None
    # A run that was killed in the middle of its last row has that call checked again. msprobe's
    # result rows lack their last cell anyway.
    whole = len(header) - (len(header) == len(tables.RESULT) - 3)
    if numbered and not text.endswith(("\n", "\r")) and len(numbered[-1][1]) < whole:
        numbered.pop()
    for line, row in numbered:
        cells = [row[at].strip() if at is not None and at < len(row) else "" for at in places]
        if cells[0] and _key(cells[0]) != keys[0]:
            yield line, [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]


def _key(header: str) -> str:
    return re.sub(r"[\s_]+", " ", header.strip().lower())


def _cell(text: str) -> str:
    is_number = re.fullmatch(r"-(inf|[\d.]+([eE][-+]?\d+)?)", text)
    return text if is_number else tables.cell(text)
