"""Runs the online check in a PyTorch process."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any

import torch

from probe_agent.online.task import ChildState, OnlineTask
from probe_agent.pytorch import distributed
from probe_agent.pytorch.hooks.api_names import api_name
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.lifecycle import ModeLifecycle, Result
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.hooks.module_hooks import ResumeHook
from probe_agent.pytorch.online.api_capture import ApiCapture
from probe_agent.pytorch.online.compiled_code import CompiledCode
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.other_threads import OtherThreads
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime.job_errors import working_time
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.settings import Settings
from probe_proto.call import Fate

# PyTorch's way into a mode and out again cannot be timed from inside. It is Python too, so it keeps
# in proportion to a hook that takes nothing. See `benchmarks.left_on` for the true cost.
_WITH_MODE_OVERHEAD = 2.2
_CALLS_PER_TICK = 32
_SECONDS_PER_POLL = 1.0
_UNTIL_MODEL_WORK = ChildState.UNTIL_MODEL_WORK  # Looking up an enum's member is slow.
_IN_ANOTHER_THREAD = (
    "the job computes in another thread, whose kernels are not seen; "
    "to check them, run the model in the thread that imported torch or entered the Agent"
)


class Capture(ModeLifecycle[OnlineTask]):
    """The observer of both modes, which labels and times each call and passes it to `Kernels`.

    The modes call it on the training thread, and on autograd's threads during backward.
    """

    @classmethod
    def running(cls) -> Capture | None:
        """Return the capture, if it sees the kernels of the calling code."""
        capture = Lifecycle.current
        if isinstance(capture, Capture) and capture.active and capture._hooks.watching:
            return capture
        return None

    def __init__(self, settings: Settings, launched: bool, manual: bool) -> None:
        framework = f"torch {torch.__version__}"
        task = OnlineTask(settings, framework, distributed.find_rank, self, self._follow_fork)
        self._labels = Labels(enclosing=bool(settings.scope or settings.names))
        self._apis = ApiCapture(task, self._timed) if settings.unit == "api" else None
        self._kernels = Kernels(task, self._labels, self._join, self._apis)
        self._api_calls = 0
        self._resume_hook = ResumeHook(self._before_root_module)
        self._other_threads = OtherThreads(self._in_another_thread, self.fail)
        modes = Modes(self, self)
        self._compiled_code = CompiledCode(task.note_unseen, self.fail, modes)
        self._polled = time.monotonic()
        super().__init__(task, modes, launched, manual)

    def pause(self) -> None:
        self._poll()
        super().pause()

    def resume(self) -> None:
        self._poll()  # What was compiled meanwhile is no gap until it runs again.
        super().resume()

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object:
        """Run and check a kernel that the dispatcher does not see."""
        after = self._contain(lambda: self.before_kernel(operator, (), arguments))
        with self._hooks.ignoring_kernels():
            result = run()
        if after is not None:
            self._contain(lambda: after(result))
        return result

    # What the modes report.

    def before_api(self, function: Any, args: Any) -> None:
        if self.task.child_state is _UNTIL_MODEL_WORK:
            self.task.note_api_of_a_child(getattr(function, "__name__", ""))
        if self._watcher is not None:
            self._watcher.before_api(function, args)
        self._compiled_code.notice_imports()
        self.while_idle()

    def while_idle(self) -> None:
        self._api_calls += 1
        if self._api_calls % _CALLS_PER_TICK == 0 and self._in_training_loop():
            self._tick()
            if time.monotonic() - self._polled > _SECONDS_PER_POLL:
                self._poll()

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not self.task.wanted:
            return False
        began = time.perf_counter()
        name = api_name(function, caller)
        entered = self._labels.enter_api(name)
        if entered and self._apis is not None:
            self._apis.enter(name, args, kwargs, caller)
        self.task.spend((time.perf_counter() - began) * _WITH_MODE_OVERHEAD)
        return entered

    def exit_api(self, returned: Sequence[object]) -> None:
        try:
            if self._apis is not None and (send := self._apis.leave()) and returned:
                self._timed(lambda: send(returned[0]))
        finally:
            self._labels.exit_api()

    def backward(self) -> AbstractContextManager[None]:
        return self._labels.backward()

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        if not self.task.wanted:
            return None
        began = working_time()
        after = self._kernels.before(operator, args, kwargs)
        self.task.spend((working_time() - began) * (1.0 if after else _WITH_MODE_OVERHEAD))
        return after and partial(self._after_kernel, after)

    # Inside.

    def _after_kernel(self, after: Callable[[object], None], result: object) -> None:
        began = working_time()
        after(result)
        self.task.spend(working_time() - began)

    def _timed(self, action: Callable[[], Result]) -> Result | None:
        began = working_time()
        result = self._contain(action)
        self.task.spend(working_time() - began)
        return result

    def _in_another_thread(self, tensors: Sequence[torch.Tensor]) -> None:
        if _IN_ANOTHER_THREAD not in self.task.unseen and self._kernels.would_check(tensors):
            self.task.note_unseen(_IN_ANOTHER_THREAD)

    def _poll(self) -> None:
        self._polled = time.monotonic()
        self.run_contained(self._compiled_code.poll)

    def _before_root_module(self) -> None:
        if self._in_training_loop():
            self._tick()
            # It may have changed inside a mode, which cannot leave.
            if self._hooks.installed != self.active:
                self.refresh_hooks()

    def _tick(self) -> None:
        if self.task.tick():
            self._labels.skip_unseen()
            self.refresh_hooks()

    def _follow_fork(self) -> None:
        from probe_agent.pytorch.online.children import Child

        distributed.note_fork()
        Child(self.task.settings, self.launched)

    def _update_hooks(self) -> None:
        super()._update_hooks()
        self._resume_hook.set(self.task.may_resume or self._hooks.installed != self.active)
        self._other_threads.set(not self.task.over)
        self._compiled_code.set(not self.task.over)

    def _set_hooks(self, installed: bool) -> None:
        if installed and not self._hooks.installed:
            self._labels.skip_unseen()
        super()._set_hooks(installed)

    def _end_step(self) -> None:
        self._poll()
        for _ in range(self._unseen_functions()):
            self.task.count(Fate.COMPILED)
        self._labels.begin_step()
