"""The reader of result and details CSVs: ours or msprobe's, however they were saved since.

It finds the header under any titles and in any letter case. It takes a file whole or piece by
piece, so that one which is large or still growing needs no other reader.
"""

import codecs
import contextlib
import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from probe_proto import files
from probe_proto.errors import UsageError
from probe_server.report import tables
from probe_server.verdict.outcome import Status

FIGURES = tables.DETAILS[tables.DETAILS.index("Shape") + 1 : tables.DETAILS.index("Status")]
STATUSES = {status.value.lower(): status for status in Status}

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_LONGEST_HEADER, _LONGEST_ROW = 1 << 12, 1 << 19
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLANKS = ("", "n/a", "na", "none", "null", "-")
_GROUPED = re.compile(r"-?\d{1,3}([.,\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_REMEDY = "give the file that the check wrote; if you save it again, keep its headers"

Cells = tuple[str, ...]


class Unreadable(Exception):
    """What is wrong with a file and what to do, to follow its name."""


class TableReader:
    """The reader of one file. It yields each row's cells for `columns`, and "" for any it lacks."""

    def __init__(self, columns: Sequence[str], needed: Sequence[str]) -> None:
        self.header: list[str] = []  # Under our names, where a column is one of ours.
        self.line = 0  # Where the latest row ends.
        self.overfull: list[int] = []  # The lines left out for having more cells than the header.
        self.cut_short = False  # Known after `last_row`.
        self._columns, self._needed = columns, needed
        self._decoder: codecs.IncrementalDecoder | None = None
        self._bytes, self._text = b"", ""  # What waits for the rest of its line or row.
        self._separator = ","

    def read(self, path: Path, whole: bool = False) -> Iterator[Cells]:
        """Yield a file's rows. If `whole`, the last may not be cut short. Raises UsageError."""
        try:
            if path.exists() and not path.is_file():
                raise Unreadable(f"is not a file; {_REMEDY}")
            yield from self.feed(path.read_bytes())
            yield from self.last_row()
            if not self.header:
                raise self.no_header()
            if self.overfull:
                raise _damaged(self.overfull[0], "it has more cells than the header")
            if self.cut_short and self._text.endswith("\n"):
                raise _damaged(self.line + 1, "a quote is out of place")
            if self.cut_short and whole:
                raise Unreadable("is cut short in its last row; copy it again")
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
        except Unreadable as error:
            raise UsageError(f"{path} {error}") from None

    def feed(self, data: bytes) -> Iterator[Cells]:
        """Yield the rows that `data` completes. Raises Unreadable."""
        # A crash can leave nulls in a file, at which the `csv` of Python 3.10 stops.
        lines = _lines(self._text + self._decoded(data).replace("\0", ""))
        # A CR at the very end waits too, since its LF may follow.
        self._text = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        if not self.header:
            lines = self._after_header(lines)
        if self.header:
            above = self.line
            yield from self._rows(lines)
            self._text = "".join(lines[self.line - above :]) + self._text
        if len(self._text) + len(self._bytes) > _LONGEST_ROW:
            raise Unreadable(f"has a row that never ends; {_REMEDY}")

    def last_row(self) -> list[Cells]:
        """Return the row after the last line end, if it has all its cells. Raises Unreadable."""
        self.cut_short = bool(self._text.strip(f" \r\n\x1a{_SEPARATORS}"))
        if not (self.header and self.cut_short):
            return []
        try:
            (cells,) = self._parser(_lines(self._text))
        except (csv.Error, ValueError):
            return []
        # msprobe's result rows lack their last cell anyway.
        short = self.header[-1] == "Message" and "Status" not in self.header and bool(cells[-1])
        whole = len(self.header) - short
        self.cut_short = len(cells) < whole and not self._text.endswith("\r")
        return [] if self.cut_short else list(self._rows(_lines(self._text)))

    def no_header(self) -> Unreadable:
        return Unreadable(f"has no header with {', '.join(self._needed[:2])}; {_REMEDY}")

    def _decoded(self, data: bytes) -> str:
        """The first piece with a line end settles the encoding for all."""
        if self._decoder:
            return self._decoder.decode(data)
        self._bytes += data
        if self._bytes.startswith(_WORKBOOKS):
            raise Unreadable("is a workbook or an archive; save it as CSV")
        # A piece may end inside a character. Whole lines do not, if their length is even.
        if (end := max(self._bytes.rfind(b"\n"), self._bytes.rfind(b"\r"))) < 0:
            return ""
        if (lines := files.decode(self._bytes[: end + end % 2])) is None:
            raise Unreadable("is not text; save it as CSV UTF-8")
        self._decoder = codecs.getincrementaldecoder(lines.encoding)("replace")
        data, self._bytes = self._bytes, b""
        return self._decoder.decode(data).lstrip("\ufeff")

    def _after_header(self, lines: list[str]) -> list[str]:
        known = {_key(name): name for name in self._columns}
        for at, line in enumerate(lines):
            self.line += 1
            if self.line > _TITLE_LINES:
                raise self.no_header()
            if _key(self._needed[0]) not in _key(line) or len(line) > _LONGEST_HEADER:
                continue
            with contextlib.suppress(csv.Error):
                self._separator = csv.Sniffer().sniff(line, _SEPARATORS).delimiter
                header = [known.get(_key(c), c.strip()) for c in next(self._parser([line]))]
                if self._needed[0] in header and len(set(self._columns) & set(header)) > 1:
                    self._take_header(header)
                    return lines[at + 1 :]
        return []

    def _take_header(self, header: list[str]) -> None:
        while not header[-1]:
            header.pop()
        lost = [at for at, name in enumerate(header) if "??" in name]
        if len(lost) == len(FIGURES):  # A Western code page turns Chinese into `?`.
            for at, name in zip(lost, FIGURES, strict=True):
                header[at] = name
        if missing := [name for name in self._needed if name not in header]:
            raise Unreadable(f"has no column {missing[0]!r}; {_REMEDY}")
        if twice := [name for name in self._columns if header.count(name) > 1]:
            raise Unreadable(f"has the column {twice[0]!r} twice; remove one")
        self.header = header

    def _parser(self, lines: list[str]) -> Any:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)

    def _rows(self, lines: list[str]) -> Iterator[Cells]:
        """A last row whose quote is still open is left, and `line` stays above it."""
        header, above, parser = self.header, self.line, self._parser(lines)
        # Each row gets one more empty cell, which stands for the columns that the file lacks.
        pick = itemgetter(*(header.index(n) if n in header else -1 for n in self._columns))
        first = header.index(self._needed[0])
        heading, width = header[first].lower(), len(header)
        try:
            for cells in parser:
                self.line = above + parser.line_num
                cells += [""] * (max(width - len(cells), 0) + 1)
                name = cells[first].strip()
                if name.lstrip("\ufeff").lower() == heading:  # Files that were joined repeat it.
                    continue
                if len(cells) > width + 1 and "".join(cells[width:]).strip():
                    self.overfull.append(self.line)
                elif name or "".join(cells).strip():
                    yield pick(cells)
        except csv.Error as error:
            if parser.line_num < len(lines):
                raise _damaged(self.line + 1, str(error)) from None


def number(cell: str) -> float | None:
    """Return None for a blank. A lone comma is a decimal one, as a lone point is."""
    try:
        return float(cell)
    except ValueError:
        text = cell.strip().lstrip("'")
    if (grouped := _GROUPED.fullmatch(text)) and (grouped[1].isspace() or grouped[2] or grouped[3]):
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    if text.lower() in _BLANKS:
        return None
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def plain(text: str) -> str:
    """Return a cell without the apostrophe that keeps a spreadsheet from running it."""
    if text.startswith("'") and tables.cell(text[1:]) == text:
        text = text[1:]
    return tables.printable(text.strip())


def step(cell: str) -> int | None:
    """Return None for a blank. A spreadsheet may have written 3 as `3.0`."""
    if cell.isdecimal() and len(cell) <= 20:
        return int(cell)
    if (value := number(cell)) is not None and not (value.is_integer() and 0 <= value < 1e20):
        raise ValueError(f"{cell!r} is no step")
    return None if value is None else int(value)


def plain_step(cell: str) -> str:
    """Return a step as we write it, and any other text as it is."""
    try:
        return "" if (value := step(cell)) is None else str(value)
    except ValueError:
        return cell


def _damaged(line: int, why: str) -> Unreadable:
    return Unreadable(
        f"is cut short or damaged at line {line} ({why}); copy it again, or delete that row"
    )


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _key(heading: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", unicodedata.normalize("NFKC", heading)).lower()
