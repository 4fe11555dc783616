"""Keeps a task's hooks installed in a process exactly while they are wanted."""

from __future__ import annotations

import atexit
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from probe_agent.runtime import lineage
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.rank_state import RankState
from probe_proto.errors import UsageError


class Hooks(Protocol):
    """What an adapter puts into its framework to see the calls."""

    @property
    def installed(self) -> bool: ...

    def set(self, installed: bool) -> None: ...


class Watcher(Protocol):
    """What an adapter puts into its framework to count the steps."""

    @property
    def awaits_graph(self) -> bool:
        """Whether it takes the hooks to see the next step begin."""

    def remove(self) -> None: ...


AnyTask = TypeVar("AnyTask", bound=RankState)


class Lifecycle(ABC, Generic[AnyTask]):
    """The link between a task and a framework's hooks. A process has at most one.

    The script, the hooks and the step watcher call it. Unless a subclass says otherwise, only the
    thread that made it has hooks. Once it is made, only `name_modules` raises an error of ours.
    """

    current: ClassVar[Lifecycle[Any] | None] = None
    started_by_script: ClassVar[bool] = False  # Whether this process has had such a one.

    @staticmethod
    def make_room() -> None:
        """Withdraw the launcher's task, before making one that is to be `current`."""
        if (other := Lifecycle.current) is not None:
            if not other.launched:
                raise UsageError("an agent is already running in this process; use only one")
            other.give_way()  # What the script says wins over the launcher.
        watch_process()

    def __init__(self, task: AnyTask, hooks: Hooks, launched: bool, manual: bool) -> None:
        """`manual` waits for `resume`, and counts only the steps that `step` ends."""
        self.active = False
        self.task = task
        self._hooks = hooks
        self.launched = launched
        Lifecycle.started_by_script |= not launched
        self.paused = manual
        self.trains = False  # Whether it has seen a model run, or an optimizer.
        self._explicit_steps = 0
        self._drains = True
        self._thread = threading.get_ident()
        self._watcher: Watcher | None = None
        with self._guard():
            if not manual and not task.over:
                self._watcher = self._watch_steps()
        with self._guard():
            task.attach()

    def pause(self) -> None:
        with self._guard():
            self.paused = True
        self.task.note_pause()

    def resume(self) -> None:
        with self._guard():
            self.paused = False
            self._join()
        self.task.note_resume()

    def name_modules(self, model: object) -> None:
        """Name modules by their place in `model`, if the task can. Raises UsageError."""

    def note_model(self) -> None:
        """Note that a model runs where no hook sees it. The caller contains errors."""
        self.trains = True
        self._join()

    def refresh_hooks(self) -> None:
        """Bring the hooks in line with the task's state, as far as this thread can."""
        self.run_contained(self._update_hooks)

    def run_contained(self, action: Callable[[], object]) -> None:
        """Run `action`. An error of ours switches the task off, and never reaches the job."""
        try:
            action()
        except Exception as error:
            self.fail(error)

    def step(self) -> None:
        with self._guard():
            self._stop_watching()
            self._join()
            self._explicit_steps += 1
            if self._explicit_steps > self.task.step:  # Updates may have counted ahead.
                self._begin_step(self._explicit_steps)

    def skip_to(self, step: int) -> None:
        """Count on from `step`, as a job does that resumes from a checkpoint."""
        with self._guard():
            self._explicit_steps = step
            if step != self.task.step:
                self._begin_step(step)

    def close(self, withdrawn: bool = False) -> None:
        """Finish, and wait for the calls to be delivered."""
        try:
            with self._guard():
                if not self.launched:
                    self._join()  # Or a server that waits for this rank would never hear of it.
                self._end_step()
                self.task.finish(withdrawn)
            if Lifecycle.current is self:
                Lifecycle.current = None
            if self._drains:
                self.run_contained(self.task.drain)
        finally:
            self.task.detach()

    def give_way(self, withdrawn: bool = True) -> None:
        """Finish for another task's sake. Only the job's exit may wait for the server."""
        self._drains = False
        self.close(withdrawn)
        atexit.register(self.run_contained, self.task.drain)
        os.register_at_fork(after_in_child=self.task.disown)

    def restart_step(self) -> None:
        """End the step, and begin another with the same number."""
        with self._guard():
            self._begin_step(self.task.step)

    def fail(self, error: BaseException) -> None:
        pass_on_if_the_jobs(error)
        self.active = False
        self.task.fail(error)

    @abstractmethod
    def _watch_steps(self) -> Watcher:
        """Have `_on_training` called at each update, and at the forward pass that follows."""

    def _is_data_worker(self) -> bool:
        return False

    def _set_hooks(self, installed: bool) -> None:
        self._hooks.set(installed)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Contain our own errors, and afterwards bring the hooks in line with the state."""
        try:
            yield
        except Exception as error:
            self.fail(error)
        self.refresh_hooks()

    def _update_state(self) -> None:
        """Work out whether the hooks should be in."""
        task, watcher = self.task, self._watcher
        awaits_step = watcher is not None and watcher.awaits_graph
        wanted = task.wanted or (awaits_step and task.wants(task.step + 1))
        self.active = wanted and not self.paused

    def _update_hooks(self) -> None:
        self._update_state()
        if self.may_have_hooks():
            self._set_hooks(self.active)
            if self.task.over and not self._hooks.installed:
                self._stop_watching()

    def may_have_hooks(self) -> bool:
        """Return whether the calling thread may."""
        return threading.get_ident() == self._thread

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.remove()

    def _join(self) -> bool:
        if self._is_data_worker():
            self.task.disown()
        elif self.launched and self.task.is_undecided(self.trains):
            return False
        self.task.join()
        return self.task.wanted

    def _on_training(self, step_begins: bool) -> None:
        with self._guard():
            self.trains = True
            self._join()
            if step_begins:
                self._begin_step(self.task.step + 1)
        with self._guard():
            self.task.note_training()

    def _begin_timed_step(self) -> None:
        """Begin the next step of a job that has none of its own, or none as yet."""
        with self._guard():
            self._explicit_steps = self.task.step + 1
            self._begin_step(self._explicit_steps)

    def _begin_step(self, step: int) -> None:
        self._end_step()
        self.task.begin_step(step)

    @abstractmethod
    def _end_step(self) -> None:
        """Do what is left of the step that is about to end, and forget its names."""

    def _leave_to_parent(self) -> None:
        was_running = not self.task.finished
        with self._guard():
            self.task.disown()
        Lifecycle.current = None
        self.task.note_fork(was_running)


@cache
def watch_process() -> None:
    """Register the handlers of exit and fork, once, since the second cannot be taken back."""

    def at_exit() -> None:
        if Lifecycle.current is not None:
            Lifecycle.current.task.note_exit()
            Lifecycle.current.close()

    def in_forked_child() -> None:
        lineage.note_fork()
        Lifecycle.started_by_script = False
        if Lifecycle.current is not None:
            Lifecycle.current._leave_to_parent()

    atexit.register(at_exit)
    os.register_at_fork(after_in_child=in_forked_child)
