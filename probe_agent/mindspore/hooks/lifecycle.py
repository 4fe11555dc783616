"""A task's life in a MindSpore process, where the hooks are wrappers."""

import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.hooks import catalog, gradients
from probe_agent.mindspore.hooks.cells import Cells
from probe_agent.mindspore.hooks.step_library import StepHooks
from probe_agent.mindspore.hooks.steps import StepWatcher
from probe_agent.mindspore.hooks.wrappers import ApiCall, Cell, Leave, Observer, registry
from probe_agent.runtime.lifecycle import AnyTask, Lifecycle

Result = TypeVar("Result")


class _Wrappers:
    def __init__(self, observer: Observer) -> None:
        self.installed = False
        self._observer = observer

    def set(self, installed: bool) -> None:
        if installed or self.installed:
            self.installed = installed
            registry.observer = self._observer if installed else None
            registry.refresh()


class TaskObserver(Lifecycle[AnyTask]):
    """The base of each task's `Observer` under MindSpore. Making one makes it the process's."""

    def __init__(self, task: AnyTask, launched: bool, manual: bool) -> None:
        self._cells = Cells()
        self._passes = gradients.Passes(self._contain)
        self._step_hooks = StepHooks()
        self._counters: Counter[str] = Counter()
        self._joined = False
        self.make_room()
        Lifecycle.current = self
        registry.observer = registry.resume_hook = registry.on_unseen = registry.gradients = None
        registry.thread = threading.get_ident()
        registry.refresh()
        super().__init__(task, _Wrappers(self), launched, manual)

    def close(self, withdrawn: bool = False) -> None:
        super().close(withdrawn)
        with self._guard():
            self._step_hooks.close()

    def name_modules(self, model: object) -> None:
        if not self.task.over:
            self._cells.use(model)

    # What the wrappers report.

    def enter_api(self, call: ApiCall) -> Leave | None:
        return self._enter(partial(self._enter_api, call))

    def enter_cell(self, cell: Cell, args: Any, kwargs: Any) -> Leave | None:
        depth = len(self._cells.running)
        inner = self._enter(partial(self._enter_cell, cell, args, kwargs))

        def leave(returned: list[Any]) -> None:
            try:
                if inner is not None:
                    inner(returned)
            finally:
                self._leave_cell(depth)

        return leave

    def enter_jit(self, name: str, args: Any, kwargs: Any) -> Leave | None:
        return self._enter(lambda: self._begin_jit(name, args, kwargs) if self._join() else None)

    def backward(self) -> AbstractContextManager[None]:
        return self._passes.running()

    # What each task decides.

    @abstractmethod
    def _begin_api(self, call: ApiCall) -> Leave | None:
        """Begin a call that computes, in a chosen rank and step."""

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> Leave | None:
        return None

    def _begin_cell(self, cell: Cell, path: str, args: Any, kwargs: Any) -> Leave | None:
        return None

    def _count_not_computing(self) -> None:
        return None

    def _leave_cell(self, depth: int) -> None:
        del self._cells.running[depth:]

    # Inside.

    def _numbered(self, label: str) -> str:
        """Return a name such as `Mint.add.3`, for the step's next call of that API."""
        self._counters[label] += 1
        return f"{label}.{self._counters[label] - 1}"

    def _enter_api(self, call: ApiCall) -> Leave | None:
        on_numbers = call.primitive is not None and not values.tensors_in(call.args)
        if on_numbers or not catalog.computes(call.api, call.args):
            self._count_not_computing()
        elif self._join():
            if runtime.tracer():
                return self._begin_jit(call.api.name, None, {})
            return self._begin_api(call)
        return None

    def _enter_cell(self, cell: Cell, args: Any, kwargs: Any) -> Leave | None:
        path = self._cells.enter(cell, recomputing=bool(self._passes))
        return None if runtime.tracer() else self._begin_cell(cell, path, args, kwargs)

    def _enter(self, begin: Callable[[], Leave | None]) -> Leave | None:
        """Contain both the beginning of a call and its end."""
        if (leave := self._contain(begin)) is None:
            return None
        return lambda returned: self._contain(partial(leave, returned))

    def _contain(self, action: Callable[[], Result]) -> Result | None:
        """Work on the job's tensors, unseen by the wrappers, if calls are wanted."""
        try:
            if self.active and self.task.wanted:
                inside, registry.inside = registry.inside, True
                try:
                    return action()
                finally:
                    registry.inside = inside
        except Exception as error:
            self.fail(error)
            self.refresh_hooks()
        return None

    def _join(self) -> bool:
        if runtime.is_scheduler():
            self.task.disown()
        wanted = super()._join()
        self._joined = self._joined or wanted or self.trains or not self.launched
        self._tell_step_hooks()
        return wanted

    def _update_hooks(self) -> None:
        super()._update_hooks()
        self._tell_step_hooks()

    def _tell_step_hooks(self) -> None:
        if self._joined and not self.paused and not self.task.over:
            self._step_hooks.begin(self.task.step)

    def _watch_steps(self) -> StepWatcher:
        return StepWatcher(self._on_training, self.run_contained)

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        if self.task.wanted:
            registry.refresh(renew=True)

    def _end_step(self) -> None:
        self._step_hooks.end()
        self._cells.begin_step()
        self._counters.clear()

    def _leave_to_parent(self) -> None:
        self._step_hooks.disown()
        super()._leave_to_parent()
