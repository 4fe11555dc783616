"""Any number of detail rows, summarised to a bounded size."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from probe_server.report import wording
from probe_server.report.page.details import PASS, WARNING, DetailRow

MAX_RANGES = 32
MAX_TEXTS = 16
MAX_STEP_BINS = 128
MAX_OPERATORS = 1000
MAX_GROUPS = (3000, 500, 500, 1000)  # By severity, so that passes never crowd out an error.
OTHER_OPERATORS = "(other operators)"

Worst = tuple[int, float]  # Severity first, and then error over allowance.
Series = dict[int, Worst]  # By bin of steps.
NOTHING: Worst = (-1, -1.0)


class Ranges:
    """A set of steps or ranks. Beyond MAX_RANGES, the two nearest ranges are joined."""

    def __init__(self) -> None:
        self.exact = True
        self._bounds: list[int] = []  # Each range's start and stop, in order.

    def add(self, number: int) -> None:
        bounds = self._bounds
        at = bisect_right(bounds, number)
        if at % 2:
            return
        low = at - 1 if at and bounds[at - 1] == number else at
        high = at + 1 if at < len(bounds) and bounds[at] == number + 1 else at
        bounds[low:high] = [number, number + 1][at - low : 2 - (high - at)]
        if len(bounds) > 2 * MAX_RANGES:
            gap = min(range(1, len(bounds) - 1, 2), key=lambda i: bounds[i + 1] - bounds[i])
            del bounds[gap : gap + 2]
            self.exact = False

    def __str__(self) -> str:
        pairs = zip(self._bounds[::2], self._bounds[1::2], strict=True)
        return ", ".join(wording.span(start, stop - 1) for start, stop in pairs)


class Texts:
    """The first MAX_TEXTS different texts, in order."""

    def __init__(self) -> None:
        self.exact = True
        self.kept: list[str] = []

    def add(self, text: str) -> None:
        if text in self.kept:
            return
        if len(self.kept) < MAX_TEXTS:
            self.kept.append(text)
        else:
            self.exact = False


class Members:
    """The steps, ranks, API names, dtypes and shapes among a row's outputs."""

    def __init__(self) -> None:
        self.steps, self.ranks = Ranges(), Ranges()
        self.names, self.dtypes, self.shapes = Texts(), Texts(), Texts()

    def add(self, output: DetailRow) -> None:
        self.steps.add(output.step)
        if output.rank is not None:
            self.ranks.add(output.rank)
        self.names.add(output.name)
        self.dtypes.add(output.dtype)
        self.shapes.add(output.shape)


@dataclass
class Group:
    """The outputs that share a verdict, an operator, a module and a source line."""

    worst: DetailRow
    count: int = 0
    members: Members = field(default_factory=Members)
    largest: float | None = None  # Of all its outputs, as far as their rows tell.
    non_finite: int | None = None


@dataclass
class OperatorDigest:
    """One operator's count of outputs, and the worst of them by step."""

    outputs: list[int] = field(default_factory=lambda: [0, 0, 0, 0])  # By severity.
    series: Series = field(default_factory=dict)


class Digest:
    """The worst verdicts by operator, rank and step, and the groups of the page's table."""

    def __init__(self) -> None:
        self.operators: dict[str, OperatorDigest] = {}
        self.ranks: dict[int | None, Series] = defaultdict(dict)
        self.groups: dict[tuple[int, str, str, str], Group] = {}
        self.ungrouped = [0, 0, 0, 0]  # Outputs for which the table had no room, by severity.
        self.steps = range(0)  # From the first to the last.
        self._shift = 0
        self._room = list(MAX_GROUPS)

    @property
    def steps_per_bin(self) -> int:
        return 1 << self._shift

    @property
    def bins(self) -> range:
        return range(self.steps.start >> self._shift, ((self.steps.stop - 1) >> self._shift) + 1)

    def steps_in(self, index: int) -> tuple[int, int]:
        first, last = index << self._shift, ((index + 1) << self._shift) - 1
        return max(first, self.steps.start), min(last, self.steps.stop - 1)

    def outputs(self, severity: int) -> int:
        return sum(operator.outputs[severity] for operator in self.operators.values())

    def add(self, outputs: Iterable[DetailRow]) -> None:
        for output in outputs:
            of_rank = self.ranks[output.rank]
            if output.step not in self.steps:
                self._widen(output.step)
            operator = self.operators.get(output.operator) or self._admit(output.operator)
            operator.outputs[output.severity] += 1
            index, worst = output.step >> self._shift, (output.severity, output.ratio)
            has_dot = output.ratio >= 0 or output.severity >= WARNING
            if has_dot and worst > operator.series.get(index, NOTHING):
                operator.series[index] = worst
            if (has_dot or output.severity == PASS) and worst > of_rank.get(index, NOTHING):
                of_rank[index] = worst
            self._group(output, first_of_kind=operator.outputs[output.severity] == 1)

    def _admit(self, name: str) -> OperatorDigest:
        full = len(self.operators) >= MAX_OPERATORS
        return self.operators.setdefault(OTHER_OPERATORS if full else name, OperatorDigest())

    def _group(self, output: DetailRow, first_of_kind: bool) -> None:
        key = (output.severity, output.operator, output.module, output.source)
        if not (group := self.groups.get(key)):
            # One operator that fails everywhere must not hide the next.
            if self._room[output.severity] <= 0 and not first_of_kind:
                self.ungrouped[output.severity] += 1
                return
            self._room[output.severity] -= 1
            group = self.groups[key] = Group(output)
        group.count += 1
        group.members.add(output)
        if output.largest is not None and output.largest >= (group.largest or 0):
            group.largest = output.largest
        if output.non_finite is not None:
            group.non_finite = (group.non_finite or 0) + output.non_finite
        if output.ratio > group.worst.ratio:
            group.worst = output

    def _widen(self, step: int) -> None:
        steps = self.steps or range(step, step + 1)
        self.steps = range(min(steps.start, step), max(steps.stop, step + 1))
        before = self._shift
        while self.bins.stop - self.bins.start > MAX_STEP_BINS:
            self._shift += 1
        if shift := self._shift - before:
            for series in (*self.ranks.values(), *(o.series for o in self.operators.values())):
                coarser = merged([series], shift)
                series.clear()
                series.update(coarser)


def merged(many: Iterable[Series], shift: int = 0) -> Series:
    """Return the worst of each bin, with bins 2**shift times as wide."""
    result: Series = {}
    for series in many:
        for index, worst in series.items():
            if worst > result.get(index >> shift, NOTHING):
                result[index >> shift] = worst
    return result
