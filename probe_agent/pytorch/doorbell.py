"""A hook before modules that lets sampling pause and resume within a long step."""

import sys
from collections.abc import Callable
from types import FrameType

import torch

from probe_agent.pytorch.dynamo import in_compiled_function
from probe_agent.pytorch.module_hooks import ModuleHook
from probe_agent.pytorch.steps import compiled_functions


class Doorbell:
    """Rings before each call of a module that is inside no other.

    Any deeper, and a checkpoint's forward and its recomputation could take different paths.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._call = torch.nn.Module._call_impl.__code__
        self._hook: ModuleHook | None = None

    def set(self, installed: bool) -> None:
        if not installed and self._hook is not None:
            self._hook.remove()
            self._hook = None
        # A compiled function would be compiled again for the time without the modes.
        elif installed and self._hook is None and not compiled_functions():
            self._hook = ModuleHook(self._before_forward)

    def _before_forward(self, module: object, args: object) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self._call:
            frame = frame.f_back
        if frame is None and not in_compiled_function():
            self._ring()
