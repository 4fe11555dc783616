"""Starts the agent in a process that the launcher runs."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from probe_agent.dump import settings as dump_settings
from probe_agent.free_benchmark import settings as benchmark_settings
from probe_agent.mindspore.dump import kernel_files
from probe_agent.online import gaps
from probe_agent.online.gaps import StrayGap
from probe_agent.online.task import ChildState
from probe_agent.runtime import lineage, log, tasks
from probe_agent.runtime.lifecycle import Lifecycle, watch_process
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.patches import Function, Patch
from probe_agent.settings import SETTINGS_VARIABLE, Settings
from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

# In place of the settings, a task with no server gets its file and what overrides that.
_OFFLINE = "offline"
_OFFLINE_FLAGS = {"ranks": "rank", "steps": "step"}
# Set for the children of a process whose agent is a `with` block, and not the launcher's.
_IN_A_BLOCK = "PROBE_AGENT_IN_A_BLOCK"


def offline_settings(flags: Mapping[str, Any]) -> str | None:
    """Check a task that needs no server, and return it for `SETTINGS_VARIABLE`.

    Return None if the launcher's flags ask for the online check.
    """
    given = {key: value for key, value in flags.items() if value not in (None, False)}
    if "config" not in given or "server" in given or "nfs_path" in given:
        return None
    file = config.load(given.pop("config"))
    names_server = tasks.chosen(file) == "tensor" and file.section("tensor").text("host")
    if names_server or tasks.is_online(file):  # Whoever names a server expects no dump.
        return None
    overrides = {"dump_path": dump_settings.folder(file)}
    for key, value in given.items():
        flag = f"--{key.replace('_', '-')}"
        if key not in _OFFLINE_FLAGS:
            raise UsageError(
                f"{flag} is for the online check, which {file.path} does not ask for; "
                'drop the flag, or set "online_run_ut": true in the "tensor" section'
            )
        overrides[_OFFLINE_FLAGS[key]] = str(Indices.parse(value, flag))
    file = file.overridden(**overrides)
    file.flag("enable_dataloader")
    if tasks.chosen(file) == "free_benchmark":
        benchmark_settings.read(file)
    else:
        tasks.remark_on_dump(file)
        (kernel_files.read if kernel_files.is_asked_for(file) else dump_settings.read)(file)
    return json.dumps({_OFFLINE: os.path.abspath(file.path), **overrides})


def bootstrap_variables() -> dict[str, str]:
    """Return what makes a Python process call `start`."""
    paths = [str(Path(__file__).parent.with_name("bootstrap")), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def into_spawned_children(settings: Settings) -> Patch:
    """Return a patch by which a model in a spawned child is a gap in an `Agent`'s check."""

    def wrap(original: Function) -> Function:
        def start_process(child: BaseProcess) -> None:
            if SETTINGS_VARIABLE in os.environ or lineage.role_of(child) is Role.DATA_WORKER:
                original(child)
                return
            variables = {**bootstrap_variables(), SETTINGS_VARIABLE: settings.to_json()}
            with _setting({**variables, _IN_A_BLOCK: "1"}):
                original(child)

        return start_process

    return Patch(BaseProcess, "start", wrap)


@contextlib.contextmanager
def _setting(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def start(framework: str) -> None:
    """`framework` is the name of the package that the process has just imported."""
    if not (text := os.environ.get(SETTINGS_VARIABLE)) or (
        framework == "torch" and Lifecycle.current is not None
    ):
        return
    if _IN_A_BLOCK in os.environ and lineage.role() is Role.MAIN:  # Such as a fork server.
        return
    watch_process()
    if framework == "torch":
        _begin(framework, text)
    else:
        from probe_agent.mindspore.hooks.lazy_start import LazyStart

        LazyStart(partial(_begin, framework, text), launched=True)


def _begin(framework: str, text: str) -> None:
    try:
        path = (overrides := json.loads(text)).pop(_OFFLINE, None)
        file = config.load(path).overridden(**overrides) if path else None
        (_begin_pytorch if framework == "torch" else _begin_mindspore)(file, text)
    except Exception as error:
        log.mark(log.JOINED)  # This says enough.
        log.say_failure("this process runs unchecked", error)
        with contextlib.suppress(Exception):  # An offline task has other settings, and no server.
            gaps.leave_stray(Settings.from_json(text), StrayGap.FAILURE)


def _begin_pytorch(file: config.Section | None, text: str) -> None:
    if file is not None:
        from probe_agent.pytorch.tasks import begin

        begin(file, launched=True)
    elif (role := lineage.role()) is Role.MAIN:
        from probe_agent.pytorch.online.capture import Capture

        Capture.begin(Settings.from_json(text), launched=True)
    else:
        from probe_agent.pytorch.online.children import Child

        child = Child(Settings.from_json(text), launched=_IN_A_BLOCK not in os.environ)
        if role is not Role.STARTING:
            child.start()


def _begin_mindspore(file: config.Section | None, text: str) -> None:
    if file is not None:
        from probe_agent.mindspore.tasks import begin

        begin(file, launched=True)
    else:
        from probe_agent.mindspore.online import Capture

        capture = Capture(Settings.from_json(text), launched=True)
        if _IN_A_BLOCK in os.environ:
            capture.task.child_state = ChildState.GAP
