"""The PyTorch functions that can be sent, and replayed, as a whole: `Functional.linear` and such.

Each is the Python face of an ATen operator, a function of `torch.nn.functional`, or an operator of
tensors. So a name from the wire reaches no function that loads, saves or configures anything.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch

_NAME = re.compile(r"(Functional|Tensor|VF|Torch)\.(?:(linalg|special|fft)\.)?(\w+)", re.ASCII)
_OPERATOR = re.compile(
    r"__([ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)"
    r"|lt|le|gt|ge|eq|ne|neg|abs|invert|getitem|setitem)__"
)
# Dumps and agents of earlier releases call these by an alias.
_OLD_NAMES = {"Torch.spmm": "mm", "Torch.dsmm": "mm"}
_CASTS = ("float", "half", "bfloat16")
_FUNCTIONAL_MODULES = ("torch", "torch.nn.functional", "torch._C._nn")
_KERNELS_ONLY = re.compile(
    # They move, allocate or address memory, which the server does not have.
    r"(to|copy|pin_memory|item|is_nonzero|set|resize\w*|(new_)?empty\w*|as_strided\w*|to_\w+"
    # They draw random numbers, or have rules that hold for their kernels alone.
    r"|rand\w*|grid_sample\w*"
    # Their defaults depend on the dtype, which the replay changes.
    r"|nan_to_num|pinv|pinverse|matrix_rank|lstsq)_?"
)


@lru_cache(maxsize=4096)
def resolve(name: str) -> Callable[..., Any] | None:
    """Return the function called `name`, or None if it is not checked as a whole."""
    if not (match := _NAME.fullmatch(name)):
        return None
    family, namespace, bare = match.groups()
    bare = _OLD_NAMES.get(name, bare)
    if (namespace and family != "Torch") or _KERNELS_ONLY.fullmatch(bare):
        return None
    if family == "Tensor" and (_OPERATOR.fullmatch(bare) or bare in _CASTS):
        function = getattr(torch.Tensor, bare, None)
    elif bare.startswith("_"):
        return None
    elif family == "Functional":
        function = vars(torch.nn.functional).get(bare)
        if getattr(function, "__module__", "") not in _FUNCTIONAL_MODULES:
            return None
    elif _takes_tensors(f"{namespace}_{bare}" if namespace else bare):
        owner = getattr(torch, namespace) if namespace else torch
        function = (
            getattr(torch.Tensor, bare, None) if family == "Tensor" else vars(owner).get(bare)
        )
    else:
        return None
    return function if callable(function) and not isinstance(function, type) else None


def is_whole(name: str) -> bool:
    """Whether `resolve` knows the name in a process where the job has replaced no function."""
    family, _, bare = name.partition(".")
    if family == "Functional" and bare in vars(torch.nn.functional):
        return not bare.startswith("_") and not _KERNELS_ONLY.fullmatch(bare)
    return resolve(name) is not None


def _takes_tensors(operator: str) -> bool:
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{operator}")
    return operator in _aten_names() and any(
        "Tensor" in str(parameter.type) and not parameter.is_out
        for schema in schemas
        for parameter in schema.arguments
    )


@cache
def _aten_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names)
