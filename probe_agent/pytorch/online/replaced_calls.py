"""`--unit api`: sends a call of the job's own function that stands in for one of PyTorch's.

A patch such as `F.scaled_dot_product_attention = redirected` is then judged by what that API means.
No mode sees such a function. It is noticed on the stack at its first API call, where its frame
still has its arguments, and a profile function sees it return.
"""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from probe_agent.dump.function_traits import writes_first_argument
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.api_names import namespaces
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.online.api_capture import as_run, drops_out
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime import log
from probe_proto import torch_apis
from probe_proto.call import Call
from probe_proto.torch_values import PLAIN_TYPES, tensors_in

_DEPTH = 6
# How a function changes a dictionary or a list of arguments, short of giving its name to another.
_CHANGING_METHODS = frozenset({"pop", "update", "setdefault", "clear", "append", "insert"})
_CHANGING_INSTRUCTIONS = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR"})
_CHANGED = "the job's function in its place changed its arguments before they could be read"
_Send = Callable[[object], None]
_Arguments = tuple[list[Any], dict[str, Any]]


class ReplacedCalls:
    """`Capture` tells it of each API call, on any thread."""

    def __init__(
        self, kernels: Kernels, labels: Labels, contain: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._kernels = kernels
        self._labels = labels
        self._contain = contain

    def take_any_around(self, frame: FrameType | None, inner: tuple[str, int]) -> None:
        """Take the call of a replacement, if the API `inner` is the first that it calls."""
        profile = sys.getprofile()
        if isinstance(profile, _AtReturn) or (found := _outermost_replacement(frame)) is None:
            return
        if profile is None:
            send = self._contain(partial(self._take, *found, inner))
            sys.setprofile(_AtReturn(found[1], partial(self._send, send)))
        else:
            text = f"the job has replaced {found[0]}, whose result is not checked under a profiler"
            log.say_once(f"replaced-{found[0]}", text)

    def _take(
        self, api: str, frame: FrameType, function: Any, inner: tuple[str, int]
    ) -> _Send | None:
        args, kwargs = _arguments(api, frame, function)
        tensors = tensors_in(args, *kwargs.values())
        is_plain = bool(tensors) and all(type(tensor) in PLAIN_TYPES for tensor in tensors)
        if not is_plain or drops_out(api, args, kwargs) or compat.in_functorch_transform():
            return None
        in_place = writes_first_argument(api.rpartition(".")[2]) or kwargs.get("inplace")
        written = frozenset[int | str]({0, "out"} if in_place else {"out"})
        operator = Operator(api, api, "", True, False, False, written)
        # One that goes straight on to the original is the same call in the report.
        number = inner[1] if inner[0] == api else next(self._labels.counters[api])
        finish = self._kernels.take_replaced(f"{api}.{number}", operator, args, kwargs)
        if finish is None:
            return None
        if _may_have_changed_arguments(frame.f_code, frame.f_lasti):
            return partial(finish.send, _unread)
        return partial(finish.send, partial(as_run, compat.autocast_dtype(tensors[0].device.type)))

    def _send(self, send: _Send | None, result: object) -> None:
        if send is not None and result is not None:  # It is None too if the function raised.
            self._contain(partial(send, result))


class _AtReturn:
    """A profile function that passes on one frame's result, and removes itself."""

    def __init__(self, frame: FrameType, on_return: Callable[[object], None]) -> None:
        self._frame = frame
        self._on_return = on_return

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        if frame is self._frame and event == "return":
            sys.setprofile(None)
            self._on_return(result)


def _unread(call: Call) -> Call:
    return Call(call.operator, call.site, unreadable=_CHANGED)


def _outermost_replacement(frame: FrameType | None) -> tuple[str, FrameType, FunctionType] | None:
    found = None
    for _ in range(_DEPTH):
        if frame is None:
            break
        for api, owner, name in _places_of(frame.f_code):
            if _runs_in(function := vars(owner).get(name), frame):
                found = api, frame, function
        frame = frame.f_back
    return found


@lru_cache(maxsize=20_000)
def _places_of(code: CodeType) -> list[tuple[str, Any, str]]:
    """Return each API whose name holds a function with this code, as it is first seen to run."""
    # torch_npu's replacements are part of PyTorch as an NPU's job knows it.
    packages = (sys.modules.get(name) for name in ("torch", "torch_npu", "probe_agent"))
    folders = tuple(path + os.sep for each in packages for path in getattr(each, "__path__", ()))
    if code.co_filename.startswith(folders):
        return []
    return [
        (f"{prefix}.{name}", owner, name)
        for prefix, owner in {**namespaces(), "Tensor": torch.Tensor}.items()
        for name, function in list(vars(owner).items())
        if type(function) is FunctionType
        and function.__code__ is code
        and torch_apis.is_whole(f"{prefix}.{name}")
    ]


def _runs_in(function: Any, frame: FrameType) -> bool:
    """One wrapper's code may stand in for many APIs, each with a closure of its own."""
    if type(function) is not FunctionType or function.__code__ is not frame.f_code:
        return False
    variables = inspect.getclosurevars(function).nonlocals
    return all(frame.f_locals.get(name) is value for name, value in variables.items())


def _arguments(api: str, frame: FrameType, function: FunctionType) -> _Arguments:
    """Return them as the API takes them. The replacement may have other names for them."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    passed_over: list[Any] = []  # Positional ones at their defaults, which the API may not know.
    known, values = _keywords(api), frame.f_locals
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        value = values.get(name)
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs.update(value if isinstance(value, Mapping) else {})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            args += value if isinstance(value, tuple) else ()
        elif name in known and parameter.default is not parameter.empty:
            kwargs[name] = value
        elif value is parameter.default:
            passed_over.append(value)
        elif parameter.kind is parameter.KEYWORD_ONLY or kwargs:
            kwargs[name] = value
        else:
            args, passed_over = [*args, *passed_over, value], []
    return args, {name: value for name, value in kwargs.items() if value is not None}


@lru_cache(maxsize=1024)
def _keywords(api: str) -> frozenset[str]:
    """The API itself is gone, but its operator mostly has the same names."""
    name = "_".join(api.split(".")[1:])
    schemas = compat.schemas_of(f"aten::{name}")
    return frozenset({"inplace", *(each.name for schema in schemas for each in schema.arguments)})


@lru_cache(maxsize=1024)
def _may_have_changed_arguments(code: CodeType, offset: int) -> bool:
    """Whether any instruction before `offset` could have, taken or not."""
    arguments = inspect.getargs(code)
    names = {*arguments.args, arguments.varargs, arguments.varkw}
    has_collections = arguments.varargs or arguments.varkw
    for instruction in dis.get_instructions(code):
        if instruction.offset >= offset:
            break
        word, operands = instruction.opname, set(_names_in(instruction))
        if word.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST")) and operands & names:
            return True
        if has_collections and (word in _CHANGING_INSTRUCTIONS or operands & _CHANGING_METHODS):
            return True
    return False


def _names_in(instruction: dis.Instruction) -> Iterator[str]:
    """From Python 3.13 on, one instruction may store a name and load another."""
    value = instruction.argval
    stored = value[: instruction.opname.count("STORE")] if isinstance(value, tuple) else (value,)
    return (name for name in stored if isinstance(name, str))
