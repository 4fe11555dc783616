"""Puts our modes at the bottom of PyTorch's stacks, and takes them out again.

Steps begin and end inside the job's own `with` blocks, so a plain push or pop could swap our mode
for one of theirs. At the bottom, ours also sees only the kernels that really run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function, Patch

PYTHON_KEYS = (compat.DispatchKey.Python, compat.DispatchKey.PythonTLSSnapshot)


@dataclass(frozen=True)
class ModeStack:
    """One of the two stacks, which belong to the calling thread."""

    length: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def insert(self, mode: object, below_everything: bool = False) -> None:
        modes = self._users()
        keep = int(bool(modes) and _must_stay_lowest(modes[0]) and not below_everything)
        self._replace(len(modes) - keep, [mode, *modes[keep:]])

    def insert_above_ours(self, mode: object) -> None:
        modes = self._users()
        theirs = [other for other in modes if not is_ours(type(other).__module__)]
        self._replace(len(modes), [*(m for m in modes if m not in theirs), mode, *theirs])

    def remove(self, mode: object) -> bool:
        """Return False if it is not there, as while the job has set all modes aside."""
        modes = self._users()
        for index, other in enumerate(modes):
            if other is mode:
                self._replace(len(modes) - index, modes[index + 1 :])
                return True
        return False

    def holds(self, mode: object) -> bool:
        return any(self.at(index) is mode for index in range(self.length()))

    def _users(self) -> list[Any]:
        """Return all but PyTorch's own modes, as for fake tensors, whose places below are fixed."""
        modes = [self.at(index) for index in range(self.length())]
        return [mode for mode in modes if getattr(mode, "_mode_key", None) is None]

    def _replace(self, count: int, modes: list[Any]) -> None:
        for _ in range(count):
            self.pop()
        for mode in modes:
            self.push(mode)


FUNCTION_MODES = ModeStack(*compat.FUNCTION_STACK)
DISPATCH_MODES = ModeStack(*compat.DISPATCH_STACK)


def _must_stay_lowest(mode: object) -> bool:
    return (
        isinstance(mode, compat.DeviceContext)
        and compat.default_device_is_lowest()
        and compat.is_default_device(mode)
    )


@cache
def follow_default_devices() -> None:
    """Keep our function mode lowest when a default device ends, for the life of the process.

    Call this before a function mode goes in. A default device that ends inside `with
    torch.device(...)` puts that block's mode back at the bottom. The block would then end by taking
    ours from the top, and its device would stay.
    """
    if compat.default_device_is_lowest():
        Patch(compat.DeviceContext, "__exit__", _then_lowering_ours).apply()


def _then_lowering_ours(original: Function) -> Function:
    def call(*args: Any) -> Any:
        result = original(*args)
        if not compat.is_compiling():
            for mode in reversed([FUNCTION_MODES.at(at) for at in range(FUNCTION_MODES.length())]):
                if is_ours(type(mode).__module__):
                    FUNCTION_MODES.remove(mode)
                    FUNCTION_MODES.insert(mode)
        return result

    return call


@cache
def follow_key_guards() -> None:
    """Keep the dispatch keys in line with the stack of modes, for the life of the process.

    Call this before a dispatch mode goes in. The first mode on the stack switches `PYTHON_KEYS` on,
    and the last to go switches them off. A guard such as `inference_mode` ends by restoring the
    keys, but not the stack. If our mode left inside it, PyTorch then fails an assertion. If ours
    came, no mode is called, nor the job's next.
    """
    for guard, method in compat.KEY_GUARDS:
        Patch(guard, method, _then_matching_keys).apply()


def _then_matching_keys(original: Function) -> Function:
    def call(*args: Any) -> Any:
        result = original(*args)
        count = DISPATCH_MODES.length()
        if compat.is_key_included(PYTHON_KEYS[0]) != bool(count) and all(
            is_ours(type(DISPATCH_MODES.at(index)).__module__) for index in range(count)
        ):
            for key in PYTHON_KEYS:
                compat.set_key_included(key, bool(count))
        return result

    return call


def is_ours(module: str) -> bool:
    return module.startswith("probe_agent.")
