"""Deals with the functions that a job has put in place of PyTorch's, as in `F.softmax = wrapper`.

PyTorch gives a mode the function that has the API's public name at that moment. So when the
wrapper calls the original, a mode is given the wrapper, and calling that would apply it twice.
"""

import gc
import os
import sys
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.api_names import namespaces
from probe_agent.runtime import log
from probe_proto import torch_apis

NATIVE_TYPES = frozenset(
    {BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType}
)
_DEPTH = 6
_MOST_CODES = 20_000


def original_of(function: Any, caller: FrameType | None) -> Any:
    """Return the function that has turned to a mode. `caller` is the frame that called the mode."""
    if is_torchs_own(function):
        return function
    methods = vars(torch.Tensor)
    if caller is None or caller.f_code is not torch.overrides.handle_torch_function.__code__:
        # C++ looks a method up by its plain name, also when the job used an operator.
        names = sorted((n for n, m in list(methods.items()) if m is function), reverse=True)
        return getattr(torch.Tensor.__base__, names[0], function) if names else function
    if (frame := caller.f_back) is not None and _is_torchs(frame.f_globals):
        for name in frame.f_code.co_names:
            if frame.f_globals.get(name) is function or methods.get(name) is function:
                return _function_with(frame.f_code) or function
    return function


def is_torchs_own(function: Any) -> bool:
    """Return whether it is an operator, or a function that PyTorch has written in Python."""
    if type(function) is FunctionType:
        return _is_torchs(function.__globals__)
    return isinstance(function, compat.OpOverload | compat.OpOverloadPacket)


def _is_torchs(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("torch.")


@lru_cache(maxsize=1024)
def _function_with(code: CodeType) -> FunctionType | None:
    """Search for a frame's function, which only the job's wrapper may still refer to."""
    return next((f for f in gc.get_referrers(code) if type(f) is FunctionType), None)


class ReplacedApis:
    """A notice in the job's log of each replacement that `--unit api` does not check whole."""

    def __init__(self) -> None:
        self._seen: set[CodeType] = set()

    def mention_any_around(self, frame: FrameType | None) -> None:
        if len(self._seen) > _MOST_CODES:
            return
        for _ in range(_DEPTH):
            if frame is None:
                return
            if frame.f_code not in self._seen:
                self._seen.add(frame.f_code)
                if api := _api_replaced_by(frame.f_code):
                    log.say_once(
                        f"replaced-{api}",
                        f"the job has replaced {api} with a function of its own; each API that "
                        "it calls is checked whole, but its own result is not",
                    )
            frame = frame.f_back


def _api_replaced_by(code: CodeType) -> str:
    # torch_npu's replacements are part of PyTorch as an NPU's job knows it.
    packages = (sys.modules.get(name) for name in ("torch", "torch_npu", "probe_agent"))
    folders = tuple(path + os.sep for each in packages for path in getattr(each, "__path__", ()))
    if code.co_filename.startswith(folders):
        return ""
    for prefix, namespace in {**namespaces(), "Tensor": torch.Tensor}.items():
        for name, function in list(vars(namespace).items()):
            replaces = type(function) is FunctionType and function.__code__ is code
            if replaces and torch_apis.is_whole(f"{prefix}.{name}"):
                return f"{prefix}.{name}"
    return ""
