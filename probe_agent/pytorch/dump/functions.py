"""What a dump needs to know of a PyTorch function, and of how the job passed its arguments.

PyTorch's Python functions report most arguments by keyword, defaults included. msprobe records them
as the caller wrote them, and names its rows after that, so only the same form can be compared.
"""

import dis
import inspect
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch

from probe_agent.dump.function_traits import Kind, Risk, writes_first_argument
from probe_agent.pytorch import compat, operators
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
_kinds: dict[str, Kind] = {}

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def kind_of(name: str, function: Any) -> Kind:
    """Classify a function, whose `api_name` is `name`."""
    if (kind := _kinds.get(name)) is None:
        kind = _kinds[name] = _classify(name, function)
    return kind


def _classify(name: str, function: Any) -> Kind:
    family, bare = name.partition(".")[0], name.rpartition(".")[2]
    collective = family == "Distributed"
    is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
    if collective:
        risk = Risk.CORE
    elif is_property or _BOOKKEEPING.fullmatch(bare):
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
    if isinstance(function, compat.OpOverload):
        packet = function.overloadpacket
    elif isinstance(function, compat.OpOverloadPacket):
        packet = function
    elif name.startswith(("Functional.", "Tensor.__")):
        return torch_apis.resolve(name) is not None or name.startswith("Functional.")
    elif (packet := getattr(torch.ops.aten, "_".join(name.split(".")[1:]), None)) is None:
        return False
    return isinstance(packet, compat.OpOverloadPacket) and any(
        compat.has_kernel(overload.name()) and operators.describe(overload).computes
        for overload in (getattr(packet, each) for each in packet.overloads())
    )


def as_written(
    args: Sequence[Any], kwargs: Mapping[str, Any], reporter: FrameType | None
) -> Arguments:
    """Return the arguments in the form that the job wrote, or unchanged where in doubt.

    `reporter` is the frame that called the mode.
    """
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
