"""What a check says of a call. It needs no torch, so the process that reports does not load it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypedDict

from probe_server.replay.skip_reasons import CpuFallback, is_failure

# It marks the message of a warning that is only of a device's habit.
HABIT = "a documented habit: "


class Status(str, Enum):
    """A verdict, from best to worst, in msprobe's words."""

    PASS = "pass"
    SKIP = "SKIP"
    WARNING = "warning"
    ERROR = "error"

    @property
    def severity(self) -> int:
        return _BY_SEVERITY.index(self)

    @property
    def is_fault(self) -> bool:
        return self in (Status.WARNING, Status.ERROR)


_BY_SEVERITY = tuple(Status)


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=_BY_SEVERITY.index)


class Metrics(NamedTuple):
    """msprobe's figures for one output, in the order of its columns."""

    cosine: float = 1.0
    max_error: float = 0.0
    within_hundredth: float = 1.0
    within_thousandth: float = 1.0
    within_ten_thousandth: float = 1.0
    unequal: float = 0.0
    balance: float = 0.0
    rmse: float = 0.0
    small_values_off: float = 0.0
    max_relative: float = 0.0
    mean_relative: float = 0.0
    non_finite_failing: float = 0.0
    relative_failing: float = 0.0
    absolute_failing: float = 0.0
    max_ulp: float = 0.0
    mean_ulp: float = 0.0
    ulp_failing: float = 0.0


@dataclass
class ThreeWay:
    """An output judged by msprobe's comparison with a second device."""

    status: Status
    standard: str = ""
    cells: dict[str, float | str] = field(default_factory=dict)  # By column header.
    message: str = ""


class Insight(TypedDict, total=False):
    """The facts about a call beyond its verdict."""

    case: list[str]  # Its inputs' dtypes, shapes and layout.
    diagnosis: str  # Empty if the reference supports none. Absent if none was sought.
    map: dict[str, Any]
    reproducer: str  # A script's path in the job's folder.
    no_reproducer: str
    unsaved: str  # Why `--save-error-data` did not keep it.
    chip: str  # On an NPU. Empty if the call does not name it.
    switches: dict[str, str]
    seeded: str  # Of a rerun on random inputs: a digest of all that picks its kernel.
    inputs: str  # Of any other call: a digest of that and of its arguments' values.


class Contents(NamedTuple):
    """What a floating tensor holds. A broadcast element counts once."""

    dtype: str
    size: int
    largest: float  # Among the finite magnitudes.
    nans: int = 0
    above: int = 0  # Infinities of each sign.
    below: int = 0
    requires_grad: bool = False
    on_host: bool = True
    written: bool = False  # It is an input that the call also writes.

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.above or self.below)


@dataclass
class CallValues:
    """What a call read and gave, for following a bad value from call to call."""

    inputs: list[Contents]
    outputs: list[Contents]  # Empty if the call's rows show that all are finite.
    constant: float | None = None  # A NaN or an infinity among its scalar arguments.


@dataclass
class Row:
    """The verdict on one output."""

    status: Status
    message: str = ""
    bench_dtype: str = ""
    device_dtype: str = ""
    shape: str = ""
    metrics: Metrics | None = None
    error_to_allowed: float | None = None
    three_way: ThreeWay | None = None
    insight: Insight | None = None  # On a call's first row.
    checked: float = 1.0  # The share of its elements. Below 1, `message` says so.
    habit: str = ""  # The documented habit of the device that it is a warning of.
    within_cann_bar: bool = False  # Whether it fails, on an NPU, but meets CANN's published bar.
    # On a call's first row. Where a replay ran is no part of the verdict.
    cpu_fallbacks: list[CpuFallback] = field(default_factory=list, compare=False)
    device: str = field(default="", compare=False)  # Of the call, as "npu:0". On its first row.
    rerun: bool = False  # As in the call. On its first row.
    may_be_a_kernels: bool = False  # A gradient check's error, which a wrong kernel would give too.
    largest: float | None = None  # Among the output's finite magnitudes.
    non_finite: int | None = None
    overflowed: float | None = None  # The reference's value, where that is beyond the dtype.
    values: CallValues | None = field(default=None, compare=False)  # On a call's first row.

    @property
    def failed(self) -> bool:
        """Whether we failed to judge it, and did not skip it on purpose."""
        return is_failure(self.message)


@dataclass(frozen=True)
class Method:
    """The server's settings for judging."""

    standard: str = "probe"
    three_way: bool = False
    device: str = "cpu"
    call_seconds: float = 60  # After this long, no further block of a large call is begun.


def skipped(reason: str) -> list[Row]:
    return [Row(Status.SKIP, reason)]
