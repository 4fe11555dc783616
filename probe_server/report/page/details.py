"""The detail rows that the page is made from: a call's own, or those of a details file."""

import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from probe_proto.call import Site
from probe_server.report import table_reader
from probe_server.report.table_reader import TableReader
from probe_server.report.tables import MAGNITUDES, printable
from probe_server.report.wording import several
from probe_server.verdict.outcome import Row, Status

PASS, SKIP, WARNING, ERROR = range(4)
STATUSES = tuple(Status)  # By severity.

_SEVERITIES = {status.value.lower(): severity for severity, status in enumerate(STATUSES)}
_COLUMNS = (
    "Status", "Step", "Error/Allowed", "Operator", "Module", "Source", "API Name", "DEVICE Dtype",
    "Shape", "Message",
)  # fmt: skip


class DetailRow(NamedTuple):
    """What the page needs of one output's verdict."""

    severity: int
    ratio: float  # Negative where the row has none.
    step: int
    rank: int | None
    operator: str
    module: str
    source: str
    name: str
    dtype: str
    shape: str
    message: str
    largest: float | None = None  # Among its finite magnitudes. Earlier releases lack these two.
    non_finite: int | None = None


def rows_of_call(
    rank: int | None, operator: str, site: Site, rows: dict[str, Row]
) -> Iterator[DetailRow]:
    """Yield what `DetailsFile` would read of a call's rows, which are given by name."""
    for name, row in rows.items():
        texts = (operator, site.module, site.source, name, row.device_dtype, row.shape, row.message)
        figures = STATUSES.index(row.status), _ratio(row.error_to_allowed), site.step
        plain = [printable(text).strip() for text in texts]
        yield DetailRow._make((*figures, rank, *plain, row.largest, row.non_finite))


class DetailsFile:
    """A details file as far as it is written now, whether by us or again by a spreadsheet."""

    def __init__(self, path: Path, rank: int | None, size: int | None = None) -> None:
        self.rank = rank
        self._reader = TableReader(path, (*_COLUMNS, *MAGNITUDES), ("API Name", *_COLUMNS), size)
        self._senseless_rows = 0

    def rows(self) -> Iterator[DetailRow]:
        """Raises UsageError."""
        for frame in self._reader.pieces():
            plain, whole_number = cache(table_reader.plain), cache(_count)
            for status, step, ratio, *texts, largest, count in frame.to_numpy().tolist():
                try:
                    severity = _SEVERITIES[status.strip().lower()]
                    figures = _ratio(table_reader.number(ratio)), table_reader.step(step) or 0
                    sizes = table_reader.number(largest) if largest else None, whole_number(count)
                    yield DetailRow._make(
                        (severity, *figures, self.rank, *map(plain, texts), *sizes)
                    )
                except (KeyError, ValueError):
                    self._senseless_rows += 1

    def damage(self, growing: bool) -> Iterator[str]:
        """Yield what `rows` left out. The last row of a file that is `growing` is yet to end."""
        name = self._reader.path.name
        if bad_rows := self._senseless_rows + len(self._reader.overfull):
            yield f"{name}: {several(bad_rows, 'row')} could not be read"
        if self._reader.cut_short and not growing:
            yield f"{name}: its last row is cut short"


def _ratio(value: float | None) -> float:
    if value is None:
        return -1.0
    return math.inf if math.isnan(value) else value


def _count(cell: str) -> int | None:
    """A spreadsheet may have grouped its digits, as in 1,024."""
    grouped = re.fullmatch(r"\d{1,3}([.,\s]\d{3})+", cell.strip())
    return table_reader.step(re.sub(r"\D", "", cell) if grouped else cell)
