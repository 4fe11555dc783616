"""Keeps Dynamo from compiling the agent's own functions."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

is_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_dynamo_compiling", torch._utils.is_compiling
)
_skipped_modules: set[str] = set()


def in_compiler() -> bool:
    """Whether this thread is compiling or exporting, which runs the job's code on fake tensors."""
    guards: Any = sys.modules.get("torch._guards")
    return guards is not None and getattr(guards._TLS, "tracing_context", None) is not None


def in_compiled_function() -> bool:
    """Whether the caller is part of a compiled function, where that falls back to Python."""
    if "torch._dynamo" not in sys.modules:
        return False
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "get_eval_frame_callback"):
        return frames.get_eval_frame_callback() is not None
    frames.set_eval_frame(callback := frames.set_eval_frame(None))
    return callback is not None


def skip_our_frames() -> None:
    """Call this before a hook goes in.

    Where a compiled function falls back to Python, Dynamo compiles each function that is called,
    hooks included, and the job's call inside them. A skipped function can still be inlined, and
    the job's functions that it calls are compiled as they would be without it.
    """
    for name in [*sys.modules]:
        if name.startswith(("probe_agent.", "probe_proto.")) and name not in _skipped_modules:
            _skipped_modules.add(name)
            for code in _codes_in(vars(sys.modules[name]), name):
                _skip(code)


def _codes_in(namespace: Any, module: str) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        if isinstance(value, type):
            if value.__module__ == module:
                yield from _codes_in(vars(value), module)
            continue
        if isinstance(value, property):
            value = value.fget
        while callable(value) or isinstance(value, classmethod):
            if isinstance(value, FunctionType) and value.__globals__.get("__name__") == module:
                yield from _with_inner(value.__code__)
            value = getattr(value, "__wrapped__", None)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _skip(code: CodeType) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(code)
