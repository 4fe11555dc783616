"""A results folder: each rank's CSVs and summary.json, for the online and the offline check."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from probe_proto.call import Site
from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_server.report import tables
from probe_server.report.summary import SUMMARY_FILE, Summary
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay, worst

PAGE_FILE = "report.html"
DETAILS_PREFIX = "accuracy_checking_details"
_DETAILS_NAME = re.compile(DETAILS_PREFIX + r"_(?P<stamp>\d{14})(?:_rank(?P<rank>\d{1,18}))?\.csv")
# A job with no optimizer is one endless step. Its oldest calls have long had their backward.
_MAX_OPEN_APIS = 100_000


class ResultWriter(Protocol):
    """What takes a results folder's bytes to the disk: a `JobStore` or a `DirectWriter`."""

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
        """Add `rows` to a file for good. `draft` follows them until the next append."""

    def replace(self, name: str, content: bytes) -> None:
        """Write a file whole."""

    def put(self, kind: str, key: str, value: object) -> None:
        """Keep `value` for a server that starts again. None deletes."""

    def load(self, kind: str) -> dict[str, Any]:
        """Return what was put, by key."""


class DirectWriter:
    """The `ResultWriter` of the offline checks. It writes at once, and keeps no state or draft."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[Path, int] = {}  # As we left each file.

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
        if not rows:
            return
        path = self._folder / name
        if path in self._sizes and not (path.exists() and path.stat().st_size == self._sizes[path]):
            raise UsageError(f"{path} was removed or edited during the check; look at a copy")
        with path.open("ab") as file:
            file.write(rows)
            self._sizes[path] = file.tell()

    def replace(self, name: str, content: bytes) -> None:
        write_atomically(self._folder / name, content)

    def put(self, kind: str, key: str, value: object) -> None:
        pass

    def load(self, kind: str) -> dict[str, Any]:
        return {}


class Writing(Enum):
    """How a call's rows get into the files."""

    IN_ITS_STEP = auto()  # Its API's result row follows when the step ends.
    ALONE = auto()  # With a result row of its own, at once, since its step may be over.
    DRAFT = auto()  # Likewise, but only by the next `draft_open_steps`, and until the next rows.


class ResultsFolder:
    """The writer of one job's rows and summary, called from one thread.

    The rank None is that of a dump, whose files have no `_rank<N>` in their names.
    """

    def __init__(
        self,
        writer: ResultWriter,
        stamp: str,
        three_way: bool = False,
        by_process: bool = False,
        magnitudes: bool = True,
    ) -> None:
        """With `by_process`, each file has a column for the process that `add` is given."""
        self._writer = writer
        self._stamp = stamp
        ours = _OURS._replace(magnitudes=magnitudes)
        self._layouts = [ours, _THREE_WAY] if three_way else [ours]
        self._more_columns = [tables.PROCESS] if by_process else []
        self._ranks: dict[int | None, list[_TablePair]] = {}

    def open(self, rank: int | None, resumed: bool = False) -> None:
        """Begin a rank's files, unless they are open. If `resumed`, they have their headers."""
        if rank not in self._ranks:
            suffix = self._stamp if rank is None else f"{self._stamp}_rank{rank}"
            self._ranks[rank] = [
                _TablePair(self._writer, layout, self._more_columns, suffix, resumed)
                for layout in self._layouts
            ]

    def add(
        self,
        rank: int | None,
        start: str,
        operator: str,
        site: Site,
        rows: list[Row],
        process: int | None = None,
        writing: Writing = Writing.IN_ITS_STEP,
    ) -> dict[str, Row]:
        """Write a call's rows, and return them by the names that they got."""
        more_cells: list[object] = [] if process is None else [process]
        for pair in self._ranks[rank]:
            names = pair.add(start, operator, site, rows, more_cells, writing)
        return dict(zip(names, rows, strict=True))

    def status_of(self, rank: int, start: str, site: Site) -> Status:
        """Return the worst verdict so far on an API call whose step has not ended."""
        return self._ranks[rank][0].status_of(start, site)

    def end_step(self, rank: int | None, start: str) -> None:
        for pair in self._ranks[rank]:
            pair.end_step(start)

    def draft_open_steps(self) -> None:
        """Show the steps whose end never came. If it comes after all, their rows are replaced."""
        for pairs in self._ranks.values():
            for pair in pairs:
                pair.draft_open_steps()

    def write_summary(self, summary: Summary) -> None:
        self._writer.replace(
            SUMMARY_FILE, f"{summary.to_json()}\n".encode(errors="backslashreplace")
        )


def claim(path: Path) -> str:
    """Return a stamp for a new job's files. Nothing that an earlier run left is overwritten."""
    stamp = tables.new_stamp(path)
    for earlier in (path / SUMMARY_FILE, path / PAGE_FILE):
        if earlier.exists():
            earlier.rename(earlier.with_stem(f"{earlier.stem}_before_{stamp}"))
    return stamp


def details_files(path: Path, stamp: str) -> tuple[str, dict[str, int | None]]:
    """Return `stamp`, or the latest if it is empty, and the rank of each of its details files."""
    found = [match for name in sorted(os.listdir(path)) if (match := _DETAILS_NAME.fullmatch(name))]
    stamp = stamp or max((match["stamp"] for match in found), default="")
    return stamp, {
        m[0]: int(m["rank"]) if m["rank"] else None for m in found if m["stamp"] == stamp
    }


class _Layout(NamedTuple):
    """The form of a result file and its details file."""

    prefix: str
    result_columns: Sequence[str]
    details_columns: Sequence[str]
    # From an output's row, site and operator: its verdict, and its cells after the name.
    cells: Callable[[Row, Site, str], tuple[Row | ThreeWay, list[object]]]
    magnitudes: bool = False


def _our_cells(row: Row, site: Site, operator: str) -> tuple[Row, list[object]]:
    figures = row.metrics or [None] * len(Metrics._fields)
    tail = [row.status.value, row.message, *_place(site), row.error_to_allowed, operator]
    return row, [row.bench_dtype, row.device_dtype, row.shape, *figures, *tail]


def _three_way_cells(row: Row, site: Site, operator: str) -> tuple[ThreeWay, list[object]]:
    # msprobe has no standard for a wrong shape, a random output or a SKIP, so ours stands.
    verdict = row.three_way or ThreeWay(row.status, message=row.message)
    figures = map(verdict.cells.get, tables.THREE_WAY_FIGURES)
    tail = [verdict.status.value, verdict.standard, verdict.message, *_place(site), operator]
    return verdict, [*figures, *tail]


_OURS = _Layout("accuracy_checking", tables.RESULT, tables.DETAILS, _our_cells)
_THREE_WAY = _Layout(
    "api_precision_compare", tables.THREE_WAY_RESULT, tables.THREE_WAY_DETAILS, _three_way_cells
)


@dataclass
class _OpenApi:
    """An API call whose step has not ended. The names of its fields are stored."""

    start: str
    site: Site
    more_cells: list[object] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)  # By direction.
    messages: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)

    def cells(self) -> list[object]:
        verdicts = [self.statuses.get(direction) for direction in ("forward", "backward")]
        words = [verdict and verdict.value for verdict in verdicts]
        message = " | ".join(self.messages.values())
        return [self.site.api, *words, message, *_place(self.site), *self.more_cells]


class _TablePair:
    """A details file, whose rows are written at once, and its result file, a step behind."""

    def __init__(
        self,
        writer: ResultWriter,
        layout: _Layout,
        more_columns: list[str],
        suffix: str,
        resumed: bool,
    ) -> None:
        self._writer, self._cells, self._magnitudes = writer, layout.cells, layout.magnitudes
        self._result = f"{layout.prefix}_result_{suffix}.csv"
        self._details = f"{layout.prefix}_details_{suffix}.csv"
        self._kind = f"open rows of {self._result}"
        self._apis: dict[str, _OpenApi] = {}  # By start, step and name, as JSON.
        self._draft_results: list[_OpenApi] = []
        self._draft_details: list[list[object]] = []
        if resumed:
            for key, saved in writer.load(self._kind).items():
                api = self._apis[key] = _OpenApi(**{**saved, "site": Site(**saved["site"])})
                api.statuses = {direction: Status(word) for direction, word in api.statuses.items()}
        else:
            writer.append(self._result, tables.header([*layout.result_columns, *more_columns]))
            last = [*more_columns, *(tables.MAGNITUDES if layout.magnitudes else ())]
            writer.append(self._details, tables.header([*layout.details_columns, *last]))

    def add(
        self,
        start: str,
        operator: str,
        site: Site,
        rows: list[Row],
        more_cells: list[object],
        writing: Writing,
    ) -> list[str]:
        api = _OpenApi(start, site, more_cells)
        if writing is Writing.IN_ITS_STEP:
            if len(self._apis) >= _MAX_OPEN_APIS:
                self._close(list(islice(self._apis, _MAX_OPEN_APIS // 10)))
            api = self._apis.setdefault(key := _key(start, site), api)
            self._writer.put(self._kind, key, api)
        details = [self._note(api, operator, site, row) for row in rows]
        if writing is Writing.DRAFT:
            self._draft_details += details
            self._draft_results.append(api)
        else:
            self._writer.append(self._details, tables.encode(details))
        if writing is Writing.ALONE:
            self._writer.append(self._result, tables.encode([api.cells()]))
        return [str(cells[0]) for cells in details]

    def _note(self, api: _OpenApi, operator: str, site: Site, row: Row) -> list[object]:
        """Add an output's verdict to its API's, and return its details row."""
        (verdict, cells), direction = self._cells(row, site, operator), site.direction
        so_far = api.statuses.get(direction, Status.PASS)
        api.statuses[direction] = worst([so_far, verdict.status])
        if api.statuses[direction] is not so_far:
            api.messages[direction] = f"{direction}, {operator}: {verdict.message}"
        index = api.outputs.get(direction, 0)
        api.outputs[direction] = index + 1
        magnitudes = (row.largest, row.non_finite) if self._magnitudes else ()
        return [f"{site.api}.{direction}.output.{index}", *cells, *api.more_cells, *magnitudes]

    def status_of(self, start: str, site: Site) -> Status:
        api = self._apis.get(_key(start, site))
        return worst(api.statuses.values()) if api else Status.PASS

    def end_step(self, start: str) -> None:
        self._close([key for key, api in self._apis.items() if api.start == start])

    def draft_open_steps(self) -> None:
        if apis := [*self._apis.values(), *self._draft_results]:
            self._writer.append(self._result, b"", tables.encode(api.cells() for api in apis))
        if self._draft_details:
            self._writer.append(self._details, b"", tables.encode(self._draft_details))
        self._draft_results, self._draft_details = [], []

    def _close(self, keys: list[str]) -> None:
        self._writer.append(self._result, tables.encode(self._apis.pop(k).cells() for k in keys))
        for key in keys:
            self._writer.put(self._kind, key, None)


def _key(start: str, site: Site) -> str:
    return json.dumps([start, site.step, site.api])


def _place(site: Site) -> list[object]:
    return [site.step, site.module, site.source]
