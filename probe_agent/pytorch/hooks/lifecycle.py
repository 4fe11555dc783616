"""A task's life in a PyTorch process, where the hooks are modes."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from probe_agent.pytorch import compat, npu_graphs
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES
from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_agent.pytorch.hooks.steps import StepWatcher
from probe_agent.runtime.lifecycle import AnyTask, Lifecycle

Result = TypeVar("Result")
_Self = TypeVar("_Self", bound="ModeLifecycle[Any]")


class ModeLifecycle(Lifecycle[AnyTask]):
    """The base of each task's observer under PyTorch."""

    _hooks: Modes
    _watcher: StepWatcher | None

    @classmethod
    def begin(
        cls: type[_Self],
        settings: object,
        launched: bool = False,
        manual: bool = False,
        **more: Any,
    ) -> _Self:
        """Make one, as this process's task. The arguments are those of a subclass's constructor."""
        make: Callable[..., _Self] = cls
        cls.make_room()
        lifecycle = Lifecycle.current = make(settings, launched, manual, **more)
        return lifecycle

    def resume(self) -> None:
        """Begin on this thread. Modes that another has installed stay there, idle."""
        self._thread = threading.get_ident()
        super().resume()

    def pause(self) -> None:
        self._thread = threading.get_ident()
        super().pause()

    def before_api(self, function: Any, args: Any) -> None:
        if self._watcher is not None:
            self._watcher.before_api(function, args)

    def between_calls(self, function: Any) -> None:
        pass

    def _unseen_functions(self) -> int:
        """Return how many compiled functions to count for this step. Their kernels pass no hook."""
        return compat.compiled_functions() if self.task.wanted else 0

    def _contain(self, action: Callable[[], Result]) -> Result | None:
        """Work on the job's tensors from outside the kernel hook, if calls are wanted."""
        try:
            if self.active and self.task.wanted:
                if DISPATCH_MODES.length():
                    with unseen():
                        return action()
                with compat.DisableTorchFunction():  # The same, and this runs for every call.
                    return action()
        except Exception as error:
            self.fail(error)
        return None

    def _update_state(self) -> None:
        npu_graphs.watch()  # Also in steps that are left alone, where a graph may be captured.
        super()._update_state()

    def _watch_steps(self) -> StepWatcher:
        return StepWatcher(self._on_training, self._in_training_loop, self.run_contained)

    def _is_data_worker(self) -> bool:
        return torch.utils.data.get_worker_info() is not None

    def _in_training_loop(self) -> bool:
        return self.may_have_hooks() and compat.current_node() is None
