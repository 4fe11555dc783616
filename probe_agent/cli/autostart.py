"""Starts the agent in a process that the launcher runs."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from probe_agent import tasks
from probe_agent.dump import settings as dump_settings
from probe_agent.online import gaps
from probe_agent.online.gaps import StrayGap
from probe_agent.online.task import ChildState
from probe_agent.runtime import lineage, log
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
    names_server = tasks.name_in(file) == "tensor" and file.section("tensor").text("host")
    # Whoever names a server expects no dump.
    if names_server or tasks.chosen(file) is tasks.Task.ONLINE:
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
    tasks.check(file.overridden(**overrides))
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
    """Start the launcher's task, now that the process has imported the package `framework`."""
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
        overrides = json.loads(text)
        if path := overrides.pop(_OFFLINE, None):
            tasks.begin(framework, config.load(path).overridden(**overrides), launched=True)
        else:
            _begin_online(framework, Settings.from_json(text))
    except Exception as error:
        log.mark(log.JOINED)  # This says enough.
        log.say_failure("this process runs unchecked", error)
        with contextlib.suppress(Exception):  # An offline task has other settings, and no server.
            gaps.leave_stray(Settings.from_json(text), StrayGap.FAILURE)


def _begin_online(framework: str, settings: Settings) -> None:
    in_a_block = _IN_A_BLOCK in os.environ
    if framework != "torch":
        from probe_agent.mindspore import online

        capture = online.Capture(settings, launched=True)
        if in_a_block:
            capture.task.child_state = ChildState.GAP
    elif (role := lineage.role()) is Role.MAIN:
        from probe_agent.pytorch.online.capture import Capture

        Capture.begin(settings, launched=True)
    else:
        from probe_agent.pytorch.online.children import Child

        child = Child(settings, launched=not in_a_block)
        if role is not Role.STARTING:
            child.start()
