"""What the doctor's exercises saw, as their process hands it to the doctor."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path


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
    def load(cls, path: Path) -> Record:
        """Return an empty record if the process ended before it wrote one."""
        try:
            values = json.loads(path.read_text())
        except (OSError, ValueError):
            return cls()
        device = values["device"] and Device(**values["device"])
        runs = [Run(**{**run, "outcome": Outcome(run["outcome"])}) for run in values["runs"]]
        return cls(device, runs, values["schemas"], values["problem"])
