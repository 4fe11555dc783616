"""Recovers how the job passed a function's arguments.

PyTorch's Python functions report most arguments by keyword, defaults included. msprobe records them
as the caller wrote them, and names its rows after that, so only the same form can be compared.
"""

import dis
import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def as_written(
    args: Sequence[Any], kwargs: Mapping[str, Any], reporter: FrameType | None
) -> Arguments:
    """`reporter` is the frame that called the mode. Where in doubt, nothing is changed."""
    if not kwargs or reporter is None or reporter.f_code.co_name != "handle_torch_function":
        return args, kwargs
    inner = reporter.f_back
    caller = inner and inner.f_back
    if caller and caller.f_code.co_filename.endswith("_jit_internal.py"):  # As for `max_pool2d`.
        caller = caller.f_back
    if inner is None or caller is None:
        return args, kwargs
    function = inner.f_globals.get(inner.f_code.co_name)
    form = _forms(caller.f_code).get(caller.f_lasti)
    if form is None or getattr(function, "__code__", None) is not inner.f_code:
        return args, kwargs
    defaults, (count, keywords) = _defaults(function), form
    given = {**dict(zip(defaults, args, strict=False)), **kwargs}
    positional = list(defaults)[:count]
    written = {*positional, *keywords}
    dropped = given.keys() - written
    if (
        len(given) != len(args) + len(kwargs)
        or len(written) != count + len(keywords)
        or not written <= given.keys()
        or not all(key in defaults and given[key] is defaults[key] for key in dropped)
    ):
        return args, kwargs
    return [given[key] for key in positional], {key: given[key] for key in keywords}


@lru_cache(maxsize=1024)
def _defaults(function: Any) -> dict[str, object]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.VAR_POSITIONAL}


@lru_cache(maxsize=4096)
def _forms(code: CodeType) -> dict[int, tuple[int, tuple[str, ...]]]:
    """For each offset within a call instruction: how many go by position, and the keywords."""
    forms = {}
    constant: Any = ()
    pending: Any = ()
    for step, following in pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_CONST":
            constant = step.argval
        elif step.opname == "KW_NAMES":  # Python 3.11 and 3.12.
            pending = code.co_consts[step.arg or 0]
        elif step.opname in ("CALL", "CALL_FUNCTION", "CALL_METHOD", "CALL_KW", "CALL_FUNCTION_KW"):
            keywords, pending = constant if step.opname.endswith("_KW") else pending, ()
            for offset in range(step.offset, following.offset, 2):
                forms[offset] = ((step.arg or 0) - len(keywords), keywords)
    return forms
