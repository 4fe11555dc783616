"""The three-way verdict from two details files: each device against the CPU, then each other."""

import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.replay.skip_reasons import is_failure
from probe_server.report import table_reader, tables
from probe_server.report.table_reader import FIGURES, STATUSES, TableReader
from probe_server.report.tables import DETAILS, new_files
from probe_server.verdict import standards
from probe_server.verdict.outcome import Metrics, Status, ThreeWay
from probe_server.verdict.standards import ABSOLUTE, BINARY, RATIO, THOUSANDTH, ULP

_NEEDED = ("API Name", "DEVICE Dtype", "Status")
_ROW_NAME = re.compile(r"(\w+\.(.+)\.\d+)\.(forward|backward)\.output\.\d+")
# The figures that each standard needs, in the order in which one stands in for another.
_NEEDS = {
    RATIO: ("small_values_off", "rmse", "max_relative", "mean_relative"),
    ULP: ("mean_ulp", "ulp_failing"),
    ABSOLUTE: ("non_finite_failing", "relative_failing", "absolute_failing"),
    THOUSANDTH: ("within_thousandth",),
    BINARY: ("unequal",),
}
_UNLIKE = ThreeWay(Status.SKIP, message="the two rows differ in operator, dtype or shape")
_RANDOM = re.compile(r"dropout|bernoulli|rand|normal_?$|uniform|multinomial|exponential|rrelu")


@dataclass
class ThreeWayResult:
    """What `precision-compare` found, and the files that it wrote."""

    files: Sequence[Path]
    counts: Counter[Status] = field(default_factory=Counter)  # Of outputs.
    reasons: Counter[str] = field(default_factory=Counter)  # For each SKIP.
    errors: list[tuple[str, str]] = field(default_factory=list)
    lost: int = 0  # Rows that are damaged, have no partner, or that run-ut failed to judge.

    @property
    def exit_status(self) -> Exit:
        if self.errors:
            return Exit.FAULT
        judged = self.counts[Status.PASS] + self.counts[Status.WARNING]
        return Exit.NO_FAULT if judged and not self.lost else Exit.INCOMPLETE


@dataclass(slots=True)
class Detail:
    """One row of a details file, kept small since a file may have millions."""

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


def compare_details(npu_path: Path, gpu_path: Path, folder: Path) -> ThreeWayResult:
    """Write the two `api_precision_compare` files. Raises UsageError and OSError."""
    pairs = _join(read_details(npu_path), read_details(gpu_path))
    stems = ("api_precision_compare_result", "api_precision_compare_details")
    outcome = ThreeWayResult(new_files(folder, stems, ".csv"))
    calls: dict[tuple[str, str], tuple[Detail, dict[str, ThreeWay]]] = {}

    def details() -> Iterator[list[object]]:
        for npu, gpu in pairs:
            row = npu or gpu
            assert row is not None
            match = _ROW_NAME.fullmatch(row.name)
            if match and npu and gpu and not (npu.problem or gpu.problem):
                verdict = _judge(npu, gpu, match[2], match[3])
                outcome.lost += verdict is _UNLIKE or _failed(npu) or _failed(gpu)
            else:
                verdict = _unusable(npu, gpu)
                outcome.lost += 1
            outcome.counts[verdict.status] += 1
            if verdict.status is Status.SKIP:
                outcome.reasons[verdict.message] += 1
            elif verdict.status is Status.ERROR:
                outcome.errors.append((row.name, verdict.message))
            call, direction = (match[1], match[3]) if match else (row.name, "forward")
            _, found = calls.setdefault((row.place[0], call), (row, {}))
            brief = ThreeWay(verdict.status, message=verdict.message)
            found[direction] = max(found.get(direction, brief), brief, key=_weight)
            figures = map(verdict.cells.get, tables.THREE_WAY_FIGURES)
            tail = [verdict.status.value, verdict.standard, verdict.message]
            yield [row.name, *figures, *tail, *row.place, row.operator]

    tables.write(outcome.files[1], tables.THREE_WAY_DETAILS, details())
    results = (_result(call, row, found) for (_, call), (row, found) in calls.items())
    tables.write(outcome.files[0], tables.THREE_WAY_RESULT, results)
    return outcome


def read_details(path: Path) -> list[Detail]:
    """Return the rows of a details file. Raises UsageError."""
    reader = TableReader(path, DETAILS, _NEEDED)
    frames = reader.read(whole=True)
    details = [_detail(row) for frame in frames for row in frame.to_numpy().tolist()]
    if set(FIGURES).isdisjoint(reader.header):
        raise UsageError(
            f"{path} has none of the columns of figures; give an accuracy_checking_details file "
            "that run-ut wrote"
        )
    return details


def _detail(row: list[str]) -> Detail:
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


def _join(npu: list[Detail], gpu: list[Detail]) -> Iterator[tuple[Detail | None, Detail | None]]:
    """Rows of the same name pair in turn, and within their step if the files share one."""
    by_step = bool({row.place[0] for row in npu} & {row.place[0] for row in gpu})
    waiting: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    left = dict(enumerate(gpu))
    for at, row in left.items():
        waiting[row.name, row.place[0] if by_step else ""].append(at)
    for row in npu:
        queue = waiting.get((row.name, row.place[0] if by_step else ""))
        yield row, left.pop(queue.popleft()) if queue else None
    for row in left.values():
        yield None, row


def _failed(row: Detail) -> bool:
    return row.status is Status.SKIP and is_failure(row.message)


def _unusable(npu: Detail | None, gpu: Detail | None) -> ThreeWay:
    if npu and npu.operator and npu.status is Status.ERROR:
        return ThreeWay(Status.ERROR, message=f"against the reference alone: {npu.message}")
    for side, row in ("NPU", npu), ("GPU", gpu):
        if row and (row.problem or not _ROW_NAME.fullmatch(row.name)):
            return _skip(f"in the {side}'s file, {row.problem or 'the name is not an output'}")
    return _skip(f"the {'GPU' if npu else 'NPU'}'s file has no such row")


def _judge(npu: Detail, gpu: Detail, api: str, direction: str) -> ThreeWay:
    verdict = _by_standard(npu, gpu, api, direction)
    # The standards look at shares and means. Ours, which msprobe's files lack, sees one element.
    if npu.operator and npu.status is Status.ERROR and verdict.status is not Status.ERROR:
        if gpu.status is Status.ERROR:
            message = f"both devices are wrong against the reference: {npu.message}"
            return replace(verdict, status=Status.WARNING, message=message)
        return replace(verdict, status=Status.ERROR, message=f"only the NPU: {npu.message}")
    return verdict


def _by_standard(npu: Detail, gpu: Detail, api: str, direction: str) -> ThreeWay:
    if npu.status is Status.SKIP:
        return _skip(npu.message or "it was not checked on the NPU")
    name = npu.operator.split(".")[1] if npu.operator.count(".") == 2 else api
    if not npu.given or _RANDOM.search(name):  # There is no standard, so run-ut's verdict stands.
        if npu.status is Status.ERROR and gpu.status is Status.ERROR:
            return _skip(f"neither device could be measured: {npu.message}")
        return ThreeWay(npu.status or Status.SKIP, message=npu.message)
    dtype = getattr(torch, npu.dtype.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        candidates: Sequence[str] = (BINARY,)
    elif not standards.has_standard(dtype):
        return _skip(f"msprobe has no standard for {dtype}")
    else:
        own = standards.standard_of(name)
        # The backward of a whole `add` may be a long sum, which one rounding cannot hold.
        if direction == "backward" and own != ULP and not npu.operator.startswith("aten."):
            own = RATIO
        candidates = (own, *_NEEDS)  # Each release of msprobe fills only the columns it uses.
    comparable = (npu.dtype, npu.shape) == (gpu.dtype, gpu.shape) and (
        npu.operator == gpu.operator or not (npu.operator and gpu.operator)
    )
    for standard in candidates:
        if not npu.has(*_NEEDS[standard]):
            continue
        second = gpu if comparable and gpu.has(*_NEEDS[standard]) else None
        if standard not in (ULP, RATIO):
            return _by_limits(standard, npu, second)
        if second and isinstance(dtype, torch.dtype):
            return standards.by_second_device(standard, npu.metrics, second.metrics, dtype)
        if npu.operator and not (gpu.given and comparable):
            break
    if gpu.status is Status.SKIP:
        return _skip(f"on the GPU: {gpu.message}")
    if not comparable:
        return _UNLIKE
    return _skip("the two rows have the figures of no common standard")


def _by_limits(standard: str, npu: Detail, gpu: Detail | None) -> ThreeWay:
    # Our own verdict knows ties, and constants that the dtype rounds.
    excused = standard == BINARY and npu.operator and npu.status is not Status.ERROR
    verdict = standards.by_limits(standard, Metrics() if excused else npu.metrics)
    if verdict.status is Status.ERROR and gpu is not None:
        ours, theirs = _failures(npu, standard), _failures(gpu, standard)
        # A share cannot grow past 1, so the errors must be of a like size too.
        alike = npu.metrics.max_error <= 4 * gpu.metrics.max_error
        if alike and all(mine <= 2 * other for mine, other in zip(ours, theirs, strict=True)):
            # Such as bfloat16 under the thousandth, which its own rounding exceeds.
            message = f"{verdict.message}, and the GPU misses the limit as widely"
            return replace(verdict, status=Status.PASS, message=message)
    return verdict


def _failures(row: Detail, standard: str) -> list[float]:
    figures = [getattr(row.metrics, name) for name in _NEEDS[standard]]
    return [1 - share for share in figures] if standard == THOUSANDTH else figures


def _skip(reason: str) -> ThreeWay:
    return ThreeWay(Status.SKIP, message=reason)


def _weight(verdict: ThreeWay) -> int:
    """msprobe's row for a gradient that does not exist holds nothing to judge."""
    if verdict.status is Status.SKIP and verdict.message.startswith("Bench output is None"):
        return -1
    return verdict.status.severity


def _result(call: str, row: Detail, found: dict[str, ThreeWay]) -> list[object]:
    words = [found[key].status.value if key in found else None for key in ("forward", "backward")]
    notes = [f"{key}: {one.message}" for key, one in found.items() if one.status is not Status.PASS]
    return [call, *words, " | ".join(notes), *row.place]
