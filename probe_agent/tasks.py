"""The table of the tasks that config.json can ask for, and how each begins."""

import pkgutil
from enum import Enum
from typing import Any, NamedTuple

from probe_agent.dump import settings as dump_settings
from probe_agent.runtime import log
from probe_agent.runtime.lifecycle import Lifecycle
from probe_proto import config


class _Entry(NamedTuple):
    """Functions of this package, by name, so that only the job's own framework is imported."""

    read: str  # It checks the file, with no framework, and returns the task's settings.
    torch: str  # Each of these takes the settings, `launched` and `manual`.
    mindspore: str


class Task(Enum):
    """What the agent does with a job's calls."""

    ONLINE = _Entry(
        "settings:read", "pytorch.online.capture:Capture.begin", "mindspore.online:Capture"
    )
    DUMP = _Entry(
        "dump.settings:read",
        "pytorch.dump.capture:DumpCapture.begin",
        "mindspore.dump.capture:DumpCapture",
    )
    KERNEL_DUMP = _Entry(
        "mindspore.dump.kernel_files:read", "", "mindspore.dump.kernels:KernelDump"
    )
    FREE_BENCHMARK = _Entry(
        "free_benchmark.settings:read",
        "pytorch.free_benchmark.task:begin",
        "mindspore.free_benchmark.task:FreeBenchmark",
    )


def chosen(file: config.Section) -> Task:
    """Return the task that the file asks for. Raises UsageError."""
    is_tensor = file.choice("task", config.TASKS, "tensor") == "tensor"
    if is_tensor and file.section("tensor").flag("online_run_ut"):
        return Task.ONLINE
    if name_in(file) == "free_benchmark":
        return Task.FREE_BENCHMARK
    at_kernels = file.choice("level", dump_settings.LEVELS, "L1") == "L2"
    return Task.KERNEL_DUMP if at_kernels else Task.DUMP


def name_in(file: config.Section) -> str:
    """Return the file's `task`, which is also the name of its section. Raises UsageError."""
    return file.choice("task", (*dump_settings.TASKS, "free_benchmark"), "statistics")


def check(file: config.Section) -> None:
    """Remark on the file or refuse it, once for all of a launcher's processes."""
    file.flag("enable_dataloader")
    if file.get("dump_enable") is not None:
        log.say(f"{file.where('dump_enable')} acts only in a PrecisionDebugger's start()")
    _read(chosen(file), file, remarks=True)


def begin(framework: str, file: config.Section, launched: bool) -> Lifecycle[Any]:
    """Begin the file's task under `torch` or `mindspore`. Raises UsageError.

    Under the launcher, or with `enable_dataloader`, it starts and counts steps by itself.
    """
    by_batches = file.flag("enable_dataloader")
    if by_batches and framework != "torch" and not launched:
        log.say(f"{file.where('enable_dataloader')} is for PyTorch; steps end at each update")
    options = {"launched": launched, "manual": not (launched or by_batches)}
    task = chosen(file)
    if framework == "torch" and task in (Task.DUMP, Task.KERNEL_DUMP):
        task, options["by_batches"] = Task.DUMP, by_batches  # Its reader refuses level L2.
    # The free benchmark reads the file itself, since each framework has its own perturbations.
    settings = file if task is Task.FREE_BENCHMARK else _read(task, file, remarks=not launched)
    lifecycle: Lifecycle[Any] = _load(getattr(task.value, framework))(settings, **options)
    return lifecycle


def _read(task: Task, file: config.Section, remarks: bool) -> object:
    if remarks and task in (Task.DUMP, Task.KERNEL_DUMP):
        _remark_on_dump(file)
    return _load(task.value.read)(file)


def _load(name: str) -> Any:
    return pkgutil.resolve_name(f"probe_agent.{name}")


def _remark_on_dump(root: config.Section) -> None:
    """Say which keys are unknown, or do not act as in msprobe."""
    section = root.section(name_in(root))
    remarks = [*root.remarks(), *section.remarks()]
    if str(section.get("summary_mode")).strip().lower() == "xor":
        remarks.append(f"{section.where('summary_mode')} is xor, for which md5 stands in")
    at_kernels = str(root.get("level")).strip().upper() == "L2"
    if str(section.get("file_format")).strip().lower() == "bin" and not at_kernels:
        remarks.append(f"{section.where('file_format')} has no effect except at level L2")
    for remark in remarks:
        log.say(remark)
