"""The tasks that a dump's entries become, and the answers that workers give to them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from probe_proto.call import MINDSPORE
from probe_proto.errors import UsageError
from probe_server.dumps import call_sites
from probe_server.dumps.dump import Dump, parse_entry
from probe_server.dumps.elements import BadEntry
from probe_server.dumps.names import operator_of, parse_name
from probe_server.replay.skip_reasons import failed
from probe_server.report.api_filter import ApiFilter
from probe_server.verdict.outcome import Row, skipped

_REPLAYED = {
    "pytorch": ("Functional", "Tensor", "Torch", "VF", "Aten", "NPU"),
    MINDSPORE: ("Functional", "Tensor", "Mint", "MintFunctional", "Primitive"),
}
# What `-f` compares. All else describes values, or where the call was made.
_SIGNATURE = ("type", "dtype", "shape", "strides", "requires_grad", "value", "format")
RECORDED = "recorded"
# Running these APIs would show nothing, or could not be done from what a dump holds.
_IDLE_APIS = re.compile(
    r"(new_)?empty\w*|new|as_strided_?|resize\w*|set_|item|tolist|numpy|cpu|cuda|npu|pin_memory"
    r"|detach_?|requires_grad_|retain_grad|backward|register_\w+|record_stream|share_memory_"
    r"|size|dim|ndimension|numel|nelement|stride|element_size|data_ptr|storage\w*|get_device"
    r"|is_(?!close)\w+|has_names|tensor|as_tensor|asarray|from_numpy|new_tensor|result_type"
    r"|__(bool|nonzero|int|float|complex|index|len|hash|iter|repr|format|array|deepcopy)__"
)
# These are views whatever their input, so only a backward can make them worth running.
_VIEW_APIS = re.compile(
    r"(Tensor|Torch)\.(t|transpose|permute|view|view_as|(un)?squeeze|expand|expand_as|chunk|split"
    r"|unbind|narrow|select)_?"
)
# In lower case, and without underscores.
_IDLE_IN_MINDSPORE = re.compile(
    r"(tensor|dyn)?shape|size|rank|dtype|numel|nelement|ndimension|item|is(tensor|complex|signed)"
    r"|reshape|view|flatten|(un)?squeeze|expand(dims|as)?|t|transpose|permute|swapaxes|(new)?empty"
    r"|emptylike|depend|identity|stopgradient|partial"
)


@dataclass(frozen=True)
class Setup:
    """The settings that hold for all of a worker's tasks."""

    tensor_folder: str
    folder: str  # For results and reproducers.
    stamp: str
    rank: int
    step: int
    jit_compile: bool
    framework: str
    ours: bool  # Whether our own dump wrote it, whose backward entries cover whole calls.
    inputs_after: bool  # Whether inputs may have been recorded after their call.
    device: str = ""  # `npu:0`, `cpu`, or a number on whichever accelerator there is.
    standard: str = "probe"
    error_data: str = ""  # The folder for `-save_error_data`.

    @classmethod
    def of(cls, dump: Dump, folder: Path, stamp: str, jit_compile: bool) -> Setup:
        """Take the rank and the step from the dump's file, or else from its folders."""
        rank, step = (dump.header.get(key) for key in ("rank", "step"))
        return cls(
            str(dump.tensor_folder),
            str(folder),
            stamp,
            rank if type(rank) is int else dump.rank or 0,
            step if type(step) is int else dump.step or 0,
            jit_compile,
            dump.framework,
            dump.is_ours,
            # The releases that do not name their framework are those before 1.2.1.
            inputs_after="framework" not in dump.header,
        )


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
class TaskAnswer:
    """The verdicts on one direction of a task. With no parts, the call computes nothing."""

    backward: bool
    parts: list[Part] = field(default_factory=list)
    # Why one of the two origins has no part, although the other has.
    not_replayed: str = ""
    not_recorded: str = ""

    @property
    def rows(self) -> list[Row]:
        return [row for part in self.parts for row in part.rows]

    @classmethod
    def skipped(cls, backward: bool, reason: str) -> TaskAnswer:
        return cls(backward, [Part("", skipped(reason))])


@dataclass
class Plan:
    """The work of one check: what is run, and what is accounted for without running."""

    places: Places
    remarks: list[str]
    tasks: list[Task] = field(default_factory=list)
    # The calls that are not run: a name, and an answer for each of its directions.
    skips: list[tuple[str, list[TaskAnswer]]] = field(default_factory=list)
    filtered: int = 0
    repeats: int = 0

    def skip(self, call: str, directions: Collection[bool], reason: str) -> None:
        self.skips.append((call, [TaskAnswer.skipped(each, reason) for each in directions]))


def make_plan(dump: Dump, chosen: ApiFilter, drop_repeats: bool, done: Collection[str]) -> Plan:
    """Plan the check of a dump, without the calls that an earlier run has `done`."""
    if (replayed := _REPLAYED.get(dump.framework)) is None:
        raise UsageError(
            f"{dump.path} is a dump of {dump.framework}, and only PyTorch's and MindSpore's can be "
            "checked; compare it with `probe compare`"
        )
    places, seen = Places(dump), set[bytes]()
    plan = Plan(places, [*places.problems])
    for text, content in dump.data.items():
        if (name := parse_name(text)) is None:
            if text not in done:
                plan.skip(text, [False], failed("it is not the name of a call"))
            continue
        if name.is_module:
            continue
        backward = name.direction == "backward"
        if backward and f"{name.call}.forward" in dump.data:
            continue
        partner = None if backward else dump.data.get(f"{name.call}.backward")
        calls = 1 + (partner is not None)
        if not chosen.admits(name.call, name.operator):
            plan.filtered += calls
        elif drop_repeats and not _is_first(name.operator, content, partner, seen):
            plan.repeats += calls
        elif name.call in done:
            continue
        elif name.kind not in replayed or backward:
            plan.skip(name.call, (backward, True)[:calls], _why_not(name.kind, replayed))
        elif _computes_nothing(task := Task(name.call, content, partner), dump.framework):
            plan.skips.append((name.call, list(map(TaskAnswer, task.directions))))
        else:
            plan.tasks.append(task)
    if dump.level == "L0":
        plan.remarks.append("modules cannot be run again; dump at the level L1 or mix")
    elif dump.framework == MINDSPORE and dump.task == "statistics":
        plan.remarks.append(
            "MindSpore's calls are not run again, so statistics can show a fault but pass no "
            "call; dump with the task `tensor`"
        )
    return plan


def _computes_nothing(task: Task, framework: str) -> bool:
    """Tell it from the API's name. A damaged entry is left to a worker, which gives the reason."""
    if framework == MINDSPORE:
        bare = task.operator.rpartition(".")[2].lower()
        idle = bare == "__bool__" or _IDLE_IN_MINDSPORE.fullmatch(bare.replace("_", ""))
    else:
        view = task.backward is None and _VIEW_APIS.fullmatch(task.operator)
        idle = view or _IDLE_APIS.fullmatch(task.operator.partition(".")[2])
    try:
        return bool(idle and parse_entry(task.name, task.forward))
    except (BadEntry, RecursionError):
        return False


def _why_not(kind: str, replayed: Collection[str]) -> str:
    if kind in replayed:
        return "the dump lacks the forward of this backward"
    if kind == "Distributed":
        return "a distributed call needs its peers, so it is not run again"
    if kind == "Jit":
        return "compiled code is not checked"
    return "calls of this kind are not run again"


def _is_first(operator: str, content: Any, partner: Any, seen: set[bytes]) -> bool:
    def outline(value: Any) -> Any:
        if isinstance(value, list):
            return [outline(item) for item in value]
        if not isinstance(value, dict):
            return value
        keys = _SIGNATURE if isinstance(value.get("type"), str) else value
        return {key: outline(value[key]) for key in keys if key in value}

    try:
        parts = [outline(content.get(key)) for key in ("input_args", "input_kwargs", "output")]
        text = json.dumps([operator, partner is None, parts])
    except (AttributeError, RecursionError):  # A bad entry, which is to get its SKIP.
        return True
    known = len(seen)
    seen.add(hashlib.sha256(text.encode()).digest()[:16])
    return len(seen) > known


class Places:
    """The module and source line of each call. The files that give them are optional."""

    def __init__(self, dump: Dump) -> None:
        self.problems: list[str] = []
        self._dump = dump
        self._stacks: dict[str, list[str]] = {}
        self._parents: dict[str, str] = {}
        if dump.is_ours:  # Our own entries say it themselves.
            return
        try:
            if (path := dump.path.with_name(call_sites.STACK_FILE)).exists():
                self._stacks = call_sites.read_stacks(path)
            if (path := dump.path.with_name(call_sites.CONSTRUCT_FILE)).exists():
                self._parents = call_sites.read_parents(path)
        except UsageError as error:
            self.problems.append(f"going on without modules or source lines: {error}")

    def of(self, call: str) -> tuple[str, str]:
        entry = self._dump.data.get(key := f"{call}.forward")
        if isinstance(entry, dict) and isinstance(context := entry.get("context"), dict):
            return str(context.get("module", "")), str(context.get("source", ""))
        parent = parse_name(self._parents.get(key, ""))
        module = parent.api.rpartition(".")[0] or parent.api if parent else ""
        return module, call_sites.source_line(self._stacks.get(key, ()))
