"""What kind of child process this is, if it is one, and what it has inherited."""

import multiprocessing
import os
import sys
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any


class Role(Enum):
    """The purpose for which a process was started."""

    MAIN = auto()
    STARTING = auto()  # A spawned child, while it imports its parent's script again.
    NUMBERED = auto()  # By `torch.multiprocessing.spawn`, which is for starting ranks.
    POOL_WORKER = auto()
    DATA_WORKER = auto()
    OTHER_CHILD = auto()


# By the last word of the module of a process's target, and the target's name.
_TARGETS = {
    ("spawn", "_wrap"): Role.NUMBERED,
    ("pool", "worker"): Role.POOL_WORKER,
    ("process", "_process_worker"): Role.POOL_WORKER,  # concurrent.futures
    ("process_executor", "_process_worker"): Role.POOL_WORKER,  # joblib
    ("worker", "_worker_loop"): Role.DATA_WORKER,
}
_environment_at_fork: Mapping[str, str] | None = None
_started: Any = None


def note_fork() -> None:
    global _environment_at_fork, _started
    _environment_at_fork, _started = dict(os.environ), None


def note_start(process: Any) -> None:
    """Note the `Process` that is about to become the current one."""
    global _started
    _started = process


def process_modules() -> list[Any]:
    """Return the modules that define `BaseProcess`. Hugging Face's datasets use the second."""
    names = "multiprocessing.process", "multiprocess.process"
    return [sys.modules[name] for name in names if name in sys.modules]


def role() -> Role:
    if (process := _process()) is not None:
        return role_of(process)
    if any(getattr(m.current_process(), "_inheriting", False) for m in process_modules()):
        return Role.STARTING
    is_child = _environment_at_fork is not None or ray_worker() is not None
    return Role.OTHER_CHILD if is_child else Role.MAIN


def ray_worker() -> Any:
    """Return Ray's `Worker`, if Ray has started this process for its tasks or for an actor."""
    module: Any = sys.modules.get("ray._private.worker")
    worker = getattr(module, "global_worker", None)
    mode = getattr(worker, "mode", None)
    runs_tasks = mode is not None and mode == getattr(module, "WORKER_MODE", None)
    return worker if runs_tasks and _environment_at_fork is None else None


def role_of(process: Any) -> Role:
    target = getattr(process, "_target", None)
    module = str(getattr(target, "__module__", "")).rpartition(".")[2]
    return _TARGETS.get((module, getattr(target, "__name__", "")), Role.OTHER_CHILD)


def number() -> int | None:
    """Return the number that `torch.multiprocessing.spawn` gave this process."""
    return int(_process()._args[1]) if role() is Role.NUMBERED else None


def parent() -> int | None:
    """Return the process that started this one by `multiprocessing`, if one did."""
    return getattr(_process(), "_parent_pid", None)


def is_daemon() -> bool:
    return bool(getattr(_process(), "daemon", False))


def is_inherited(variable: str) -> bool:
    """Tell whether a child has this variable from its parent, and has not set it itself."""
    at_start = _environment_at_fork or _environment_at_exec()
    return at_start.get(variable) == os.environ.get(variable)


def family_secret() -> bytes:
    """Return random bytes that a process shares with all its children by `multiprocessing`."""
    return bytes(multiprocessing.current_process().authkey)


def _process() -> Any:
    children = (m.current_process() for m in process_modules() if m.parent_process() is not None)
    return _started or next(children, None)


@cache
def _environment_at_exec() -> Mapping[str, str]:
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
