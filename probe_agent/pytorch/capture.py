"""Runs the online check in a PyTorch process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from probe_agent.board import Heard
from probe_agent.checker import Checker
from probe_agent.lifecycle import Lifecycle
from probe_agent.pytorch import process
from probe_agent.pytorch.api_names import api_name
from probe_agent.pytorch.kernels import Kernels
from probe_agent.pytorch.labels import Labels
from probe_agent.pytorch.mode_lifecycle import ModeLifecycle
from probe_agent.pytorch.modes import Modes
from probe_agent.pytorch.operators import Operator
from probe_agent.pytorch.whole_calls import WholeCalls
from probe_agent.settings import Settings
from probe_proto.call import Fate


class Capture(ModeLifecycle[Checker]):
    @classmethod
    def begin(cls, settings: Settings, *, launched: bool = False, manual: bool = False) -> Capture:
        cls.make_room()
        capture = Lifecycle.current = cls(settings, launched, manual)
        return capture

    @classmethod
    def running(cls) -> Capture | None:
        """Return the capture, if it sees the kernels of the calling code."""
        capture = Lifecycle.current
        if isinstance(capture, Capture) and capture.active and capture._modes.watching:
            return capture
        return None

    def __init__(self, settings: Settings, launched: bool, manual: bool) -> None:
        checker = Checker(settings, f"torch {torch.__version__}", process.find_rank)
        self._labels = Labels()
        self._whole = WholeCalls(checker, self._contain) if settings.unit == "api" else None
        self._kernels = Kernels(checker, self._labels, self._join, self._whole)
        super().__init__(checker, Modes(self, self), launched, manual)

    @property
    def heard(self) -> Heard:
        return self._task.board.read() if self._task.board else Heard()

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object:
        """Run and check a kernel that the dispatcher does not see."""
        after = self._contain(lambda: self.before_kernel(operator, (), arguments))
        with self._modes.looking_away():
            result = run()
        if after is not None:
            self._contain(lambda: after(result))
        return result

    # What the modes report.

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not self._task.wanted:
            return False
        name = api_name(function, caller)
        entered = self._labels.enter_api(name)
        if entered and self._whole is not None:
            self._whole.enter(name, args, kwargs)
        return entered

    def exit_api(self, returned: Sequence[object]) -> None:
        try:
            if self._whole is not None and (send := self._whole.leave()) and returned:
                self._contain(lambda: send(returned[0]))
        finally:
            self._labels.exit_api()

    def backward(self) -> AbstractContextManager[None]:
        return self._labels.backward()

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        return self._kernels.before(operator, args, kwargs) if self._task.wanted else None

    # Inside.

    def _set_hooks(self, installed: bool) -> None:
        if installed and not self._modes.installed:
            self._labels.skip_unseen()
        super()._set_hooks(installed)

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        self._labels.begin_step()

    def _count_compiled(self) -> None:
        self._task.count(Fate.COMPILED)
