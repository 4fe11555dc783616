"""Runs the online check in a PyTorch process."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any

import torch

from probe_agent.online.checker import TICK_SECONDS
from probe_agent.online.gaps import is_model_work
from probe_agent.online.task import ChildState, OnlineTask
from probe_agent.pytorch import compat, distributed
from probe_agent.pytorch.hooks.api_names import api_name
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.lifecycle import ModeLifecycle, Result
from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_agent.pytorch.hooks.module_hooks import PassHook, UpdateHook
from probe_agent.pytorch.hooks.naming_mode import DATA, NamingMode
from probe_agent.pytorch.hooks.threads import ThreadHook, current
from probe_agent.pytorch.online.api_capture import ApiCapture
from probe_agent.pytorch.online.collectives.capture import begin_collectives
from probe_agent.pytorch.online.compiled.checks import Checks
from probe_agent.pytorch.online.compiled.hooks import CompiledGraphs
from probe_agent.pytorch.online.compiled_code import CompiledCode
from probe_agent.pytorch.online.device_graphs.wrappers import DeviceGraphs
from probe_agent.pytorch.online.gradient_checks import GradientChecks
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.outside_kernels.wrappers import OutsideKernels
from probe_agent.pytorch.online.replaced_calls import ReplacedCalls
from probe_agent.pytorch.online.replicas import Replicas
from probe_agent.pytorch.online.short_ways import ShortWays
from probe_agent.pytorch.online.watch.hooks import WatchHooks
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime.job_errors import working_time
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.settings import Settings

# PyTorch's way into a mode and out again cannot be timed from inside. It is Python too, so it keeps
# in proportion to a hook that takes nothing. See `benchmarks.left_on` for the true cost.
_WITH_MODE_OVERHEAD = 2.2
_SECONDS_PER_POLL = 1.0
# Fewer calls of a module may only be the warm-up of a job that then goes on without any.
_PASSES_OF_A_MODEL = 64
# An outermost module that runs for longer may hold the job's whole loop.
_LONGEST_PASS_SECONDS = 2.0
_UNTIL_MODEL_WORK = ChildState.UNTIL_MODEL_WORK  # Looking up an enum's member is slow.


class Capture(ModeLifecycle[OnlineTask]):
    """The observer of both modes, which labels and times each call and passes it to `Kernels`.

    Modes belong to a thread, so each thread installs and removes its own: as it starts, before it
    calls an outermost module or an optimizer, and between API calls outside any module. For the
    last, a thread keeps the API hook outside its modules until it has shown that it calls them.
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
        task.has_steps = manual
        self._labels = Labels(enclosing=bool(settings.scope or settings.names))
        self._apis = ApiCapture(task, self._timed) if settings.unit == "api" else None
        self._kernels = Kernels(task, self._labels, self._join, self._apis)
        self._naming = NamingMode(self, self._labels)
        self._gradients = GradientChecks(task, self._kernels, self._labels, self._timed)
        self._replaced = ReplacedCalls(self._kernels, self._labels, self._timed)
        self._naming.on_graph = self._gradients.offer
        modes = Modes(self._naming, self, self._unwatch_if_over)
        self._short_ways = ShortWays(task, self._naming, modes, self._kernels, self._labels)
        self._compiled_code = CompiledCode(task.note_unseen, self.fail, modes)
        self._graphs = CompiledGraphs(Checks(task, self._labels, self._kernels, self), modes)
        self._device_graphs = DeviceGraphs(task, self)
        self._outside_kernels = OutsideKernels(task, self)
        task.last_gaps = self._outside_kernels.gaps
        # Held by the one thread at a time that moves the window or the step.
        self._steering = threading.RLock()
        self._due = self._polled = 0.0  # When to look around next, and when it last polled.
        self._refresh_at = 0.0
        self._copies_pending = False
        self._thread_hook: ThreadHook | None = None
        self._watchers: list[PassHook | UpdateHook] = []
        self._watch = WatchHooks(task, lambda: bool(self._watcher and self._watcher.has_updated))
        self._replicas = Replicas(task, self.note_copies)
        self._kernels.collectives = begin_collectives(task, self._join, self.note_copies, self.fail)
        super().__init__(task, modes, launched, manual)
        current.thread.passes = 0
        self._keep_api_hook()

    def pause(self) -> None:
        self._poll()
        super().pause()

    def resume(self) -> None:
        self._poll()  # What was compiled meanwhile is no gap until it runs again.
        super().resume()

    def close(self, withdrawn: bool = False) -> None:
        if (collectives := self._kernels.collectives) is not None:
            self.run_contained(collectives.close)
        super().close(withdrawn)

    def step(self) -> None:
        with self._steering:
            self._thread = threading.get_ident()
            super().step()

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object:
        """Run and check a kernel that the dispatcher does not see."""
        after = self._contain(lambda: self.before_kernel(operator, (), arguments))
        if operator.gap:
            return run()
        with self._hooks.ignoring_kernels():
            result = run()
        if after is not None:
            self._contain(lambda: after(result))
        return result

    def before_replay(self, graph: object) -> bool:
        """Take a graph's replay outside any module for a pass. Return whether calls are wanted."""
        thread = current.thread
        if thread.module is None and self._has_work("replay") and self._is_between_passes():
            thread.passes += 1
            self.task.note_model_work()
            move = partial(self.task.begin_pass, id(graph), "replay")
            self._steer(move, api_hook=thread.passes <= _PASSES_OF_A_MODEL)
        self.trains = True
        return self.active and self.task.wanted and self._join()

    def note_copies(self) -> None:
        self._copies_pending = True

    # What the modes report.

    def between_calls(self, function: Any) -> None:
        thread = current.thread
        due = time.monotonic() > self._due
        if not due and thread.has_modes == self.active:
            return
        if due and thread.module is not None:
            self.run_contained(self._look_for_a_loop)
        if thread.module is None and self._is_between_passes():
            if is_model_work(getattr(function, "__name__", "")):
                self.task.note_model_work()
            self._steer(self.task.tick, due, api_hook=True)
        elif due:
            self._due = self._naming.until = time.monotonic() + TICK_SECONDS

    def before_api(self, function: Any, args: Any) -> None:
        if self.task.child_state is _UNTIL_MODEL_WORK:
            self.task.note_api_of_a_child(getattr(function, "__name__", ""))
        if self._watcher is not None:
            self._watcher.before_api(function, args)
        self._compiled_code.notice_imports()
        self._naming.imported = len(sys.modules)

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not (self.task.wanted and (current.thread.has_modes or compat.current_node())):
            return False
        began = time.perf_counter()
        name = api_name(function, caller)
        entered = self._labels.enter_api(name)
        if entered and self._apis is not None and (api := current.thread.api):
            self._replaced.take_any_around(caller, api)
            self._apis.enter(name, args, kwargs)
        elif entered:
            self._gradients.enter(args, kwargs)
        if name == DATA:
            self._gradients.note_data_access(args[0])
        self.task.spend((time.perf_counter() - began) * _WITH_MODE_OVERHEAD)
        return entered

    def exit_api(self, returned: Sequence[object]) -> None:
        try:
            if self._apis is None:
                self._gradients.leave(returned)
            elif (send := self._apis.leave()) and returned:
                self._timed(lambda: send(returned[0]))
        finally:
            self._labels.exit_api()

    def backward(self) -> AbstractContextManager[None]:
        return self._labels.backward()

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        if self._outside_kernels.sought:
            self._outside_kernels.seek()
        if not self.task.wanted:
            return None
        # A wait for the GIL is another thread's working time.
        clock = time.thread_time if self._kernels.races.several_compute else working_time
        began = clock()
        after = self._kernels.before(operator, args, kwargs)
        self.task.spend((clock() - began) * (1.0 if after else _WITH_MODE_OVERHEAD))
        return after and partial(self._after_kernel, after, clock)

    # Where a thread's hooks may come and go.

    def _on_thread_start(self) -> None:
        self._kernels.races.are_possible = True
        self._keep_api_hook()

    def _keep_api_hook(self) -> None:
        """Have it in outside any module, unless this thread's steps bring its hooks back."""
        task = self.task
        needed = not (task.has_steps and threading.get_ident() == self._thread)
        try:
            if self._is_between_passes():
                self._set_hooks(
                    self.active, needed and not (task.over or task.is_off or self.paused)
                )
        except Exception as error:
            self.fail(error)

    def _look_for_a_loop(self) -> None:
        """Long into a pass, look inside it if the hooks or the step should have moved on."""
        thread = current.thread
        if time.monotonic() - thread.pass_began > _LONGEST_PASS_SECONDS:
            self._short_ways.settle()
            self.task.note_model_work()
            if self._is_between_passes() and (not self.active or self.task.is_overdue()):
                thread.note_loop()

    def _before_pass(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        try:
            thread = current.thread
            thread.passes += 1
            if thread.passes <= _PASSES_OF_A_MODEL or self.task.checks_all:
                thread.after_pass = self._keep_api_hook
            kind = self._kind_of(module, args, kwargs)
            if self._has_work(kind) and self._is_between_passes():
                thread.pass_began = time.monotonic()
                self._steer(partial(self.task.begin_pass, id(module), kind))
            self._watch.before_pass(module)
            self._replicas.before_pass(module)
        except Exception as error:
            self.fail(error)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        try:
            self._kernels.races.begin_update(optimizer)
            self.task.note_optimizer()
            if self._has_work("update") and self._is_between_passes():
                self._steer(partial(self.task.begin_pass, id(optimizer), "update"))
            self._watch.before_update(optimizer)
            self._replicas.before_update(optimizer, self.paused)
        except Exception as error:
            self.fail(error)

    def _after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._kernels.races.end_update()
        self._watch.after_update(optimizer)
        self._replicas.after_update(optimizer)

    def _has_work(self, kind: Hashable) -> bool:
        """Return whether there is anything to do before such a pass. Mostly there is not."""
        return (
            self.task.minds(kind)
            or time.monotonic() > self._due
            or self._hooks.has_api_hook
            or self.active
            or self._copies_pending
        )

    def _kind_of(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Hashable:
        """Tell prefill from decoding by the length of the input, in powers of 16.

        In training the lengths differ from rank to rank, and the ranks must pause together.
        """
        if not (self.task.has_steps and torch.is_grad_enabled()):
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor):
                    with compat.DisableTorchFunction():
                        sizes = () if value.is_nested else value.shape[:2]
                    tokens = sizes[-1] if sizes and type(sizes[-1]) is int else 1
                    return type(module).__name__, ((tokens - 1).bit_length() + 3) // 4
        return type(module).__name__

    def _is_between_passes(self) -> bool:
        thread = current.thread
        return not (
            thread.in_api
            or thread.in_kernel
            or thread.in_own_kernel
            or thread.api
            or compat.current_graph_task() != -1
            or compat.in_compiled_function()
            or compat.in_compiler()
            or compat.tracing_state()
        )

    def _steer(self, move: Callable[[], bool], moves: bool = True, api_hook: bool = False) -> None:
        """Let the task `move` its window, unless another thread is at it, and follow it."""
        try:
            if moves and self._steering.acquire(blocking=False):
                try:
                    self._move(move, at_module=not api_hook)
                finally:
                    self._steering.release()
            self._set_hooks(self.active, api_hook)
        except Exception as error:
            self.fail(error)

    def _move(self, move: Callable[[], bool], at_module: bool) -> None:
        began, task = time.monotonic(), self.task
        if task.wanted:
            self._short_ways.settle()
        if not (task.over or self.paused):
            if not task.has_steps and compat.has_made_an_optimizer():
                task.note_optimizer()
            if task.step_times_out():
                self._begin_timed_step()
            if move() or task.wanted:
                self._update_state()
            if began - self._polled > _SECONDS_PER_POLL:
                self._poll()
        if self._copies_pending:
            self._poll_copies()
        now = time.monotonic()
        if began > self._due:
            self._due = self._naming.until = now + (task.rest if at_module else TICK_SECONDS)
        self._naming.imported = len(sys.modules) if not self.active else self._naming.imported
        task.note_overhead(now - began)

    # Inside.

    def _after_kernel(
        self, after: Callable[[object], None], clock: Callable[[], float], result: object
    ) -> None:
        began = clock()
        after(result)
        self._copies_pending = True
        self.task.spend(clock() - began)

    def _timed(self, action: Callable[[], Result]) -> Result | None:
        began = working_time()
        result = self._contain(action)
        self.task.spend(working_time() - began)
        return result

    def _poll(self) -> None:
        self._polled = time.monotonic()
        self.run_contained(self._compiled_code.poll)
        self.run_contained(self._outside_kernels.look_around)

    def _poll_copies(self) -> None:
        self._copies_pending, began = False, working_time()
        with unseen():
            self._copies_pending |= self._kernels.sender.poll()
        self.task.spend(spent := working_time() - began)
        self.task.note_overhead(-spent)  # Each caller has timed itself.

    def _follow_fork(self) -> None:
        from probe_agent.pytorch.online.children import Child

        distributed.note_fork()
        Child(self.task.settings, self.launched)

    def _leave_to_parent(self) -> None:
        self._steering = threading.RLock()  # No thread is left to release it.
        self._hooks.forget_other_threads()
        super()._leave_to_parent()

    def may_have_hooks(self) -> bool:
        return True

    def _on_training(self, step_begins: bool) -> None:
        began, task = time.monotonic(), self.task
        with self._steering:
            if began < self._refresh_at and self._is_at_rest():
                # A quick job comes here a thousand times between two windows.
                if step_begins:
                    task.begin_step(task.step + 1)
                    task.note_training()
                    if task.wanted or task.finished:
                        self.refresh_hooks()
            else:
                if step_begins:
                    self._thread = threading.get_ident()
                super()._on_training(step_begins)
                self._refresh_at = began + _SECONDS_PER_POLL / 4
        task.note_overhead(time.monotonic() - began)

    def _is_at_rest(self) -> bool:
        """Whether the end of this step would find nothing to do."""
        task, watcher = self.task, self._watcher
        return (
            task.is_idle
            and not (self._hooks.has_api_hook or self._copies_pending)
            and not (self._kernels.collectives and self._kernels.collectives.flights.open)
            and not (watcher is None or watcher.awaits_graph)
        )

    def _update_state(self) -> None:
        super()._update_state()
        task = self.task
        self._follow_short_ways()
        self._graphs.set(not task.over)
        self._compiled_code.set(not task.over)
        self._device_graphs.set(not task.over)
        self._outside_kernels.set(not task.over)
        if self._kernels.collectives is not None:
            self._kernels.collectives.follow(self.paused)
        self._watch.set(task.watches and not self.paused)
        if not (task.over or self._watchers):
            self._thread_hook = ThreadHook(self._on_thread_start)
            self._watchers = [
                PassHook(self._before_pass, self._before_update),
                UpdateHook(self._after_update),
            ]

    def _join(self) -> bool:
        wanted = super()._join()
        self._follow_short_ways()
        return wanted

    def _follow_short_ways(self) -> None:
        awaits_graph = self._watcher is not None and self._watcher.awaits_graph
        hears_all = awaits_graph or self.task.child_state is _UNTIL_MODEL_WORK
        self._short_ways.follow(self.active, hears_all)

    def _update_hooks(self) -> None:
        super()._update_hooks()
        self._unwatch_if_over()

    def _unwatch_if_over(self) -> None:
        """Remove what watches the threads, once none is left with a mode to take out."""
        if self.task.over and self._thread_hook is not None:
            self._thread_hook.remove()
            if not self._hooks.holders:
                while self._watchers:
                    self._watchers.pop().remove()

    def _set_hooks(self, installed: bool, api_hook: bool = False) -> None:
        if installed and not self._hooks.installed:
            self._labels.skip_unseen()
        self._hooks.set(installed, api_hook)

    def _end_step(self) -> None:
        if self._kernels.collectives is not None:
            self._kernels.collectives.end_step()
        if self._copies_pending:
            self._poll_copies()
        if self.task.wanted or time.monotonic() - self._polled > _SECONDS_PER_POLL:
            self._poll()
        self._short_ways.settle()
        self._labels.begin_step()
