"""From an entry's name to the function to run. A dump can name only what computes on tensors."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from probe_proto import torch_apis
from probe_proto.call import Call
from probe_server.replay import npu, permitted, plugins
from probe_server.replay.skip_reasons import GapError, NotJudged

_OWNERS = {
    "Torch": torch,
    "VF": torch._C._VariableFunctions,
    "Tensor": torch.Tensor,
    "Functional": torch.nn.functional,
    "Aten": torch.ops.aten,
}
_NAMESPACES = ("linalg", "special", "fft")
_CASTS = "to type type_as bool byte char short int long double cfloat cdouble"
# Written in Python, over operators of another name.
_WRAPPERS = {
    *(f"Tensor.{name}" for name in f"{_CASTS} __div__ __idiv__ __rdiv__ unique lu".split()),
    *("Torch.unique", "Torch.lu", "Functional.grid_sample"),
}


class Function(NamedTuple):
    """One thing that an entry's name may mean."""

    operator: str
    run: Callable[..., Any] | None  # None if this machine lacks it, as it may an NPU's.
    whole: bool  # Whether it is judged as a whole, and not kernel by kernel.


@lru_cache(maxsize=4096)
def readings(operator: str) -> tuple[Function, ...]:
    """Return what the name may mean: msprobe 26 writes `torch.linalg.norm` as `Torch.norm` too.

    Raises NotJudged.
    """
    kind, _, bare = operator.partition(".")
    if kind == "NPU":
        return (_fused(operator, bare),)
    names = [operator]
    if kind == "Torch":
        names += [f"Torch.{namespace}.{bare}" for namespace in _NAMESPACES]
    if found := tuple(function for name in names if (function := _find(name))):
        return found
    if kind in _OWNERS and all(_look_up(name) is None for name in names):
        raise GapError(f"torch {torch.__version__} lacks this API; check under the job's release")
    raise NotJudged(f"torch {torch.__version__} has no such API among those that compute")


def _fused(operator: str, bare: str) -> Function:
    if not re.fullmatch(r"\w+", bare, re.ASCII):
        raise GapError("it is not the name of an operator")
    if npu.registry().get(f"npu.{bare}") is None:
        plugins.find(Call(operator))
    return Function(operator, getattr(torch.ops.npu, bare, None), whole=True)


def _find(name: str) -> Function | None:
    if (function := torch_apis.resolve(name)) is not None:
        return Function(name, function, whole=True)
    if not (name in _WRAPPERS or _is_permitted("_".join(name.split(".")[1:]))):
        return None
    function = _look_up(name)
    if not callable(function) or isinstance(function, type):
        return None
    return Function(name, function, whole=False)


def _look_up(name: str) -> Any:
    """Return what this torch has under the name, or None. It may not be fit to run."""
    kind, *path = name.split(".")
    owner: Any = _OWNERS.get(kind)
    if kind == "Torch" and len(path) == 2 and path[0] in _NAMESPACES:
        owner = getattr(torch, path[0])
    elif len(path) != 1:
        return None
    return None if owner is None else getattr(owner, path[-1], None)


def _is_permitted(bare: str) -> bool:
    packet = getattr(torch.ops.aten, bare, None) if bare.isidentifier() else None
    for overload in packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ():
        try:
            return permitted.resolve(f"aten.{bare}.{overload}") is not None
        except NotJudged:
            continue
    return False
