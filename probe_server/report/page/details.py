"""Reads a details CSV as it grows, whether we wrote it or a spreadsheet saved it again."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from probe_server.report import table_reader
from probe_server.report.table_reader import Cells, TableReader, Unreadable
from probe_server.verdict.outcome import Status

PASS, SKIP, WARNING, ERROR = range(4)
STATUSES = tuple(Status)  # By severity.

_SEVERITIES = {status.value.lower(): severity for severity, status in enumerate(STATUSES)}
_COLUMNS = (
    "Status", "Step", "Error/Allowed", "Operator", "Module", "Source", "API Name", "DEVICE Dtype",
    "Shape", "Message",
)  # fmt: skip
_CHUNK_BYTES = 1 << 20
_SEAL_BYTES = 256


class DetailRow(NamedTuple):
    """A detail row. Its text is still as in the file; see `table_reader.plain`."""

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


class DetailsFile:
    """A details file, and how far its `Page` has read it."""

    def __init__(self, path: Path, rank: int | None) -> None:
        self.path = path
        self.rank = rank
        self.problem = ""  # Why the last read failed, with the remedy.
        self._foreign = False
        self._senseless_rows = 0
        self._offset = 0
        self._seal = b""  # The bytes just before the offset.
        self._seen = (0, 0)  # Inode and time of change.
        self._reader = TableReader(_COLUMNS, ("API Name", *_COLUMNS))
        self._took_last_row = False  # Though it had no line end.

    @property
    def has_header(self) -> bool:
        return bool(self._reader.header)

    @property
    def bad_rows(self) -> int:
        return self._senseless_rows + len(self._reader.overfull)

    @property
    def ends_mid_row(self) -> bool:
        return self._reader.cut_short and not self._foreign

    def was_rewritten(self) -> bool:
        """Tell whether what was read so far no longer stands."""
        if not self._offset:
            return False
        try:
            stat = self.path.stat()
            if stat.st_size < self._offset or stat.st_ino != self._seen[0]:
                return True
            if self._took_last_row and stat.st_size > self._offset:
                return True
            if stat.st_mtime_ns == self._seen[1]:
                return False
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._seal))
                return file.read(len(self._seal)) != self._seal
        except OSError:
            return True

    def appended(self) -> Iterator[DetailRow]:
        """Yield the whole rows that are new since the last call."""
        if self._foreign:
            return
        self.problem = ""
        try:
            stat = self.path.stat()
            self._seen = (stat.st_ino, stat.st_mtime_ns)
            if self._took_last_row or (stat.st_size == self._offset and self.has_header):
                return
            with self.path.open("rb") as file:
                file.seek(self._offset)
                # Up to the size seen, so that a fast writer cannot keep us here.
                while data := file.read(min(_CHUNK_BYTES, stat.st_size - self._offset)):
                    self._offset += len(data)
                    self._seal = (self._seal + data[-_SEAL_BYTES:])[-_SEAL_BYTES:]
                    yield from self._outputs(self._reader.feed(data))
            if last := self._reader.last_row():
                self._took_last_row = True
                yield from self._outputs(last)
            if not self.has_header and self._reader.line:
                self.problem = str(self._reader.no_header())
        except OSError as error:
            self.problem = f"cannot be read: {error.strerror}; check its permissions"
        except Unreadable as error:
            self._foreign, self.problem = True, str(error)

    def _outputs(self, rows: Iterable[Cells]) -> Iterator[DetailRow]:
        for status, step, ratio, *texts in rows:
            try:
                severity = _SEVERITIES[status.strip().lower()]
                yield DetailRow(
                    severity, _ratio(ratio), table_reader.step(step) or 0, self.rank, *texts
                )
            except (KeyError, ValueError):
                self._senseless_rows += 1


def _ratio(text: str) -> float:
    if (ratio := table_reader.number(text)) is None:
        return -1.0
    return math.inf if math.isnan(ratio) else ratio
