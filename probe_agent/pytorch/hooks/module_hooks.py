"""Hooks on every module's call and every optimizer's update, on any thread, but not in traced code.

PyTorch's own global module hooks cost ten times as much, and make `torch.compile` warn and compile
again.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function, Patch


class ModuleHook:
    """A hook that is installed as it is made. `before` gets the module and its arguments.

    It must never raise.
    """

    installed: ClassVar[dict["ModuleHook", None]] = {}  # In order. Any thread may change it.

    def __init__(self, before: Callable[[torch.nn.Module, Any], None]) -> None:
        self.before = before
        if not ModuleHook.installed:
            compat.skip_our_frames()
            compat.change_module_call(_PATCH.apply)
        ModuleHook.installed[self] = None

    def remove(self) -> None:
        ModuleHook.installed.pop(self, None)
        if not ModuleHook.installed:
            compat.change_module_call(_PATCH.undo)


class UpdateHook:
    """A hook that is installed as it is made. `after` gets the optimizer, and must never raise."""

    installed: ClassVar[dict["UpdateHook", None]] = {}

    def __init__(self, after: Callable[[torch.optim.Optimizer], None]) -> None:
        self.after = after
        _register_for_updates()
        UpdateHook.installed[self] = None

    def remove(self) -> None:
        UpdateHook.installed.pop(self, None)


@cache
def _register_for_updates() -> None:
    """Register one hook for good: `step` raises if a hook is removed while it runs its hooks."""
    compat.skip_our_frames()
    register_optimizer_step_post_hook(_after_update)


def _after_update(optimizer: torch.optim.Optimizer, *ignored: object) -> None:
    if not compat.is_compiling():
        for hook in tuple(UpdateHook.installed):
            hook.after(optimizer)


class ResumeHook:
    """A forward pre-hook that lets sampling resume within a long step.

    It runs only for a module that is inside no other. Any deeper, and a checkpoint's forward and
    its recomputation could take different paths.
    """

    def __init__(self, resume: Callable[[], None]) -> None:
        self._resume = resume
        self._call = compat.module_call_code()
        self._hook: ModuleHook | None = None

    def set(self, installed: bool) -> None:
        if not installed and self._hook is not None:
            self._hook.remove()
            self._hook = None
        # A compiled function would be compiled again for the time without the modes.
        elif installed and self._hook is None and not compat.compiled_functions():
            self._hook = ModuleHook(self._before_forward)

    def _before_forward(self, module: object, args: object) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self._call:
            frame = frame.f_back
        if frame is None and not compat.in_compiled_function():
            self._resume()


def _with_hooks(original: Function) -> Function:
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiling():
            for hook in tuple(ModuleHook.installed):
                hook.before(module, args)
        return original(module, *args, **kwargs)

    return call


_PATCH = Patch(torch.nn.Module, "__call__", _with_hooks)
