"""Starts the agent in a process that the launcher runs."""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from probe_agent import notices
from probe_agent.dump import settings as dump_settings
from probe_agent.dump import tasks
from probe_agent.free_benchmark import settings as benchmark_settings
from probe_agent.lifecycle import Lifecycle
from probe_agent.mindspore import kernel_files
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


def start(framework: str) -> None:
    """`framework` is the name of the package that the process has just imported."""
    if not (text := os.environ.get(SETTINGS_VARIABLE)) or (
        framework == "torch" and Lifecycle.current is not None
    ):
        return
    if framework == "torch":
        _begin(framework, text)
    else:
        from probe_agent.mindspore.standby import Standby

        Standby(partial(_begin, framework, text), launched=True)


def _begin(framework: str, text: str) -> None:
    try:
        path = (overrides := json.loads(text)).pop(_OFFLINE, None)
        file = config.load(path).overridden(**overrides) if path else None
        (_begin_pytorch if framework == "torch" else _begin_mindspore)(file, text)
    except Exception as error:
        notices.mark(notices.JOINED)  # This says enough.
        cause = error if isinstance(error, UsageError) else repr(error)
        notices.say(f"this process runs unchecked: {cause}")


def _begin_pytorch(file: config.Section | None, text: str) -> None:
    if file is not None:
        from probe_agent.pytorch.tasks import begin

        begin(file, launched=True)
    else:
        from probe_agent.pytorch.capture import Capture

        Capture.begin(Settings.from_json(text), launched=True)


def _begin_mindspore(file: config.Section | None, text: str) -> None:
    if file is not None:
        from probe_agent.mindspore.tasks import begin

        begin(file, launched=True)
    else:
        from probe_agent.mindspore.capture import Capture

        Capture(Settings.from_json(text), launched=True)
