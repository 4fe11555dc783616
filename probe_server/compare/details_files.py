"""`accuracy_checking_details_*.csv`, ours or msprobe's, also after a spreadsheet saved it."""

import re
from array import array
from dataclasses import dataclass
from pathlib import Path

from probe_proto.errors import UsageError
from probe_server.report import table_reader
from probe_server.report.table_reader import FIGURES, STATUSES, Cells, TableReader
from probe_server.report.tables import DETAILS
from probe_server.verdict.outcome import Metrics, Status

_NEEDED = ("API Name", "DEVICE Dtype", "Status")


@dataclass(slots=True)
class Detail:
    name: str
    dtype: str
    shape: tuple[str, ...]
    status: Status | None
    message: str
    place: tuple[str, str, str]  # Step, module and source.
    operator: str  # Empty in msprobe's files.
    figures: "array[float]"
    given: int  # A bit for each figure whose cell is filled.
    problem: str  # Why the row cannot be used, if it cannot.

    @property
    def metrics(self) -> Metrics:
        return Metrics(*self.figures)

    def has(self, *fields: str) -> bool:
        return all(self.given >> Metrics._fields.index(field) & 1 for field in fields)


def read_details(path: Path) -> list[Detail]:
    """Raises UsageError."""
    reader = TableReader(DETAILS, _NEEDED)
    details = [_detail(row) for row in reader.read(path)]
    if set(FIGURES).isdisjoint(reader.header):
        raise UsageError(
            f"{path} has none of the columns of figures; give an accuracy_checking_details file "
            "that run-ut wrote"
        )
    if reader.cut_short:
        raise UsageError(f"{path} is cut short in its last row; copy it again")
    return details


def _detail(row: Cells) -> Detail:
    cells = dict(zip(DETAILS, map(str.strip, row), strict=True))
    figures, given, problem = array("d", Metrics()), 0, ""
    for at, column in enumerate(FIGURES):
        try:
            if (figure := table_reader.number(cells[column])) is not None:
                figures[at] = figure
                given |= 1 << at
        except ValueError:
            problem = f"{column} is {cells[column][:40]!r}, which is not a number"
    if (status := STATUSES.get(cells["Status"].lower())) is None:
        problem = "the row is incomplete, or its Status is none of pass, warning, error and SKIP"
    return Detail(
        cells["API Name"],
        cells["DEVICE Dtype"].lower(),
        tuple(re.findall(r"\d+", cells["Shape"])),  # Excel may read `(8,)` as -8.
        status,
        cells["Message"] if status is not Status.PASS else "",
        (table_reader.plain_step(cells["Step"]), cells["Module"], cells["Source"]),
        cells["Operator"],
        figures,
        given,
        problem,
    )
