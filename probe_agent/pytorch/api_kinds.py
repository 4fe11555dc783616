"""What a dump needs to know of a PyTorch function, worked out once for each."""

import re
from typing import Any

import torch

from probe_agent.dump.kinds import Kind, Risk, writes_first_argument
from probe_agent.pytorch import operators
from probe_proto import torch_apis

_BOOKKEEPING = re.compile(r"requires_grad_|detach_|pin_memory|_is_\w+|_make_dual|_\w*assert\w*")
_FILLS = r"copy_|fill_|zero_|_foreach_(zero|copy)_|(uniform|normal|random|exponential)_"
_RECEIVES = r"_?(all_gather|reduce_scatter|all_to_all)\w*|i?recv|scatter"
# The weights and moments of a fused optimizer, and an encoder's statistics, are passed as `out`.
_UPDATES_OUT = re.compile(r"NPU\.npu_(\w*apply_adam\w*|hans_encode)")
_REARRANGES = re.compile(
    r"to|type|type_as|cpu|cuda|npu|contiguous|clone|float|double|half|bfloat16|int|long|short|char"
    r"|byte|bool|cfloat|cat|concat|concatenate|(|h|v|d|column_|row_)stack|repeat|repeat_interleave"
    r"|tile|clamp|diag|diagflat|diag_embed|tri[lu](_indices)?|atleast_\dd|broadcast_tensors"
    r"|(new_)?(zeros|ones|full)(_like)?|arange|(lin|log)space|eye|randn?|randint|randperm|" + _FILLS
)
_CORE = re.compile(
    r"_*r?matmul_*|b?mm|mv|(add|badd)b?m[mv]_?|addr_?|(bi)?linear|multi_dot|vecdot|_?conv(\dd|_t\w+"
    r"|olution)|_?(batch|instance|layer|group|rms|local_response)_norm\w*|embedding(_bag)?"
    r"|\w*attention\w*|_fused_\w+"
)


class Kinds:
    def __init__(self) -> None:
        self._known: dict[str, Kind] = {}

    def of(self, name: str, function: Any) -> Kind:
        """`name` is the function's `api_name`."""
        if (kind := self._known.get(name)) is None:
            kind = self._known[name] = _classify(name, function)
        return kind


def _classify(name: str, function: Any) -> Kind:
    family, bare = name.partition(".")[0], name.rpartition(".")[2]
    collective = family == "Distributed"
    if collective:
        risk = Risk.CORE
    elif _BOOKKEEPING.fullmatch(bare) or getattr(function, "__name__", "") in (
        "__get__",
        "__set__",
    ):
        risk = Risk.NONE
    elif _REARRANGES.fullmatch(bare):
        risk = Risk.ALL
    elif not _computes(name, function):
        risk = Risk.NONE
    else:
        risk = Risk.CORE if family == "NPU" or _CORE.fullmatch(bare) else Risk.FOCUS
    overwrites = bool(re.fullmatch(_RECEIVES if collective else _FILLS, bare))
    updates_out = bool(_UPDATES_OUT.fullmatch(name))
    return Kind(risk, writes_first_argument(bare), overwrites, collective, updates_out)


def _computes(name: str, function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload):
        packet = function.overloadpacket
    elif isinstance(function, torch._ops.OpOverloadPacket):
        packet = function
    elif name.startswith(("Functional.", "Tensor.__")):
        return torch_apis.resolve(name) is not None or name.startswith("Functional.")
    elif (packet := getattr(torch.ops.aten, "_".join(name.split(".")[1:]), None)) is None:
        return False
    return isinstance(packet, torch._ops.OpOverloadPacket) and any(
        torch._C._dispatch_has_kernel(overload.name()) and operators.describe(overload).computes
        for overload in (getattr(packet, each) for each in packet.overloads())
    )
