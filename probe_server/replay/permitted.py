"""Which ATen operators a name from the wire may run: only those that compute on tensors."""

import re
from functools import lru_cache
from typing import Any

import torch

from probe_proto.torch_operators import computes, only_lays_out
from probe_server.replay.skip_reasons import GapError, NotJudged

_NAME = re.compile(r"aten\.(\w{1,100})\.(\w{1,100})", re.ASCII)
# An operator is refused unless every argument is built from these.
_PLAIN_TYPES = frozenset({
    "Tensor", "List", "Optional", "int", "float", "bool", "number", "complex", "str", "Device",
    "Generator",
})  # fmt: skip
# Text may only choose a variant. So no operator that takes a file name or a message gets through.
_CHOICES = frozenset({
    "approximate", "rounding_mode", "reduce", "mode", "side", "padding", "padding_mode", "UPLO",
    "driver", "ord", "p", "interpolation", "indexing", "equation", "norm", "pad_mode", "attr",
    "padding_side", "algorithm",
})  # fmt: skip
# These have plain schemas, but expose raw memory, run callbacks or change the process.
_FORBIDDEN = re.compile(
    r"(new_)?empty|set_|resize|_resize|_backward$|_test|_foobar|fbgemm|_wrapped|_cufft|_make_"
    r"|_sparse|sparse_|_nested|_pin_memory|_efficientzero|_unsafe_view|_reshape_alias"
)
_NOT_COMPUTING = "it is not a computing operator, so the server does not run it"


@lru_cache(maxsize=4096)
def resolve(name: str) -> Any:
    """Return the overload called `name`, or raise NotJudged."""
    operator = find(name)
    forbidden = _FORBIDDEN.match(name.split(".")[1])
    if forbidden or not computes(operator) or not _is_plain_kernel(operator):
        raise NotJudged(_NOT_COMPUTING)
    return operator


@lru_cache(maxsize=4096)
def resolve_layout(name: str) -> Any:
    """Return a view or an allocation, which only a graph needs, or raise NotJudged."""
    operator = find(name)
    forbidden = _FORBIDDEN.match(name.split(".")[1]) and "empty" not in name
    if forbidden or not only_lays_out(operator) or not _is_plain_kernel(operator):
        raise NotJudged(_NOT_COMPUTING)
    return operator


def find(name: str) -> Any:
    """Return the overload called `name`, to read its schema. It may not be safe to run."""
    match = _NAME.fullmatch(name)
    packet = getattr(torch.ops.aten, match[1], None) if match else None
    known = isinstance(packet, torch._ops.OpOverloadPacket)
    if not match or not known or match[2] not in packet.overloads():  # type: ignore[union-attr]
        raise GapError(f"the server's torch {torch.__version__} has no such operator")
    return getattr(packet, match[2])


def _is_plain_kernel(operator: Any) -> bool:
    for parameter in operator._schema.arguments:
        words = set(re.findall(r"\w+", str(parameter.type)))
        if not words <= _PLAIN_TYPES or ("str" in words and parameter.name not in _CHOICES):
            return False
    return bool(torch._C._dispatch_has_kernel(operator.name()))  # TorchScript's built-ins don't.
