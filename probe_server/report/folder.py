"""A job's results folder: each rank's two CSVs, and summary.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from probe_proto.call import Site
from probe_server.report import tables
from probe_server.report.ledger import Ledger
from probe_server.report.store import JobStore
from probe_server.report.tables import Table
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay, worst

# A job with no optimizer is one endless step. Its oldest calls have long had their backward.
_MAX_OPEN_APIS = 100_000


@dataclass
class _Api:
    start: str
    site: Site
    statuses: dict[str, Status] = field(default_factory=dict)  # By direction.
    messages: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)


class _TablePair:
    def __init__(self, shelf: JobStore, result: Table, details: Table) -> None:
        self.details = details
        self._result = result
        self._shelf = shelf
        self._kind = f"open rows of {result.name}"
        self._apis: dict[str, _Api] = {}  # By start, step and name, as JSON.

    def resume(self) -> None:
        for key, saved in self._shelf.load(self._kind).items():
            statuses = {direction: Status(word) for direction, word in saved["statuses"].items()}
            self._apis[key] = _Api(**{**saved, "site": Site(**saved["site"]), "statuses": statuses})

    def note(self, start: str, operator: str, site: Site, status: Status, message: str) -> str:
        """Count an output towards its API's verdict, and return the name of its row."""
        if len(self._apis) >= _MAX_OPEN_APIS:
            self._write(list(islice(self._apis, _MAX_OPEN_APIS // 10)))
        key = json.dumps([start, site.step, site.api])
        api = self._apis.setdefault(key, _Api(start, site))
        self._shelf.put(self._kind, key, api)
        direction = site.direction
        so_far = api.statuses.get(direction, Status.PASS)
        api.statuses[direction] = worst([so_far, status])
        if api.statuses[direction] is not so_far:
            api.messages[direction] = f"{direction}, {operator}: {message}"
        index = api.outputs.get(direction, 0)
        api.outputs[direction] = index + 1
        return f"{site.api}.{direction}.output.{index}"

    def end_step(self, start: str) -> None:
        self._write([key for key, api in self._apis.items() if api.start == start])

    def draft_open_steps(self) -> None:
        if self._apis:
            self._result.draft(map(_result_row, self._apis.values()))

    def _write(self, keys: list[str]) -> None:
        self._result.write([_result_row(self._apis.pop(key)) for key in keys])
        for key in keys:
            self._shelf.put(self._kind, key, None)


class RankFiles:
    def __init__(
        self, shelf: JobStore, stamp: str, rank: int, three_way: bool, resumed: bool = False
    ) -> None:
        def pair(family: str, result: Sequence[str], details: Sequence[str]) -> _TablePair:
            made = _TablePair(
                shelf,
                Table(shelf, f"{family}_result_{stamp}_rank{rank}.csv", result, resumed),
                Table(shelf, f"{family}_details_{stamp}_rank{rank}.csv", details, resumed),
            )
            if resumed:
                made.resume()
            return made

        self._ours = pair("accuracy_checking", tables.RESULT, tables.DETAILS)
        self._pairs = [self._ours]
        if three_way:
            headers = (tables.THREE_WAY_RESULT, tables.THREE_WAY_DETAILS)
            self._pairs.append(pair("api_precision_compare", *headers))

    def add(self, start: str, operator: str, site: Site, rows: list[Row]) -> None:
        self._ours.details.write([self._detail(start, operator, site, row) for row in rows])
        for pair in self._pairs[1:]:
            pair.details.write([_three_way(pair, start, operator, site, row) for row in rows])

    def end_step(self, start: str) -> None:
        for pair in self._pairs:
            pair.end_step(start)

    def draft_open_steps(self) -> None:
        """Show the steps whose end never came. If it comes after all, their rows are replaced."""
        for pair in self._pairs:
            pair.draft_open_steps()

    def _detail(self, start: str, operator: str, site: Site, row: Row) -> list[object]:
        name = self._ours.note(start, operator, site, row.status, row.message)
        figures = row.metrics or [None] * len(Metrics._fields)
        return [
            *(name, row.bench_dtype, row.device_dtype, row.shape),
            *figures,
            *(row.status.value, row.message, *_place(site), row.error_to_allowed, operator),
        ]


def _result_row(api: _Api) -> list[object]:
    verdicts = [api.statuses.get(direction) for direction in ("forward", "backward")]
    words = [verdict and verdict.value for verdict in verdicts]
    return [api.site.api, *words, " | ".join(api.messages.values()), *_place(api.site)]


def _three_way(pair: _TablePair, start: str, operator: str, site: Site, row: Row) -> list[object]:
    # msprobe has no standard for a wrong shape, a random output or a SKIP, so ours stands.
    verdict = row.three_way or ThreeWay(row.status, message=row.message)
    name = pair.note(start, operator, site, verdict.status, verdict.message)
    figures = [verdict.cells.get(column) for column in tables.THREE_WAY_FIGURES]
    tail = [verdict.status.value, verdict.standard, verdict.message, *_place(site), operator]
    return [name, *figures, *tail]


def _place(site: Site) -> list[object]:
    return [site.step, site.module, site.source]


_SUMMARY = "summary.json"
_PAGE = "report.html"
_STAMP = "%Y%m%d%H%M%S"


def claim(path: Path) -> str:
    """Return a stamp for a new job's files. Nothing that an earlier run left is overwritten."""
    moment = datetime.now()
    while any(path.glob(f"*_{moment:{_STAMP}}*")):
        moment += timedelta(seconds=1)
    stamp = f"{moment:{_STAMP}}"
    for earlier in (path / _SUMMARY, path / _PAGE):
        if earlier.exists():
            earlier.rename(earlier.with_stem(f"{earlier.stem}_before_{stamp}"))
    return stamp


class ResultsFolder:
    def __init__(self, shelf: JobStore, job: str, stamp: str, three_way: bool) -> None:
        self._shelf = shelf
        self._job = job
        self._stamp = stamp
        self._three_way = three_way
        self._ranks: dict[int, RankFiles] = {}

    def rank(self, rank: int, resumed: bool = False) -> RankFiles:
        if rank not in self._ranks:
            self._ranks[rank] = RankFiles(self._shelf, self._stamp, rank, self._three_way, resumed)
        return self._ranks[rank]

    def summary(self, ledger: Ledger) -> dict[str, Any]:
        return {**ledger.summary(self._job), "stamp": self._stamp}

    def write_summary(self, ledger: Ledger) -> None:
        text = json.dumps(self.summary(ledger), indent=2, ensure_ascii=False)
        self._shelf.replace(_SUMMARY, f"{text}\n".encode(errors="backslashreplace"))

    def draft_open_steps(self) -> None:
        for files in self._ranks.values():
            files.draft_open_steps()
