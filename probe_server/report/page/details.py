"""Reads a details CSV as it grows, whether we wrote it or a spreadsheet saved it again."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from probe_server.report.tables import cell, printable
from probe_server.verdict.outcome import Status

NAME = re.compile(r"accuracy_checking_details_(?P<stamp>\d{14})(?:_rank(?P<rank>\d{1,18}))?\.csv")
PASS, SKIP, WARNING, ERROR = range(4)
STATUSES = tuple(Status)  # By severity.

_SEVERITIES = {status.value: severity for severity, status in enumerate(STATUSES)}
_COLUMNS = (
    "Status", "Step", "Error/Allowed", "Operator", "Module", "Source", "API Name", "DEVICE Dtype",
    "Shape", "Message",
)  # fmt: skip
_BREAK = re.compile(rb"[\r\n]")
_CHUNK_BYTES = 1 << 20
_SEAL_BYTES = 256


class Output(NamedTuple):
    """A detail row. Its text is still as in the file; see `plain`."""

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


def plain(text: str) -> str:
    """Return a cell without the apostrophe that keeps a spreadsheet from running it."""
    if text.startswith("'") and cell(text[1:]) == text:
        text = text[1:]
    return printable(text.strip())


class DetailsFile:
    def __init__(self, path: Path, rank: int | None) -> None:
        self.path = path
        self.rank = rank
        self.bad_rows = 0
        self.problem = ""  # Why the last read failed, with the remedy.
        self._foreign = False
        self._offset = 0
        self._seal = b""  # The bytes just before the offset.
        self._seen = (0, 0)  # Inode and time of change.
        self._decoder: codecs.IncrementalDecoder | None = None
        self._waiting = ""
        self._delimiter = ","
        self._places: list[int] = []

    @property
    def has_header(self) -> bool:
        return bool(self._places)

    @property
    def ends_mid_row(self) -> bool:
        return bool(self._waiting.strip()) and not self._foreign

    def was_rewritten(self) -> bool:
        """Tell whether what was read so far no longer stands."""
        if not self._offset:
            return False
        try:
            stat = self.path.stat()
            if stat.st_size < self._offset or stat.st_ino != self._seen[0]:
                return True
            if stat.st_mtime_ns == self._seen[1]:
                return False
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._seal))
                return file.read(len(self._seal)) != self._seal
        except OSError:
            return True

    def appended(self) -> Iterator[Output]:
        """Yield the whole rows that are new since the last call."""
        if self._foreign:
            return
        self.problem = ""
        try:
            stat = self.path.stat()
            self._seen = (stat.st_ino, stat.st_mtime_ns)
            if stat.st_size == self._offset:
                return
            with self.path.open("rb") as file:
                file.seek(self._offset)
                # Up to the size seen, so that a fast writer cannot keep us here.
                while data := file.read(min(_CHUNK_BYTES, stat.st_size - self._offset)):
                    if not self._decoder and len(data) < _CHUNK_BYTES and not _BREAK.search(data):
                        return  # The encoding shows only in a whole header.
                    self._offset += len(data)
                    self._seal = (self._seal + data[-_SEAL_BYTES:])[-_SEAL_BYTES:]
                    yield from self._outputs(self._whole_rows(data))
        except OSError as error:
            self.problem = f"cannot be read: {error.strerror}; check its permissions"
        except csv.Error as error:
            self._foreign = True
            self.problem = f"is not a details file of npu-probe: {error}; restore or remove it"

    def _whole_rows(self, data: bytes) -> str:
        self._decoder = self._decoder or codecs.getincrementaldecoder(_encoding(data))("replace")
        text = self._waiting + self._decoder.decode(data).replace("\r\n", "\n").replace("\r", "\n")
        end = text.rfind("\n") + 1
        quotes = text.count('"', 0, end)
        while quotes % 2:  # That line break is inside a cell.
            earlier = text.rfind("\n", 0, end - 1) + 1
            quotes -= text.count('"', earlier, end)
            end = earlier
        self._waiting = text[end:]
        if len(self._waiting) > _CHUNK_BYTES // 2:
            raise csv.Error("a row never ends")
        return text[:end]

    def _outputs(self, text: str) -> Iterator[Output]:
        lines = io.StringIO(text, newline="")
        if text and not self._places:
            self._read_header(lines)
        if not self._places:
            return
        pick, rank = itemgetter(*self._places), self.rank
        for row in csv.reader(lines, delimiter=self._delimiter):
            try:
                status, step, ratio, *texts = pick(row)
                yield Output(_SEVERITIES[status], _ratio(ratio), _step(step), rank, *texts)
            except (LookupError, ValueError):
                self.bad_rows += any(row)

    def _read_header(self, lines: io.StringIO) -> None:
        line = lines.readline()
        if line.startswith("sep="):
            line = lines.readline()
        self._delimiter = max(",;\t", key=line.count)
        header = [name.strip() for name in next(csv.reader([line], delimiter=self._delimiter))]
        if missing := [name for name in _COLUMNS if name not in header]:
            raise csv.Error(f"it has no column {missing[0]!r}")
        self._places = [header.index(name) for name in _COLUMNS]


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding in ("utf-8-sig", "gb18030"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(start)
        except UnicodeDecodeError:
            continue
        # A Western Excel turns the Chinese headers into question marks, and then writes cp1252.
        return "cp1252" if "????" in text.partition("\n")[0] else encoding
    return "cp1252"


def _step(text: str) -> int:
    if len(text) > 20:
        raise ValueError("no job has so many steps")
    return int(text) if text.strip() else 0


def _ratio(text: str) -> float:
    if not text.strip():
        return -1.0
    ratio = float(text.replace(",", "."))  # Much of Europe writes a decimal comma.
    return math.inf if math.isnan(ratio) else ratio
