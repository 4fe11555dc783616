"""Puts our modes at the bottom of PyTorch's stacks, and takes them out again.

Steps begin and end inside the job's own `with` blocks, so a plain push or pop could swap our mode
for one of theirs. At the bottom, ours also sees only the kernels that really run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _pop_mode


@dataclass(frozen=True)
class ModeStack:
    """One of the two stacks, which belong to the calling thread."""

    length: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def insert(self, mode: object, below_everything: bool = False) -> None:
        # PyTorch insists that a default device stays at the very bottom.
        modes = self._users()
        keep = int(bool(modes) and isinstance(modes[0], DeviceContext) and not below_everything)
        self._replace(len(modes) - keep, [mode, *modes[keep:]])

    def remove(self, mode: object) -> None:
        modes = self._users()
        for index, other in enumerate(modes):
            if other is mode:
                self._replace(len(modes) - index, modes[index + 1 :])
                return

    def _users(self) -> list[Any]:
        """PyTorch's own modes, such as that of fake tensors, have fixed places below these."""
        modes = [self.at(index) for index in range(self.length())]
        return [mode for mode in modes if getattr(mode, "_mode_key", None) is None]

    def _replace(self, count: int, modes: list[Any]) -> None:
        for _ in range(count):
            self.pop()
        for mode in modes:
            self.push(mode)


FUNCTION_MODES = ModeStack(
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
    torch._C._push_on_torch_function_stack,
    torch._C._pop_torch_function_stack,
)
DISPATCH_MODES = ModeStack(
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
    torch._C._push_on_torch_dispatch_stack,
    _pop_mode,
)
