"""What the command and its workers say to each other, as lines of JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from probe_server.dumps.names import operator_of
from probe_server.verdict.outcome import Row, skipped

RECORDED = "recorded"


@dataclass(frozen=True)
class Setup:
    """What holds for all of a worker's tasks."""

    tensor_folder: str
    device: str  # `npu:0`, `cpu`, or a number on whichever accelerator there is.
    folder: str  # For reproducers.
    stamp: str
    rank: int = 0
    step: int = 0
    jit_compile: bool = False
    ours: bool = False  # Whether our own dump wrote it, whose backward entries cover whole calls.
    inputs_after: bool = False  # Whether inputs may have been recorded after their call.
    standard: str = "probe"
    error_data: str = ""  # The folder for `-save_error_data`.
    framework: str = ""


@dataclass(frozen=True)
class Task:
    """One API call, with the JSON of its entries."""

    name: str  # `Functional.linear.0`
    forward: Any
    backward: Any = None

    @property
    def operator(self) -> str:
        return operator_of(self.name)

    @property
    def directions(self) -> tuple[bool, ...]:
        """For each answer that is due, whether it is the backward's."""
        return (False,) if self.backward is None else (False, True)


@dataclass
class Part:
    """The verdict on the outputs from one origin: a device such as `npu:0`, or `RECORDED`."""

    origin: str
    rows: list[Row]
    # For `overflow-check`.
    made: Literal["", "inf", "nan"] = ""  # The worst that is not finite in the outputs.
    given: Literal["", "constant", "tensor"] = ""  # What is not finite among the arguments.


@dataclass
class Answer:
    """One direction of a task. With no parts, the call computes nothing."""

    backward: bool
    parts: list[Part] = field(default_factory=list)
    # Why one of the two origins has no part, although the other has.
    not_replayed: str = ""
    not_recorded: str = ""

    @property
    def rows(self) -> list[Row]:
        return [row for part in self.parts for row in part.rows]

    @classmethod
    def skipped(cls, backward: bool, reason: str) -> Answer:
        return cls(backward, [Part("", skipped(reason))])
