"""The `free_benchmark` task of config.json."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from probe_agent.dump import settings as dump_settings
from probe_agent.runtime import log
from probe_agent.runtime.call_filter import CallFilter
from probe_agent.runtime.folders import writable_folder
from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

MODES = ("improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu")
# The others give a result that is no better than the job's own.
_FIXING_MODES = ("improve_precision", "to_cpu")
_DIRECTION = re.compile(r"\.(forward|backward)$")


@dataclass(frozen=True)
class BenchmarkSettings:
    """What config.json asks of the free benchmark."""

    folder: Path
    ranks: Indices
    steps: Indices
    mode: str
    stage: str
    fixes: bool
    calls: CallFilter
    listed: tuple[str, ...]  # `list` as it was written.

    def names(self, call: str) -> bool:
        """Whether `scope` or `list` asks for a call such as `Functional.linear.0`.

        As in msprobe, this task's `scope` holds any number of single calls, and is no range.
        """
        return self.calls.names_outright((call, f"{call}.forward", f"{call}.backward"))

    def selects(self, call: str) -> bool:
        return not self.calls.restricts or self.names(call)


def read(root: config.Section, modes: Collection[str] = MODES) -> BenchmarkSettings:
    """Check the file's settings. `modes` are the perturbations that the framework has."""
    task = root.section("free_benchmark")
    for remark in (*root.remarks(), *task.remarks()):
        log.say(remark)
    mode = task.choice("pert_mode", modes, "improve_precision")
    stage = task.choice("fuzz_stage", ("forward", "backward"), "forward")
    fixes = task.choice("handler_type", ("check", "fix"), "check") == "fix"
    task.choice("fuzz_level", ("L1",), "L1")
    if task.choice("fuzz_device", ("npu", "cpu"), "npu") == "cpu" and mode != "to_cpu":
        raise UsageError(f"{task.where('fuzz_device')} is cpu; set pert_mode to to_cpu, or drop it")
    if fixes and (stage != "forward" or mode not in _FIXING_MODES):
        fixing = " or ".join(name for name in _FIXING_MODES if name in modes)
        raise UsageError(
            f"{task.where('handler_type')} is fix; set fuzz_stage to forward and pert_mode to "
            f"{fixing}, or use check"
        )
    scope = [_DIRECTION.sub("", name) for name in task.names("scope")]
    listed = task.names("list")
    if scope and listed:
        raise UsageError(f"{task.where('scope')} and list are both set; keep one")
    ranks, steps = root.indices("rank"), root.indices("step")
    folder = Path(writable_folder(dump_settings.folder(root), root.where("dump_path")))
    return BenchmarkSettings(
        folder, ranks, steps, mode, stage, fixes, CallFilter(scope, listed), listed
    )
