"""`accuracy_checking_details_*.csv`, ours or msprobe's, also after a spreadsheet saved it."""

import codecs
import csv
import io
import json
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from probe_proto.errors import UsageError
from probe_server.report.tables import DETAILS
from probe_server.verdict.outcome import Metrics, Status

_FIGURES = DETAILS[4 : 4 + len(Metrics._fields)]
_NEEDED = ("API Name", "DEVICE Dtype", "Status")
_STATUSES = {status.value.lower(): status for status in Status}
_BLANKS = ("", "n/a", "none", "null", "-")
_TITLE_LINES = 20
_REMEDY = "give an accuracy_checking_details file that run-ut wrote"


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
    text = _read(path)
    skipped, delimiter, header = _find_header(path, text)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(islice(lines, skipped + 1, None), delimiter=delimiter, strict=True)
    details, short = [], False
    try:
        for cells in _filled(reader):
            short = len(cells) < len(header)
            if _plain(cells[0]) != _plain(header[0]):  # Files that were joined repeat the header.
                details.append(_detail(dict(zip(header, map(str.strip, cells), strict=False))))
    except csv.Error as error:
        raise UsageError(
            f"{path} is cut short or damaged at line {skipped + 1 + reader.line_num} ({error}); "
            "copy it again"
        ) from None
    if short and not text.endswith(("\n", "\r")):
        raise UsageError(f"{path} is cut short in its last row; copy it again")
    return details


def _read(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file; {_REMEDY}")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive; save it as CSV")
    for encoding in (json.detect_encoding(data), "gb18030"):
        try:  # Incrementally, since a cut may fall inside a character.
            return codecs.getincrementaldecoder(encoding)().decode(data).lstrip("\ufeff")
        except UnicodeError:
            continue
    return data.decode("cp1252", "replace")


def _find_header(path: Path, text: str) -> tuple[int, str, list[str]]:
    """Return how many lines stand above it, its delimiter, and its columns under our names."""
    known = {_plain(name): name for name in DETAILS}
    lines = io.StringIO(text[: 1 << 16], newline="")
    for number, line in enumerate(islice(lines, _TITLE_LINES)):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            header = [known.get(_plain(cell), cell) for cell in cells]
            if not set(_NEEDED) <= set(header):
                continue
            while not header[-1].strip():
                header.pop()
            first, end = header.index("DEVICE Dtype") + 2, header.index("Status")
            if not set(_FIGURES) & set(header) and end - first == len(_FIGURES):
                header[first:end] = _FIGURES  # A Western code page turns Chinese into `?`.
            if not set(_FIGURES) & set(header):
                raise UsageError(f"{path} has none of the columns of figures; {_REMEDY}")
            return number, delimiter, header
    raise UsageError(f"{path} has no header with {', '.join(_NEEDED)}; {_REMEDY}")


def _filled(rows: Iterator[list[str]]) -> Iterator[Sequence[str]]:
    return (cells for cells in rows if any(map(str.strip, cells)))


def _plain(text: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", text)).lower()


def _detail(cells: dict[str, str]) -> Detail:
    figures, given, problem = array("d", Metrics()), 0, ""
    for at, column in enumerate(_FIGURES):
        if (text := cells.get(column, "")).lower() not in _BLANKS:
            try:
                figures[at] = _number(text)
                given |= 1 << at
            except ValueError:
                problem = f"{column} is {text[:40]!r}, which is not a number"
    if (status := _STATUSES.get(cells.get("Status", "").lower())) is None:
        problem = "the row is incomplete, or its Status is none of pass, warning, error and SKIP"
    return Detail(
        cells.get("API Name", ""),
        cells.get("DEVICE Dtype", "").lower(),
        tuple(re.findall(r"\d+", cells.get("Shape", ""))),  # Excel may read `(8,)` as -8.
        status,
        cells.get("Message", "") if status is not Status.PASS else "",
        (cells.get("Step", ""), cells.get("Module", ""), cells.get("Source", "")),
        cells.get("Operator", ""),
        figures,
        given,
        problem,
    )


def _number(text: str) -> float:
    """No writer groups thousands, so a lone comma is a decimal one."""
    text = text.lstrip("'").replace(",", ".")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
