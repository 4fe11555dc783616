"""msprobe's `debugger.service`, which frameworks reach into."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from probe_agent.debugger.missing import lacks
from probe_agent.dump.dumper import Dumper
from probe_agent.runtime.lifecycle import Lifecycle


class ServiceConfig:
    """msprobe's `service.config`, of which only `dump_path` is here."""

    __slots__ = ("_folder", "_move")

    def __init__(
        self, folder: Callable[[], str], move: Callable[[str | os.PathLike[str]], None]
    ) -> None:
        self._folder, self._move = folder, move

    @property
    def dump_path(self) -> str:
        """The folder of the dump. What is dumped after a change goes into the new one."""
        return self._folder()

    @dump_path.setter
    def dump_path(self, path: str | os.PathLike[str]) -> None:
        self._move(path)

    if not TYPE_CHECKING:
        __getattr__ = lacks


class Service:
    """msprobe's `service`, by which frameworks give each stage of a step its own dump."""

    __slots__ = ("_capture", "config", "first_start")

    def __init__(self, capture: Callable[[], Lifecycle[Any]], config: ServiceConfig) -> None:
        """`capture` returns the debugger's present one, which it may replace."""
        self._capture = capture
        self.config = config
        self.first_start = False  # True has msprobe hook another model, as each `start` does here.

    @property
    def current_iter(self) -> int:
        """The number of the step."""
        return int(self._capture().task.step)

    def reset_status(self) -> None:
        """Close the step's dump, and number the calls from 0 again, within the same step."""
        capture = self._capture()
        if isinstance(capture.task, Dumper):
            capture.restart_step()

    _reset_status = reset_status

    if not TYPE_CHECKING:
        __getattr__ = lacks
