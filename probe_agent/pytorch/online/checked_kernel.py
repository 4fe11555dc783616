"""`checked_kernel`: for a function whose work never reaches PyTorch's dispatcher."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.capture import Capture
from probe_agent.pytorch.online.device_graphs.recording import Recording
from probe_agent.pytorch.online.outside_kernels.calls import binder_of, custom_operator
from probe_agent.pytorch.operators import Operator
from probe_proto.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def checked_kernel(function: Function, /) -> Function: ...
@overload
def checked_kernel(
    *, name: str | None = None, writes: str | Iterable[str] = ()
) -> Callable[[Function], Function]: ...
def checked_kernel(
    function: Any = None, /, *, name: str | None = None, writes: str | Iterable[str] = ()
) -> Any:
    """Have each call of a function, such as one that launches a Triton kernel, checked as one.

        @checked_kernel(writes="out")
        def scale(x, factor, out): ...

    The server needs a plugin with a reference for `custom.<name>`. `name` is the function's own by
    default, and `writes` names the arguments that it may change. With no agent running, the
    function is simply called.
    """
    if function is None:
        return lambda function: _wrap(function, name, writes)
    return _wrap(function, name, writes)


def _wrap(function: Function, name: str | None, writes: str | Iterable[str]) -> Function:
    if not callable(function):
        raise UsageError('checked_kernel takes a function; give a name as name="..."')
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UsageError(
            f"{function!r} does not name its arguments; decorate a Python function that calls it"
        ) from None
    written = frozenset([writes] if isinstance(writes, str) else writes)
    operator = _describe(name or getattr(function, "__name__", ""), signature, written)
    bind = binder_of(signature)

    compat.skip_our_frames()

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or not (observer := Recording.running() or Capture.running()):
            return function(*args, **kwargs)
        if (arguments := bind(args, kwargs)) is None:
            return function(*args, **kwargs)
        return observer.run_kernel(operator, arguments, lambda: function(*args, **kwargs))

    return cast(Function, wrapper)


def _describe(name: str, signature: inspect.Signature, written: frozenset[str]) -> Operator:
    parameters = signature.parameters
    for word in (name, *parameters):
        if not re.fullmatch(r"[A-Za-z_]\w{0,99}", word, re.ASCII):
            raise UsageError(f"checked_kernel cannot send the name {word!r}; use an ASCII name")
    if unknown := written - parameters.keys():
        raise UsageError(f"writes has {min(unknown)!r}, but {name} takes {', '.join(parameters)}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        raise UsageError(f"{name} takes **keywords; name each argument, so that it can be sent")
    return custom_operator(name, "default", tuple(parameters), written)
