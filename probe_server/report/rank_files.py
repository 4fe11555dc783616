"""One rank's CSVs: a detail row at once for each output, and a result row for each API call."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from probe_proto.call import Site
from probe_server.report import tables
from probe_server.report.tables import Table
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay, worst

# A job with no optimizer is one endless step. Its oldest calls have long had their backward.
_MAX_OPEN_APIS = 100_000


@dataclass
class _Api:
    site: Site
    statuses: dict[str, Status] = field(default_factory=dict)  # By direction.
    messages: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)


class _TablePair:
    def __init__(self, result: Table, details: Table) -> None:
        self.result = result
        self.details = details
        self._apis: dict[tuple[str, int, str], _Api] = {}  # By start, step and name.

    def note(self, start: str, operator: str, site: Site, status: Status, message: str) -> str:
        """Count an output towards its API's verdict, and return the name of its row."""
        if len(self._apis) >= _MAX_OPEN_APIS:
            self._write(list(islice(self._apis, _MAX_OPEN_APIS // 10)))
        api = self._apis.setdefault((start, site.step, site.api), _Api(site))
        direction = site.direction
        so_far = api.statuses.get(direction, Status.PASS)
        api.statuses[direction] = worst([so_far, status])
        if api.statuses[direction] is not so_far:
            api.messages[direction] = f"{direction}, {operator}: {message}"
        index = api.outputs.get(direction, 0)
        api.outputs[direction] = index + 1
        return f"{site.api}.{direction}.output.{index}"

    def end_step(self, start: str) -> None:
        self._write([key for key in self._apis if key[0] == start])

    def _write(self, keys: list[tuple[str, int, str]]) -> None:
        rows = []
        for api in map(self._apis.pop, keys):
            verdicts = [api.statuses.get(direction) for direction in ("forward", "backward")]
            words = [verdict and verdict.value for verdict in verdicts]
            rows.append(
                [api.site.api, *words, " | ".join(api.messages.values()), *_place(api.site)]
            )
        self.result.write(rows)


class RankFiles:
    def __init__(self, folder: Path, stamp: str, rank: int, three_way: bool) -> None:
        def table(name: str, header: tuple[str, ...]) -> Table:
            return Table(folder / f"{name}_{stamp}_rank{rank}.csv", header)

        self._ours = _TablePair(
            table("accuracy_checking_result", tables.RESULT),
            table("accuracy_checking_details", tables.DETAILS),
        )
        self._pairs = [self._ours]
        if three_way:
            result = table("api_precision_compare_result", tables.THREE_WAY_RESULT)
            details = table("api_precision_compare_details", tables.THREE_WAY_DETAILS)
            self._pairs.append(_TablePair(result, details))

    def add(self, start: str, operator: str, site: Site, rows: list[Row]) -> None:
        self._ours.details.write([self._detail(start, operator, site, row) for row in rows])
        for pair in self._pairs[1:]:
            pair.details.write([_three_way(pair, start, operator, site, row) for row in rows])

    def end_step(self, start: str) -> None:
        for pair in self._pairs:
            pair.end_step(start)

    def close(self) -> None:
        for pair in self._pairs:
            pair.result.close()
            pair.details.close()

    def _detail(self, start: str, operator: str, site: Site, row: Row) -> list[object]:
        name = self._ours.note(start, operator, site, row.status, row.message)
        figures = row.metrics or [None] * len(Metrics._fields)
        return [
            *(name, row.bench_dtype, row.device_dtype, row.shape),
            *figures,
            *(row.status.value, row.message, *_place(site), row.error_to_allowed, operator),
        ]


def _three_way(pair: _TablePair, start: str, operator: str, site: Site, row: Row) -> list[object]:
    # msprobe has no standard for a wrong shape, a random output or a SKIP, so ours stands.
    verdict = row.three_way or ThreeWay(row.status, message=row.message)
    name = pair.note(start, operator, site, verdict.status, verdict.message)
    figures = [verdict.cells.get(column) for column in tables.THREE_WAY_FIGURES]
    tail = [verdict.status.value, verdict.standard, verdict.message, *_place(site), operator]
    return [name, *figures, *tail]


def _place(site: Site) -> list[object]:
    return [site.step, site.module, site.source]
