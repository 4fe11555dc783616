"""A place to put the modes in or take them out, in a step that goes on and on."""

import sys
from collections.abc import Callable
from types import FrameType

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from probe_agent.pytorch.dynamo import is_compiling
from probe_agent.pytorch.steps import compiled_functions


class Doorbell:
    """Rings before each call of a module that is inside no other.

    Any deeper, and a checkpoint's forward and its recomputation could take different paths.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._call = torch.nn.Module._call_impl.__code__
        self._hook: RemovableHandle | None = None

    def set(self, installed: bool) -> None:
        if not installed and self._hook is not None:
            self._hook.remove()
            self._hook = None
        # Each new global hook would make `torch.compile` compile again.
        elif installed and self._hook is None and not compiled_functions():
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: object, args: object) -> None:
        if is_compiling():
            return
        frame: FrameType | None = sys._getframe()
        depth = 0
        while frame is not None and depth < 2:
            depth += frame.f_code is self._call
            frame = frame.f_back
        if depth < 2:
            self._ring()
