"""Hooks that run before every call of a module, on any thread, except in traced code.

PyTorch's own global hooks cost ten times as much, and make `torch.compile` warn and compile again.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function, Patch


class ModuleHook:
    """Making one installs it. `before` is given the module and its arguments, and never raises."""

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


def _with_hooks(original: Function) -> Function:
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiling():
            for hook in tuple(ModuleHook.installed):
                hook.before(module, args)
        return original(module, *args, **kwargs)

    return call


_PATCH = Patch(torch.nn.Module, "__call__", _with_hooks)
