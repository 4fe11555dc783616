"""The reader of result and details CSVs: ours or msprobe's, however they were saved since.

pandas parses them. This finds the header under any titles and in any letter case, and notices the
rows that are fused or cut short, which pandas would pad or trim without a word.
"""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe_proto import files
from probe_proto.errors import UsageError
from probe_server.report import tables
from probe_server.verdict.outcome import Status

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped]

FIGURES = tables.DETAILS[tables.DETAILS.index("Shape") + 1 : tables.DETAILS.index("Status")]
STATUSES = {status.value.lower(): status for status in Status}

_SEPARATORS = ",;\t|"
_BLANK_ROW = f' \n\x1a"{_SEPARATORS}'
_TITLE_LINES = 50
_LONGEST_HEADER, _LONGEST_ROW = 1 << 12, 1 << 19
_ENCODING_BYTES = 4 << 20  # The start of a file settles the encoding for all of it.
_PIECE_ROWS = 10_000
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLANKS = ("", "n/a", "na", "none", "null", "-")
_GROUPED = re.compile(r"-?\d{1,3}([.,\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_REMEDY = "give the file that the check wrote; if you save it again, keep its headers"


class TableReader:
    """Reads `columns` of one file as text, with "" for any that it lacks. Raises UsageError.

    It stops at `size`, or else where the file ended when the reader was made. A frame's index is
    the row's number, as a spreadsheet shows it.
    """

    def __init__(
        self, path: Path, columns: Sequence[str], needed: Sequence[str], size: int | None = None
    ) -> None:
        self.path = path
        self.header: list[str] = []  # Under our names, where a column is one of ours.
        self.overfull: list[int] = []  # The rows left out for having more cells than the header.
        self.cut_short = False  # Whether the last row was left out for lacking its end.
        self._columns, self._needed = list(columns), needed
        self._separator = ","
        self._rows_read = 0
        self._size = size or (os.path.getsize(path) if os.path.isfile(path) else 0)

    def read(self, whole: bool = False) -> Iterator[DataFrame]:
        """Yield `pieces`, and refuse a fused row. If `whole`, the last may not be cut short."""
        yield from self.pieces()
        if self.overfull:
            raise self._damaged(self.overfull[0], "it has more cells than the header")
        if self.cut_short and whole:
            raise self._refusal("is cut short in its last row; copy it again")

    def pieces(self) -> Iterator[DataFrame]:
        """Yield the rows that are whole, some thousands at a time."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise self._refusal(f"is not a file; {_REMEDY}")
            with io.BufferedReader(_FileStart(self.path, self._size)) as file:
                encoding = self._encoding(file.read(min(self._size, _ENCODING_BYTES)))
                file.seek(0)
                with io.TextIOWrapper(file, encoding, "replace") as text:
                    # A crash can leave nulls in a file, at which pandas would end a cell.
                    lines = (line.replace("\0", "") for line in text)
                    self._find_header(lines)
                    rows = self._full_rows(self._whole_rows(lines))
                    while len(piece := dict(islice(rows, _PIECE_ROWS))) == _PIECE_ROWS:
                        yield self._parse(piece)
                    yield self._parse(piece)  # It may be empty.
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}; check the path") from None
        except csv.Error as error:
            raise self._damaged(self._rows_read, str(error)) from None

    def _encoding(self, data: bytes) -> str:
        if data.startswith(_WORKBOOKS):
            raise self._refusal("is a workbook or an archive; save it as CSV")
        # The bytes may end inside a character. Whole lines do not, if their length is even.
        end = max(data.rfind(b"\n"), data.rfind(b"\r"), 0) or len(data)
        if (lines := files.decode(data[: end + end % 2])) is None:
            raise self._refusal("is not text; save it as CSV UTF-8")
        return lines.encoding

    def _find_header(self, lines: Iterator[str]) -> None:
        for line in islice(lines, _TITLE_LINES):
            self._rows_read += 1
            if _key(self._needed[0]) in _key(line) and len(line) <= _LONGEST_HEADER:
                with contextlib.suppress(csv.Error):
                    self._separator = csv.Sniffer().sniff(line, _SEPARATORS).delimiter
                    if header := self._header_in(line):
                        return self._take_header(header)
        raise self._refusal(f"has no header with {', '.join(self._needed[:2])}; {_REMEDY}")

    def _header_in(self, row: str) -> list[str]:
        """Return a header's cells, and none for any other row."""
        known = {_key(name): name for name in self._columns}
        cells = [known.get(_key(cell), cell.strip()) for cell in self._cells(row.lstrip("\ufeff"))]
        return cells if self._needed[0] in cells and len({*self._columns} & {*cells}) > 1 else []

    def _take_header(self, header: list[str]) -> None:
        while not header[-1]:
            header.pop()
        lost = [at for at, name in enumerate(header) if "??" in name]
        if len(lost) == len(FIGURES):  # A Western code page turns Chinese into `?`.
            for at, name in zip(lost, FIGURES, strict=True):
                header[at] = name
        if missing := [name for name in self._needed if name not in header]:
            raise self._refusal(f"has no column {missing[0]!r}; {_REMEDY}")
        if twice := [name for name in self._columns if header.count(name) > 1]:
            raise self._refusal(f"has the column {twice[0]!r} twice; remove one")
        self.header = header

    def _parse(self, rows: dict[int, str]) -> DataFrame:
        pandas = import_pandas()
        try:
            frame = pandas.read_csv(
                io.BytesIO("".join(rows.values()).encode()),
                sep=self._separator,
                names=[n if n in self._columns else str(at) for at, n in enumerate(self.header)],
                usecols=[name for name in self._columns if name in self.header],
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
            )
            frame.index = list(rows)
        except ValueError:  # pandas sees other rows than `_whole_rows` did.
            raise self._damaged(min(rows), "a quote is out of place, here or below") from None
        return frame.reindex(columns=self._columns, fill_value="")

    def _full_rows(self, rows: Iterator[str]) -> Iterator[tuple[int, str]]:
        """Yield each row's number and text, but no blank or fused row, and no repeated header.

        Short rows are padded, since a run of them can overflow the buffer of pandas's parser.
        """
        width, separator, heading = len(self.header), self._separator, self._needed[0].lower()
        for row in rows:
            missing = width - 1 - "".join(row.split('"')[::2]).count(separator)
            if missing < 0 and "".join(self._cells(row)[width:]).strip():
                self.overfull.append(self._rows_read)
            elif row.strip(_BLANK_ROW) and not (heading in row.lower() and self._header_in(row)):
                yield self._rows_read, row.removesuffix("\n") + separator * missing + "\n"

    def _whole_rows(self, lines: Iterator[str]) -> Iterator[str]:
        """Yield each row's text. A row ends at a line end outside quotes."""
        row, quotes = "", 0
        for line in lines:
            row += line
            quotes += line.count('"')
            if len(row) > _LONGEST_ROW:
                raise self._refusal(f"has a row that never ends; {_REMEDY}")
            if quotes % 2 == 0 and row.endswith("\n"):
                self._rows_read += 1
                yield row
                row = ""
        self._rows_read += 1
        if row.endswith("\n"):
            raise self._damaged(self._rows_read, "a quote is out of place")
        if row.strip(_BLANK_ROW):
            cells = [] if quotes % 2 else self._cells(row)
            # msprobe's result rows lack their last cell anyway.
            short = self.header[-1] == "Message" and "Status" not in self.header and any(cells[-1:])
            self.cut_short = len(cells) < len(self.header) - short
            if not self.cut_short:
                yield row

    def _cells(self, row: str) -> list[str]:
        return next(csv.reader([row], delimiter=self._separator, skipinitialspace=True))

    def _damaged(self, row: int, why: str) -> UsageError:
        return self._refusal(
            f"is cut short or damaged at row {row} ({why}); copy it again, or delete that row"
        )

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"{self.path} {problem}")


class _FileStart(io.FileIO):
    """A file that ends after `size` bytes, whatever a writer adds."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path)
        self._size = size

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: self._size - self.tell()])


def import_pandas() -> Any:
    """Import it late, since the base install lacks it and a server seldom reads a table."""
    try:
        import pandas
    except ImportError:
        raise UsageError(
            "reading results needs pandas; install it, or npu-probe's server extra"
        ) from None
    return pandas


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


def _key(heading: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", unicodedata.normalize("NFKC", heading)).lower()
