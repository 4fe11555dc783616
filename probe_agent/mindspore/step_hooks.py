"""Tells the library that `HOOK_TOOL_PATH` names where steps begin and end."""

import os

import mindspore

from probe_agent import notices
from probe_agent.mindspore import runtime
from probe_agent.mindspore.hook_loader import HookError, HookLoader


class StepHooks:
    """A library that is refused, or that throws, costs one message and nothing else."""

    def __init__(self) -> None:
        self._loader: HookLoader | None = None
        self._tried = self._open = False

    def begin(self, step: int) -> None:
        """Further calls before `end` do nothing."""
        if self._open or (self._tried and self._loader is None):
            return
        try:
            if not self._tried:
                self._tried = True
                self._loader = None if _mindspore_calls_them() else HookLoader.from_environment()
            if self._loader is not None:
                self._open = True
                device = mindspore.get_context("device_id")
                self._loader.step_begin(device, step, (), not runtime.runs_whole_graphs())
        except HookError as error:
            self._give_up(error)

    def end(self) -> None:
        was_open, self._open = self._open, False
        if was_open and self._loader is not None:
            runtime.wait()
            try:
                self._loader.step_end()
            except HookError as error:
                self._give_up(error)

    def close(self) -> None:
        loader, self._loader, self._tried = self._loader, None, True
        if loader is not None:
            loader.unload()

    def disown(self) -> None:
        """In a forked child, the steps are still the parent's."""
        self._loader, self._tried = None, True

    def _give_up(self, error: HookError) -> None:
        notices.say(f"no step hook is called, and the job goes on: {error}")
        self.close()


def _mindspore_calls_them() -> bool:
    enabled = os.environ.get("MS_HOOK_ENABLE") == "on"
    return enabled and runtime.device_target() == "Ascend" and runtime.runs_whole_graphs()
