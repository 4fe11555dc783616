"""Decides whether a child process of a PyTorch job is a rank, or a helper to leave alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch

from probe_agent.online import gaps
from probe_agent.online.task import ChildState, current_task
from probe_agent.online.workers import Workers
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.module_hooks import ModuleHook
from probe_agent.pytorch.online.capture import Capture
from probe_agent.runtime import lineage, log
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.patches import Function, Patch
from probe_agent.settings import Settings


class Child:
    """A child process that waits to be given its work, or to run a model.

    It has no hook on any operator. The signs of a model are a call of a module with weights, and a
    backward pass.
    """

    _current: ClassVar[Child | None] = None

    def __init__(self, settings: Settings, launched: bool) -> None:
        """Unless the parent was `launched`, the child is checked only while its block is."""
        if Child._current is not None:  # The parent's, before the fork.
            Child._current._remove()
        Child._current = self
        self._settings = settings
        self._launched = launched
        self._starts = [
            Patch(module.BaseProcess, "_bootstrap", self._watching_start)
            for module in lineage.process_modules()
        ]
        self._backward = Patch(torch.Tensor, "backward", self._watching_backward)
        self._forward = ModuleHook(self._before_forward)
        for patch in (*self._starts, self._backward):
            patch.apply()
        if Workers.current is not None and Workers.current.started_in == os.getpid():
            self._remove()
            self._begin(ChildState.RANK)

    def start(self) -> None:
        """Begin or stop watching, now that the process's role is known."""
        role = lineage.role()
        if role is Role.DATA_WORKER:
            self._remove()
        elif role in (Role.NUMBERED, Role.OTHER_CHILD) and not self._is_held():
            if role is Role.NUMBERED:
                self._remove()
            self._begin(ChildState.RANK if role is Role.NUMBERED else ChildState.UNTIL_MODEL_WORK)

    def _is_held(self) -> bool:
        """Whether the parent's debugger is stopped, or its block is over."""
        workers = None if self._launched else Workers.current
        return workers is not None and (workers.is_paused or workers.has_ended)

    def _remove(self) -> None:
        self._forward.remove()
        for patch in (*self._starts, self._backward):
            patch.undo()

    def _begin(self, state: ChildState) -> None:
        # A block's check wins over the launcher's dump, as it has in the parent.
        is_free = Lifecycle.current is None or not (self._launched or current_task())
        if is_free and not Lifecycle.started_by_script:
            Capture.begin(self._settings, launched=True)
        if isinstance(capture := Lifecycle.current, Capture) and capture.launched:
            capture.task.child_state = state

    def _on_model(self) -> None:
        workers = Workers.current
        if lineage.role() is Role.STARTING or (workers and workers.is_paused):
            return
        self._remove()
        if workers and not workers.is_head and workers.has_ended:
            log.say("a child process runs a model after the agent's block, and is not checked")
            return
        if workers and not workers.is_head and (unused := _unused_debugger()):
            unused._leave_to_parent()
            Lifecycle.started_by_script = False
        self._begin(ChildState.RANK)

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        self._contain(lambda: self._on_model() if _has_weights(module) else None)

    def _watching_backward(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not compat.is_compiling():
                self._contain(self._on_model)
            return original(*args, **kwargs)

        return backward

    def _watching_start(self, original: Function) -> Function:
        def bootstrap(child: Any, *args: Any, **kwargs: Any) -> Any:
            lineage.note_start(child)
            self._contain(self.start)
            return original(child, *args, **kwargs)

        return bootstrap

    def _contain(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            pass_on_if_the_jobs(error)
            self._remove()
            gaps.leave_failure(self._settings, error)


def _unused_debugger() -> Capture | None:
    """Return a debugger that a spawned child made as it imported the script, and never started."""
    own = Lifecycle.current
    is_idle = isinstance(own, Capture) and own.paused and not (own.launched or own.task.joined)
    return cast(Capture, own) if is_idle else None


def _has_weights(module: torch.nn.Module) -> bool:
    """Whether it has any. A frozen script and a quantised layer keep theirs out of sight."""
    return isinstance(module, torch.jit.ScriptModule) or any(
        "_packed_params" in part._modules or any(w is not None for w in part._parameters.values())
        for part in torch.nn.Module.modules(module)
    )
