"""Begins a task when MindSpore first computes, and not when it is imported.

By then the job has chosen its mode and device. A process with both frameworks has also shown which
of them it uses.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from probe_agent import notices
from probe_agent.lifecycle import Lifecycle
from probe_agent.mindspore import catalog
from probe_agent.mindspore.hooks import ApiCall, Cell, Leave, switchboard


class Standby:
    """Implements `hooks.Observer`."""

    def __init__(self, begin: Callable[[], object], launched: bool) -> None:
        self._launched = launched
        self._begin = begin
        self._process = os.getpid()
        switchboard.observer, switchboard.thread = self, threading.get_ident()
        switchboard.bell = self.wake
        switchboard.refresh()

    def cancel(self) -> None:
        if switchboard.observer is self:
            switchboard.observer = switchboard.bell = None
            switchboard.refresh()

    def wake(self) -> None:
        self.cancel()
        if os.getpid() != self._process:  # A forked child is never a rank.
            return
        if (other := Lifecycle.current) is not None:
            if self._launched and not other.launched:  # What the script says wins.
                return
            if other.trains:
                notices.say("PyTorch ran a model first, so MindSpore's calls are left out")
                return
            notices.say("this process computes with MindSpore, so PyTorch's calls are left out")
        self._begin()

    def enter_api(self, call: ApiCall) -> Leave | None:
        if not catalog.computes(call.api, call.args):
            return None
        self.wake()
        return switchboard.observer.enter_api(call) if switchboard.observer else None

    def enter_cell(self, cell: Cell, args: Any, kwargs: Any) -> None:
        return None

    def enter_jit(self, name: str, args: Any, kwargs: Any) -> None:
        return None

    def backward(self) -> AbstractContextManager[None]:
        return nullcontext()
