"""summary.json as the page needs it: typed, and with its text safe to show."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_proto.files import read_text
from probe_server.report.answer import Answer
from probe_server.report.chips import described, remarks
from probe_server.report.ledger import SUMMARY_FORMAT
from probe_server.report.tables import printable

FILE = "summary.json"
_COUNTS = ("pass", "warning", "error", "skip", "not_sampled", "not_computing", "lost")
MAX_CASES = 64
MAX_MODULES = 20
_MAX_MAP_SIDE = 32


@dataclass(frozen=True)
class Case:
    dtypes: str
    shapes: str
    layout: str
    passed: int
    failed: int
    outputs: list[str]  # The shapes that such a call gives.
    module_patterns: list[str]


@dataclass(frozen=True)
class Map:
    shape: list[int]
    cells: list[list[float]]


@dataclass(frozen=True)
class Finding:
    operator: str
    status: str
    count: int
    checked: int
    ranks: list[int]
    first_step: int
    module: str
    source: str
    api: str
    message: str
    diagnosis: str
    modules: list[str]
    cases: list[Case]
    map: Map | None
    reproducer: str
    no_reproducer: str
    remarks: list[str] = field(default_factory=list)
    repeat: int = 1
    accepted: bool = False

    @property
    def badge(self) -> str:
        return "accepted" if self.accepted else self.status


@dataclass(frozen=True)
class Start:
    rank: int
    framework: str
    steps: list[tuple[int, int]]


@dataclass(frozen=True)
class Summary:
    job: str
    stamp: str
    counts: dict[str, int]
    reasons: dict[str, dict[str, int]]
    findings: list[Finding]
    starts: list[Start]
    answer: Answer
    outputs: int = 0
    partly_checked: int = 0
    chips: list[str] = field(default_factory=list)


def load(folder: Path) -> Summary:
    path = folder / FILE
    if not path.is_file():
        raise UsageError(f"{path} is missing; give a folder that a check wrote its results in")
    text = read_text(path)
    try:
        values = json.loads(text)
        if values["format"] == SUMMARY_FORMAT:
            return parse(values)
        why = f"its format is {printable(repr(values['format']))[:20]}, not {SUMMARY_FORMAT}"
    except KeyError as error:
        why = f"it lacks the key {error}"
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        why = str(error)
    raise UsageError(f"{path} is not a summary that this npu-probe wrote: {why}; restore it")


def parse(values: Mapping[str, Any]) -> Summary:
    return Summary(
        job=_text(values.get("job")),
        stamp=_text(values.get("stamp")),
        counts={name: int(values["counts"].get(name, 0)) for name in _COUNTS},
        reasons={
            name: {_text(reason): int(calls) for reason, calls in reasons.items()}
            for name, reasons in values.get("reasons", {}).items()
        },
        findings=[_finding(finding) for finding in values["findings"]],
        starts=[_start(start) for start in values.get("ranks", [])],
        answer=Answer.from_summary(values),
        outputs=int(values.get("outputs", 0)),
        partly_checked=sum(map(int, values.get("partly_checked", {}).values())),
        chips=[described(chip) for chip in values.get("chips", [])],
    )


def _finding(values: Mapping[str, Any]) -> Finding:
    texts = ("module", "source", "api", "message", "diagnosis", "reproducer", "no_reproducer")
    return Finding(
        operator=_text(values["operator"]),
        status="error" if values["status"] == "error" else "warning",
        count=int(values["count"]),
        checked=int(values.get("checked") or 0),
        ranks=[int(rank) for rank in values.get("ranks") or []],
        first_step=int(values.get("first_step") or 0),
        modules=[_text(name) for name in (values.get("modules") or [])[:MAX_MODULES] if name],
        cases=[_case(case) for case in (values.get("cases") or [])[:MAX_CASES]],
        map=_map(values["map"]) if values.get("map") else None,
        remarks=remarks(values),
        repeat=int(values.get("repeat") or 1),
        accepted=bool(values.get("accepted")),
        **{key: _text(values.get(key)) for key in texts},
    )


def _case(values: Mapping[str, Any]) -> Case:
    dtypes, shapes, layout = (_text(values.get(key)) for key in ("dtypes", "shapes", "layout"))
    lists = (list(map(_text, values.get(key) or [])) for key in ("outputs", "module_patterns"))
    return Case(dtypes, shapes, layout, int(values["pass"]), int(values["fail"]), *lists)


def _map(values: Mapping[str, Any]) -> Map | None:
    rows = values["cells"][:_MAX_MAP_SIDE]
    cells = [[float(share) for share in row[:_MAX_MAP_SIDE]] for row in rows]
    return Map([int(size) for size in values["shape"]], cells) if cells and cells[0] else None


def _start(values: Mapping[str, Any]) -> Start:
    steps = [(int(first), int(last)) for first, last in values.get("steps_sampled", [])]
    return Start(int(values["rank"]), _text(values.get("framework")), steps)


def _text(value: object) -> str:
    return "" if value is None else printable(str(value))
