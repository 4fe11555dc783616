"""A job's results at one moment, as summary.json holds them.

The ledger makes a `Summary`, and the file, the page and the terminal all read that one. It shares
nothing that the ledger goes on changing, so another thread may read it. The names of the fields
are the file's keys, and a default is for a key that an earlier release lacks.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from probe_proto import indices
from probe_proto.errors import UsageError
from probe_proto.files import read_text
from probe_server.report.answer import Answer, LeftOut
from probe_server.report.tables import printable
from probe_server.report.wording import named, several

SUMMARY_FILE = "summary.json"
_FORMAT = 1
_COUNTS = ("pass", "warning", "error", "skip", "not_sampled", "not_computing", "lost")
_MOST_REASONS = 5
_KEYS = {"passed": "pass", "failed": "fail"}  # No field can be called `pass`.


@dataclass(frozen=True)
class InputCase:
    """An operator's calls whose inputs have the same dtypes, shapes and layout."""

    passed: int
    failed: int
    dtypes: str = ""
    shapes: str = ""
    layout: str = ""
    outputs: list[str] = field(default_factory=list)  # The shapes that such a call gives.
    module_patterns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ErrorMap:
    """The share of wrong elements in each cell of a grid over one output."""

    shape: list[int]
    cells: list[list[float]]


@dataclass(frozen=True)
class Device:
    """Where a rank's calls ran."""

    rank: int
    host: str | None = None
    device: str | None = None


@dataclass(frozen=True)
class Failures:
    """All the errors of one operator, or all its warnings, with one of them as an example."""

    operator: str
    status: str
    count: int
    ranks: list[int] = field(default_factory=list)
    first_step: int = 0
    module: str = ""
    source: str = ""
    api: str = ""
    message: str = ""
    example_step: int = 0  # Later than `first_step` if the first failure was only a habit.


@dataclass(frozen=True)
class Finding(Failures):
    """An operator's worst failures, with what its other calls show about them."""

    diagnosis: str | None = None
    reproducer: str | None = None  # A script's path from `-o`.
    no_reproducer: str | None = None
    repeat: int = 1
    checked: int = 0
    modules: list[str] = field(default_factory=list)
    cases: list[InputCase] = field(default_factory=list)
    map: ErrorMap | None = None
    unsaved: dict[str, int] = field(default_factory=dict)
    habit: str | None = None
    habitual: int = 0
    within_cann_bar: int = 0
    accepted: bool = False
    warnings: Failures | None = None  # Of an operator that has errors too.
    blame: str = "undecided"  # Or "kernel" or "device".
    repeats: bool | None = None  # On the same inputs.
    blame_message: str = ""
    devices: list[Device] = field(default_factory=list)  # The first that were wrong.
    # Whether it is a collective's or a replica's. The fault may then lie on any rank, or between.
    across_ranks: bool = False

    @property
    def badge(self) -> str:
        return "accepted" if self.accepted else self.status

    def remarks(self) -> list[str]:
        """Return what holds for its calls beyond the example."""
        lines, total = [self.blame_message] if self.blame_message else [], self.count
        if (warnings := self.warnings) and warnings.count:
            total += warnings.count
            ranks = named("rank", indices.spans_of(warnings.ranks))
            lines.append(
                f"it also drew a warning in {several(warnings.count, 'call')}, on {ranks}, "
                f"from step {warnings.first_step}"
            )
        if 0 < self.habitual < total:
            lines.append(f"{self.habitual:,} of these calls only show a habit: {self.habit}")
        if within := self.within_cann_bar:
            failing = total - self.habitual
            lines.append(f"within CANN's published bar: {within:,} of the {failing:,} that fail")
        return [printable(line) for line in lines]


@dataclass(frozen=True)
class SuspectDevice(Device):
    """A device whose errors its peers do not share, and the evidence."""

    operators: list[str] = field(default_factory=list)
    errors: int = 0
    checked: int = 0
    peers_errors: int = 0
    peers_checked: int = 0
    repeats: bool | None = None
    message: str = ""
    # The counts above are of the job's calls. These are of calls on like inputs, which decide.
    trials: int = 0
    trials_wrong: int = 0
    peers_trials: int = 0
    peers_trials_wrong: int = 0


@dataclass(frozen=True)
class Magnitude:
    """The size of the numbers at one place in a step. probe.proto describes the fields."""

    phase: str
    module: str
    quantity: str
    value: float
    usual: float | None = None
    parameter: str = ""


@dataclass
class Event:
    """A NaN, an infinity or a spike, from where it began until it ended. The unknown is None."""

    kind: str
    step: int
    rank: int | None = None
    phase: str | None = None
    module: str | None = None
    operator: str | None = None
    source: str | None = None
    cause: str = "unknown"
    message: str = ""
    host: str | None = None
    ranks: list[int] = field(default_factory=list)  # All that it reached.
    began_on: list[int] = field(default_factory=list)  # Those that had it at the earliest place.
    last_step: int = 0
    value: float | None = None
    usual: float | None = None
    api: str | None = None
    after: str | None = None  # The calls between which an unseen value appeared.
    before: str | None = None
    command: str | None = None  # That captures the step, if that would tell more.
    detail: str = ""  # The part of `message` that rests on the first rank alone.
    order: list[float] = field(default_factory=list)  # Among a step's ranks, the least is first.
    trail_first: int | None = None  # The index of the first that is wrong.
    trail: list[Magnitude] = field(default_factory=list)

    @property
    def title(self) -> str:
        what = "A spike"
        if self.kind == "non_finite":
            seen = self.trail[self.trail_first :][:1] if self.trail_first is not None else []
            value = seen[0].value if seen else self.value or 0.0  # That may be what overflowed.
            what = "An infinity" if math.isinf(value) else "A NaN or infinity"
            what = "A NaN" if math.isnan(value) else what
        return f"{what} at step {self.step}"


@dataclass(frozen=True)
class RankWatch:
    """What the watch read on a rank. The lists are of one length, with None for what is lacking."""

    steps: list[int] = field(default_factory=list)
    loss: list[float | None] = field(default_factory=list)
    gradient_norm: list[float | None] = field(default_factory=list)
    output: list[float | None] = field(default_factory=list)
    watched: int = 0
    unwatched: dict[str, int] = field(default_factory=dict)  # Steps, by reason.
    partly: dict[str, int] = field(default_factory=dict)  # Likewise, among the watched.


@dataclass(frozen=True)
class Watch:
    """The watch on all ranks."""

    ranks: dict[str, RankWatch] = field(default_factory=dict)
    unlisted_events: list[int] | None = None  # The first and last step of those with no room.

    def lines(self) -> list[str]:
        """Say how many steps were watched, and why the others were not."""
        ranks = self.ranks.values()
        watched = sum(rank.watched for rank in ranks)
        unwatched, partly = Counter[str](), Counter[str]()
        for rank in ranks:
            unwatched.update(rank.unwatched)
            partly.update(rank.partly)
        if not (steps := watched + unwatched.total()):
            return []
        share = f"{watched:,} of {several(steps, 'step')}"
        share += " over all ranks" if len(ranks) > 1 else ""
        lines = [f"{share} {'was' if watched == 1 else 'were'} watched for NaNs and spikes."]
        for how, reasons in ("not watched", unwatched), ("watched in part", partly):
            for reason, count in reasons.most_common(_MOST_REASONS):
                lines.append(printable(f"{several(count, 'step')} {how}: {reason}"))
        if self.unlisted_events:
            first, last = min(self.unlisted_events), max(self.unlisted_events)
            lines.append(f"More events, from step {first} to step {last}, are not listed.")
        return lines


@dataclass(frozen=True)
class RankSteps:
    """The steps that one start of a rank sampled."""

    rank: int
    framework: str = ""
    steps_sampled: list[indices.Span] = field(default_factory=list)


@dataclass
class ChipUse:
    """A kind of NPU with one setting of its switches, and the calls that ran on it."""

    chip: str | None
    switches: dict[str, str]
    ranks: list[int] = field(default_factory=list)
    calls: int = 0

    def __str__(self) -> str:
        switches = ", ".join(f"{key}={value}" for key, value in self.switches.items())
        chip = self.chip or "an NPU that the calls do not name"
        return printable(f"{chip}, with {switches}" if switches else chip)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The whole of summary.json. Its `counts`, `coverage` and `gaps` are those of `answer`."""

    job: str = ""
    events: list[Event] = field(default_factory=list)  # The earliest first.
    answer: Answer
    bytes_received: int = 0
    outputs: int = 0  # Each has a row in a details file.
    findings: list[Finding]
    suspect_devices: list[SuspectDevice] = field(default_factory=list)
    reasons: dict[str, dict[str, int]] = field(default_factory=dict)
    partly_checked: dict[str, int] = field(default_factory=dict)
    checked_by_operator: dict[str, int] = field(default_factory=dict)
    gradient_checks: dict[str, dict[str, int]] = field(default_factory=dict)
    ranks: list[RankSteps] = field(default_factory=list)
    chips: list[ChipUse] = field(default_factory=list)
    stamp: str = ""  # In the names of the job's CSVs.
    offline: dict[str, Any] | None = None  # Where a dump's calls were judged.
    watch: Watch = field(default_factory=Watch)

    def __post_init__(self) -> None:
        title = event.title if (event := self.leading_event) else ""
        if title != self.answer.event:
            object.__setattr__(self, "answer", replace(self.answer, event=title))

    @property
    def leading_event(self) -> Event | None:
        """A job may recover from a spike, so the first NaN or infinity comes before any."""
        return min(self.events, key=lambda event: event.kind != "non_finite", default=None)

    def to_json(self) -> str:
        answer = self.answer
        values = {"format": _FORMAT, **vars(self), "answer": answer.entry()}
        values |= {"counts": answer.counts, "coverage": answer.coverage, "gaps": answer.gaps}
        if self.offline is None:
            del values["offline"]
        return json.dumps(values, indent=2, ensure_ascii=False, default=_keyed)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Summary":
        """Take up a parsed summary.json. The answer is decided again, as that may have none."""
        saved = values.get("answer", {})
        if (left_out := saved.get("left_out")) is None:  # An earlier release tells only of calls.
            calls = LeftOut.of_calls(values.get("reasons", {}), values.get("partly_checked", {}))
            left_out = vars(calls)
        answer = {
            "counts": {**dict.fromkeys(_COUNTS, 0), **values["counts"]},
            "errors": {f["operator"]: f["count"] for f in values["findings"] if _is_error(f)},
            "known_gaps": values.get("gaps", []),
            "coverage": values.get("coverage"),
            "left_out": left_out,
            "accept": saved.get("accept"),
            "absent_ranks": saved.get("absent_ranks"),
        }
        findings = [
            {**f, "status": "error" if _is_error(f) else "warning"} for f in values["findings"]
        ]
        summary: Summary = typed(cls, {**values, "answer": answer, "findings": findings})
        return summary

    @classmethod
    def load(cls, folder: Path) -> "Summary":
        """Read a folder's summary.json. Raises UsageError."""
        path = folder / SUMMARY_FILE
        if not path.is_file():
            raise UsageError(f"{path} is missing; give a folder that a check wrote its results in")
        text = read_text(path)
        try:
            values = json.loads(text)
            if values["format"] == _FORMAT:
                return cls.from_json(values)
            why = f"its format is {printable(repr(values['format']))[:20]}, not {_FORMAT}"
        except KeyError as error:
            why = f"it lacks the key {error}"
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            why = str(error)
        raise UsageError(f"{path} is not a summary that this npu-probe wrote: {why}; restore it")


def _is_error(finding: Mapping[str, Any]) -> bool:
    return bool(finding["status"] == "error")


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they are written as text."""
    if isinstance(value, list):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _keyed(record: object) -> dict[str, object]:
    if isinstance(record, Event | Magnitude | RankWatch):
        return {name: _strict(value) for name, value in vars(record).items()}
    return {_KEYS.get(name, name): value for name, value in vars(record).items()}


def typed(kind: Any, value: Any) -> Any:
    """Return a JSON value as the type `kind`, with its text safe to show."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else typed(inner[0], value)
    if origin is list or Ellipsis in inner:
        return origin(typed(inner[0], item) for item in value)
    if origin is tuple:
        return tuple(typed(*pair) for pair in zip(inner, value, strict=True))
    if origin is dict:
        return {typed(str, key): typed(inner[1], item) for key, item in value.items()}
    if kind is str:
        return "" if value is None else printable(str(value))
    if kind in (int, float, bool):
        return kind(value)
    if kind is Any:
        return value
    given = {}
    for part in fields(kind):
        key = _KEYS.get(part.name, part.name)
        if value.get(key) not in (None, {}) or part.default is part.default_factory is MISSING:
            given[part.name] = typed(part.type, value[key])
    return kind(**given)
