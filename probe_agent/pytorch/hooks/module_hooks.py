"""Hooks on every module's call and every optimizer's update, on any thread, but not in traced code.

PyTorch's own global module hooks cost ten times as much, and make `torch.compile` warn and compile
again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import current
from probe_agent.runtime.patches import Function, Patch


class ModuleHook:
    """A hook that is installed as it is made. `before` gets the module and its arguments.

    It must never raise.
    """

    installed: ClassVar[dict["ModuleHook", None]] = {}  # In order. Any thread may change it.

    def __init__(self, before: Callable[[torch.nn.Module, Any], None]) -> None:
        self.before = before
        _patch_if_needed()
        ModuleHook.installed[self] = None

    def remove(self) -> None:
        ModuleHook.installed.pop(self, None)
        _unpatch_if_unused()


class PassHook:
    """A hook that is installed as it is made, on the calls of modules that are inside no other.

    `before` gets the module, its arguments and its keywords, and must never raise. This is where a
    thread's modes come and go. `before_update` is called likewise, before an optimizer's update.
    """

    installed: ClassVar[dict["PassHook", None]] = {}

    def __init__(
        self,
        before: Callable[[torch.nn.Module, Any, Any], None],
        before_update: Callable[[torch.optim.Optimizer], None] | None = None,
    ) -> None:
        self.before = before
        self.before_update = before_update
        if before_update is not None:
            _register_for_updates()
        _patch_if_needed()
        PassHook.installed[self] = None

    def remove(self) -> None:
        PassHook.installed.pop(self, None)
        _unpatch_if_unused()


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
    """Register the hooks for good: `step` raises if a hook is removed while it runs its hooks."""
    compat.skip_our_frames()
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


def _before_update(optimizer: torch.optim.Optimizer, *ignored: object) -> None:
    if not compat.is_compiling() and current.thread.module is None:
        for hook in tuple(PassHook.installed):
            if hook.before_update is not None:
                hook.before_update(optimizer)


def _after_update(optimizer: torch.optim.Optimizer, *ignored: object) -> None:
    if not compat.is_compiling():
        for hook in tuple(UpdateHook.installed):
            hook.after(optimizer)


def _patch_if_needed() -> None:
    if not (ModuleHook.installed or PassHook.installed):
        compat.skip_our_frames()
        compat.change_module_call(_PATCH.apply)


def _unpatch_if_unused() -> None:
    if not (ModuleHook.installed or PassHook.installed):
        compat.change_module_call(_PATCH.undo)


def _with_hooks(original: Function) -> Function:
    is_compiling, module_hooks = compat.is_compiling, ModuleHook.installed
    is_stock = compat.is_stock_module_call(original)

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        thread = current.thread
        watched = thread.watched_pass
        if watched is not None and id(module) not in watched.layers:
            watched = None
        if thread.unwatched and not module_hooks and watched is None:
            # Every module's call comes this way, so it replaces PyTorch's frame and adds none.
            if is_stock and module._compiled_call_impl is None:
                return module._call_impl(*args, **kwargs)
            return original(module, *args, **kwargs)
        if module_hooks:
            for hook in tuple(module_hooks):
                hook.before(module, args)
        if (outer := thread.module) is None:
            thread.watched_pass = None
            for pass_hook in tuple(PassHook.installed):
                pass_hook.before(module, args, kwargs)
            watched = thread.watched_pass
        loops = thread.loops
        try:
            thread.module, thread.unwatched = module, not thread.has_modes
            if watched is not None:
                watched.enter(module, args, kwargs)
            if is_stock and module._compiled_call_impl is None:
                result = module._call_impl(*args, **kwargs)
            else:
                result = original(module, *args, **kwargs)
            if watched is not None:
                watched.leave(module, result)
            return result
        finally:
            if thread.loops != loops:
                outer = None
            if outer is None:
                thread.watched_pass = None
            thread.module, thread.unwatched = outer, outer is not None and not thread.has_modes
            if outer is None and (after := thread.after_pass) is not None:
                thread.after_pass = None
                after()

    return call


_PATCH = Patch(torch.nn.Module, "__call__", _with_hooks)
