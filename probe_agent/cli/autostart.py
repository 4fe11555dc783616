"""Starts the agent in a process that the launcher runs, or that a checked process spawns."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from probe_agent import tasks
from probe_agent.dump import settings as dump_settings
from probe_agent.online import gaps
from probe_agent.online.gaps import StrayGap
from probe_agent.online.workers import Workers
from probe_agent.runtime import identity, lineage, log, spawning
from probe_agent.runtime.after_import import when_imported
from probe_agent.runtime.lifecycle import Lifecycle, watch_process
from probe_agent.runtime.lineage import Role
from probe_agent.settings import SETTINGS_VARIABLE, Settings
from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

# In place of the settings, a task with no server gets its file and what overrides that.
_OFFLINE = "offline"
_OFFLINE_FLAGS = {"ranks": "rank", "steps": "step"}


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


def fall_back_in_children(names: Sequence[str]) -> None:
    """Have the children that are spawned from now on replace these kernels, or none."""
    spawning.call_in_children("fall_back", (lambda: (names,)) if names else None)


def fall_back(names: Sequence[str]) -> None:
    """Replace the kernels that the parent of this spawned child does."""

    def replace() -> None:
        try:
            from probe_agent.pytorch import fallback

            fallback.replace_until_exit(names)
        except Exception as error:
            log.say_failure("this process runs without the fallback", error)

    fall_back_in_children(names)
    when_imported("torch", replace)


def join_workers(text: str, head: int, in_block: bool, framework: str) -> None:
    """Put this spawned child under its parent's head, and in a block under its settings."""
    Workers(Settings.from_json(text), head, in_block, framework).install()
    if in_block:
        when_imported(framework, partial(_start, framework, text))


def start(framework: str) -> None:
    """Start the launcher's task, now that the process has imported the package `framework`."""
    if not (text := os.environ.get(SETTINGS_VARIABLE)) or _in_block():
        return
    if framework != "torch" or Lifecycle.current is None:
        _start(framework, text)


def _in_block() -> bool:
    return Workers.current is not None and Workers.current.in_block


def _start(framework: str, text: str) -> None:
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
    if Workers.current is None and (lineage.role() is Role.MAIN or lineage.ray_worker()):
        head = identity.launchers_command() if lineage.ray_worker() else os.getpid()
        (workers := Workers(settings, head, in_block=False)).install()
        if workers.is_head:
            workers.wait_at_exit()
    if framework != "torch":
        from probe_agent.mindspore import online

        online.Capture(settings, launched=True)
    elif (role := lineage.role()) is Role.MAIN:
        from probe_agent.pytorch.online.capture import Capture

        Capture.begin(settings, launched=True)
    else:
        from probe_agent.pytorch.online.children import Child

        child = Child(settings, launched=not _in_block())
        if role is not Role.STARTING:
            child.start()
