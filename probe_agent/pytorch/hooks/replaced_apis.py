"""Deals with the functions that a job has put in place of PyTorch's, as in `F.softmax = wrapper`.

PyTorch gives a mode the function that has the API's public name at that moment. So when the
wrapper calls the original, a mode is given the wrapper, and calling that would apply it twice.
"""

import gc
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

NATIVE_TYPES = frozenset(
    {BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType}
)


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


def is_upload(function: Any) -> bool:
    """Whether it is `Tensor.npu`, which tells a mode `non_blocking=False` whatever it was given."""
    return type(function) is FunctionType and function.__code__.co_name == "wrap_tensor_to"


def upload_keywords(function: Any, kwargs: Any, frame: FrameType | None) -> Any:
    """Return what the job gave `Tensor.npu`, whose frame is the nearest from `frame` outwards."""
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    if frame is None or "non_blocking" not in frame.f_locals:
        return kwargs
    return {**kwargs, "non_blocking": frame.f_locals["non_blocking"]}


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
