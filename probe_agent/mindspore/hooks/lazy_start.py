"""Begins a task when MindSpore first computes, and not when it is imported.

By then the job has chosen its mode and device. A process with both frameworks has also shown which
of them it uses.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from probe_agent.mindspore.hooks import catalog
from probe_agent.mindspore.hooks.wrappers import ApiCall, Cell, Leave, registry
from probe_agent.online.task import current_task
from probe_agent.runtime import log
from probe_agent.runtime.lifecycle import Lifecycle


class LazyStart:
    """An `Observer` that calls `begin` at the first computing, and then steps aside.

    `begin` runs inside a call of the job's, so it must contain its own errors.
    """

    def __init__(self, begin: Callable[[], object], launched: bool) -> None:
        self._launched = launched
        self._begin = begin
        self._first = threading.Lock()
        self._process = os.getpid()
        registry.observer, registry.thread = self, threading.get_ident()
        registry.resume_hook, registry.on_unseen = self._start, self._start_in_another_thread
        registry.refresh()

    def cancel(self) -> None:
        if registry.observer is self:
            registry.observer = registry.resume_hook = registry.on_unseen = None
            registry.refresh()

    def _start(self) -> None:
        self.cancel()
        if os.getpid() != self._process and not self._launched:  # The block is the parent's.
            return
        if (other := Lifecycle.current) is not None:
            if self._launched and not other.launched:  # What the script says wins.
                return
            if other.trains:
                say = online.note_unseen if (online := current_task()) else log.say
                say("PyTorch ran a model first, so MindSpore's calls are left out")
                return
            log.say("this process computes with MindSpore, so PyTorch's calls are left out")
        self._begin()

    def _start_in_another_thread(self, reason: str) -> None:
        """The first thread that runs a model is the one whose calls are seen."""
        if self._first.acquire(blocking=False) and registry.observer is self:
            self._start()

    def enter_api(self, call: ApiCall) -> Leave | None:
        if not catalog.computes(call.api, call.args):
            return None
        self._start()
        return registry.observer.enter_api(call) if registry.observer else None

    def enter_cell(self, cell: Cell, args: Any, kwargs: Any) -> None:
        return None

    def enter_jit(self, name: str, args: Any, kwargs: Any) -> None:
        return None

    def backward(self) -> AbstractContextManager[None]:
        return nullcontext()
