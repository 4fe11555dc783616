"""Runs the check in a PyTorch process: keeps the hooks installed exactly while they are wanted."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch

from probe_agent.checker import Checker
from probe_agent.interruptions import pass_on_if_the_jobs
from probe_agent.pytorch import process
from probe_agent.pytorch.api_names import api_name
from probe_agent.pytorch.kernels import Kernels
from probe_agent.pytorch.labels import Labels
from probe_agent.pytorch.modes import Modes, unseen
from probe_agent.pytorch.operators import Operator
from probe_agent.pytorch.steps import StepWatcher, compiled_functions
from probe_agent.pytorch.whole_calls import WholeCalls
from probe_agent.settings import Settings
from probe_proto.call import Fate
from probe_proto.errors import UsageError

Result = TypeVar("Result")


class Capture:
    """A process has at most one. After `begin`, no method raises an error of ours."""

    _current: ClassVar[Capture | None] = None

    @classmethod
    def begin(cls, settings: Settings, *, launched: bool = False, manual: bool = False) -> Capture:
        """`manual` waits for `resume`, and counts only the steps that `step` ends."""
        if (other := cls._current) is not None:
            if not other._launched:
                raise UsageError("an agent is already running in this process; use only one")
            other.close(withdrawn=True)  # What the script says wins over the launcher.
        _watch_process()
        capture = cls._current = cls(settings, launched, manual)
        return capture

    @classmethod
    def running(cls) -> Capture | None:
        """Return the capture, if it sees the kernels of the calling code."""
        capture = cls._current
        return capture if capture and capture.active and capture._modes.watching else None

    def __init__(self, settings: Settings, launched: bool, manual: bool) -> None:
        self.active = False
        self._launched = launched
        self._paused = manual
        self._trains = False
        self._explicit_steps = 0
        self._thread = threading.get_ident()
        self._checker = Checker(settings, f"torch {torch.__version__}", process.find_rank)
        self._labels = Labels()
        self._whole = WholeCalls(self._checker, self._contain) if settings.unit == "api" else None
        self._kernels = Kernels(self._checker, self._labels, self._join, self._whole)
        self._modes = Modes(self)
        self._watcher: StepWatcher | None = None
        with self._guard():
            if not manual and not self._checker.over:
                self._watcher = StepWatcher(self._on_training, self._in_training_loop, self.fail)

    def pause(self) -> None:
        with self._guard():
            self._paused = True

    def resume(self) -> None:
        with self._guard():
            self._paused = False
            self._join()

    def step(self) -> None:
        with self._guard():
            self._stop_watching()
            self._join()
            self._explicit_steps += 1
            if self._explicit_steps > self._checker.step:  # Updates may have counted ahead.
                self._begin_step(self._explicit_steps)

    def close(self, withdrawn: bool = False) -> None:
        """Finish, and wait for the calls to be delivered."""
        with self._guard():
            if not self._launched:
                self._join()  # Or a server that waits for this rank would never hear of it.
            self._count_compiled()
            self._checker.finish(withdrawn)
        if Capture._current is self:
            Capture._current = None
        self._checker.drain()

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

    def before_api(self, function: Any, args: Any) -> None:
        if self._watcher is not None:
            self._watcher.before_api(function, args)

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not self._checker.wanted:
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
        return self._kernels.before(operator, args, kwargs) if self._checker.wanted else None

    def fail(self, error: BaseException) -> None:
        pass_on_if_the_jobs(error)
        self.active = False
        self._checker.fail(error)

    # Inside.

    def _contain(self, action: Callable[[], Result]) -> Result | None:
        """Work on the job's tensors from outside the kernel hook, if calls are wanted."""
        try:
            if self.active and self._checker.wanted:
                with unseen():
                    return action()
        except Exception as error:
            self.fail(error)
        return None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Contain our own errors, and afterwards bring the hooks in line with the state."""
        try:
            yield
        except Exception as error:
            self.fail(error)
        try:
            self._update_hooks()
        except Exception as error:
            self.fail(error)

    def _update_hooks(self) -> None:
        checker, watcher = self._checker, self._watcher
        on_the_verge = watcher is not None and watcher.awaits_graph
        wanted = checker.wanted or (on_the_verge and checker.wants(checker.step + 1))
        self.active = wanted and not self._paused
        if threading.get_ident() == self._thread:
            if self.active and not self._modes.installed:
                self._labels.skip_unseen()
            self._modes.set(self.active)
        if checker.over and not self._modes.installed:
            self._stop_watching()

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.remove()

    def _join(self) -> bool:
        if self._launched and process.is_undecided(self._trains):
            return False
        if process.is_data_worker():
            self._checker.disown()
        self._checker.join()
        return self._checker.wanted

    def _in_training_loop(self) -> bool:
        return threading.get_ident() == self._thread and torch._C._current_autograd_node() is None

    def _on_training(self, step_begins: bool) -> None:
        with self._guard():
            self._trains = True
            self._join()
            if step_begins:
                self._begin_step(self._checker.step + 1)

    def _begin_step(self, step: int) -> None:
        self._count_compiled()
        self._checker.begin_step(step)
        self._labels.begin_step()

    def _count_compiled(self) -> None:
        """Generated kernels never reach the dispatcher, so only their presence can be told."""
        for _ in range(compiled_functions() if self._checker.wanted else 0):
            self._checker.count(Fate.COMPILED)

    def _leave_to_parent(self) -> None:
        with self._guard():
            self._checker.disown()
        Capture._current = None


@cache
def _watch_process() -> None:
    """Registered once: a fork handler cannot be taken back."""

    def at_exit() -> None:
        if Capture._current is not None:
            Capture._current.close()

    def in_forked_child() -> None:
        if Capture._current is not None:
            Capture._current._leave_to_parent()

    atexit.register(at_exit)
    os.register_at_fork(after_in_child=in_forked_child)
