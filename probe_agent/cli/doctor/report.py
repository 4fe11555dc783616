"""What the doctor's exercises recorded, and what it makes of that: its lines, and `--report`."""

import getpass
import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from probe_proto.command_line import Exit
from probe_proto.errors import UsageError

FORMAT = 1
# Free text comes from the device and the server, whose failures may name these.
_PRIVATE = {
    "<path>": r"(?<![\w)\]])(?:~|\.\.?)?/[^\s'\"]+|\b[\w.-]+(?:/[\w.-]+){2,}",
    "<address>": r"\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?|\b0x[0-9a-fA-F]{6,}\b"
    r"|(?<![\w:])(?=[0-9a-fA-F:]*::|(?:[0-9a-fA-F]+:){5})[0-9a-fA-F:]{3,}(?![\w:])",
}


class Outcome(str, Enum):
    """The way in which a run of an exercise ended."""

    RAN = "ran"
    FORWARD_ONLY = "forward_only"  # This build of torch_npu has no derivative for it.
    ABSENT = "absent"  # This build of torch_npu lacks the operator.
    UNSUPPORTED = "unsupported"  # The device refused it, and went on working.
    FAILED = "failed"
    UNSEEN = "unseen"  # It ran, but none of its kernels reached the agent.
    NOT_REACHED = "not_reached"


@dataclass
class Run:
    """One exercise in one dtype. Its place in the record is the step of its calls."""

    exercise: str
    dtype: str
    fused: bool
    outcome: Outcome = Outcome.NOT_REACHED
    cause: str = ""


@dataclass
class Device:
    """The device that the exercises ran on, and its switches of precision."""

    type: str
    chip: str
    switches: dict[str, str]
    versions: dict[str, str] = field(default_factory=dict)  # Of CANN and the driver.


@dataclass
class Record:
    """All that the exercises saw, as their process hands it to the doctor."""

    device: Device | None = None
    runs: list[Run] = field(default_factory=list)
    schemas: dict[str, str] = field(default_factory=dict)  # By operator, as they are registered.
    problem: str = ""  # Why nothing could run.

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Record":
        """Return an empty record if the process ended before it wrote one."""
        try:
            values = json.loads(path.read_text())
        except (OSError, ValueError):
            return cls()
        device = values["device"] and Device(**values["device"])
        runs = [Run(**{**run, "outcome": Outcome(run["outcome"])}) for run in values["runs"]]
        return cls(device, runs, values["schemas"], values["problem"])


class Line(NamedTuple):
    """One line of the doctor's output."""

    state: str  # ok, note, warning, FAULT or PROBLEM
    text: str


def say(state: str, text: str) -> None:
    print(f"{state:<8} {text}", flush=True)


def answer(record: Record, feedback: Mapping[str, Any]) -> tuple[list[Line], Exit]:
    """Return the lines, the answer last, and the status. `feedback` is the sidecar's outcome."""
    lines = [*_exercises(record.runs), *_skips(feedback)]
    incomplete = any(line.state == "PROBLEM" for line in lines)
    for state, key in ("warning", "warnings"), ("FAULT", "errors"):
        lines += [Line(state, f"{name}: {text}") for name, text in sorted(feedback[key].items())]
    counts = feedback["counts"]
    totals = "check: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if left := sum(run.outcome not in (Outcome.RAN, Outcome.FORWARD_ONLY) for run in record.runs):
        totals += f"; {left} of the {len(record.runs)} exercises were not checked"
    if counts["error"]:
        last = Line("FAULT", f"{totals}. The way works, and this device has the faults above")
        return [*lines, last], Exit.FAULT
    if incomplete or not feedback["complete"] or not counts["pass"]:
        where = "the lines above" if incomplete else "the server's output"
        last = Line("PROBLEM", f"{totals}, and it is incomplete; see {where}")
        return [*lines, last], Exit.INCOMPLETE
    return [*lines, Line("ok", totals)], Exit.NO_FAULT


def device_lines(device: Device) -> Iterator[Line]:
    facts = [device.chip] if device.chip else []
    if device.type == "npu":
        facts.append(f"CANN {device.versions.get('cann', 'of unknown version')}")
    if driver := device.versions.get("driver"):
        facts.append(f"driver {driver}")
    facts += [f"{name}={value}" for name, value in device.switches.items()]
    yield Line("ok", f"device: {device.type} ({', '.join(facts)})")
    if device.type == "cpu":
        yield Line("note", "no accelerator was found, so the CPU's kernels are checked")


def _exercises(runs: Sequence[Run]) -> Iterator[Line]:
    """Yield a line for each exercise that did not simply run.

    What a device lacks, no job can call. But every device has the general layers.
    """
    worked = {run.exercise for run in runs if run.outcome is not Outcome.UNSUPPORTED}
    alike: dict[tuple[str, Outcome], list[Run]] = defaultdict(list)
    for run in runs:
        alike[run.exercise, run.outcome].append(run)
    for (name, outcome), (first, *others) in alike.items():
        what = f"{name} in {', '.join(run.dtype for run in (first, *others))}"
        if outcome is Outcome.ABSENT:
            yield Line("note", f"this build of torch_npu has no {name.split()[0]}")
        elif outcome is Outcome.FORWARD_ONLY:
            yield Line("note", f"this build of torch_npu has no backward for {name}")
        elif outcome is Outcome.UNSUPPORTED:
            state = "note" if first.fused or name in worked else "PROBLEM"
            yield Line(state, f"the device cannot run {what}: {first.cause}")
        elif outcome is Outcome.FAILED:
            yield Line("PROBLEM", f"{what} failed: {first.cause}")
        elif outcome is Outcome.UNSEEN:
            yield Line("PROBLEM", f"{what} ran, but the agent saw no kernel of its {first.cause}")
    if unreached := sum(run.outcome is Outcome.NOT_REACHED for run in runs):
        yield Line("PROBLEM", f"{unreached} exercises were not reached after that failure")


def _skips(feedback: Mapping[str, Any]) -> Iterator[Line]:
    skipped = (entry for entry in feedback["verdicts"] if entry["status"] == "SKIP")
    reasons = sorted({(entry["operator"], entry["message"]) for entry in skipped})
    for operator, reason in reasons:
        yield Line("PROBLEM", f"{operator} was skipped: {reason}")
    if feedback["counts"]["skip"] and not reasons:
        yield Line(
            "PROBLEM",
            "calls were skipped, and this server does not say which; see its details file, or "
            "install this release on it",
        )


@dataclass
class Report:
    """The doctor fills it as it goes, so a run that stops early has one too."""

    versions: dict[str, str] = field(default_factory=dict)
    stage: str = "versions"  # The last that was begun.
    server: str = ""  # Its name, to be kept out of the file. Empty for the doctor's own.
    unit: str = "kernel"
    record: Record = field(default_factory=Record)
    feedback: Mapping[str, Any] = field(default_factory=dict)

    def write(self, path: Path, status: int) -> None:
        write_json(path, self._contents(status))

    def _contents(self, status: int) -> dict[str, Any]:
        record, device, feedback = self.record, self.record.device, self.feedback
        exercises = [
            {
                "exercise": run.exercise,
                "dtype": run.dtype,
                "outcome": run.outcome.value,
                "cause": self._public(run.cause),
                "verdicts": self._verdicts(step),
            }
            for step, run in enumerate(record.runs)
        ]
        return {
            "format": FORMAT,
            "exit_status": status,
            "stage": self.stage,
            "problem": self._public(record.problem),
            "versions": {**self.versions, **(device.versions if device else {})},
            "machine": platform.machine(),
            "own_server": not self.server,
            "unit": self.unit,
            "device": device and device.type,
            "chip": device and device.chip,
            "switches": device.switches if device else {},
            "counts": feedback.get("counts"),
            "complete": feedback.get("complete", False),
            **{
                key: {n: self._public(text) for n, text in sorted(feedback.get(key, {}).items())}
                for key in ("errors", "warnings")
            },
            "exercises": exercises,
            "schemas": dict(sorted(record.schemas.items())),
        }

    def _verdicts(self, step: int) -> list[dict[str, Any]]:
        keys = ("operator", "output", "dtype", "status", "error_to_allowed", "calls")
        entries = [entry for entry in self.feedback.get("verdicts", ()) if entry["step"] == step]
        return [
            {**{key: entry[key] for key in keys}, "message": self._public(entry["message"])}
            for entry in sorted(entries, key=lambda entry: (entry["operator"], entry["output"]))
        ]

    def _public(self, text: str) -> str:
        return public(text, [self.server])


def public(text: str, hosts: Iterable[str]) -> str:
    """Return it without paths, addresses, or the names of the user, this host and `hosts`."""
    for replacement, pattern in _PRIVATE.items():
        text = re.sub(pattern, replacement, text)
    names = {*hosts, platform.node(), platform.node().partition(".")[0]}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
    return text


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    try:
        path.write_text(json.dumps(contents, indent=1) + "\n")
    except OSError as error:
        raise UsageError(
            f"--report: cannot write {path}: {error.strerror}; choose another place"
        ) from None


def require_writable(name: str) -> Path:
    """Find out before the run, and leave an earlier report as it is."""
    path = Path(name).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(
            f"--report: cannot write {path}; name a file in a folder that you can write"
        )
    return path
