"""The one classification of PyTorch's operators, which the agent and the server read alike.

An operator is an overload, such as `torch.ops.aten.add.Tensor`. Each answer is the same on
every release of torch from 2.1 on: the offline checks run on the job's own.
"""

import re
from functools import cache
from typing import Any

import torch

_ALLOCATIONS = frozenset({
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
})  # fmt: skip
# Composites use these to handle their own scratch tensors, and to check their arguments.
_BOOKKEEPING = _ALLOCATIONS | {
    "resize_", "resize_as_", "_resize_output_", "_unsafe_view", "_reshape_alias", "unsafe_split",
    "unsafe_split_with_sizes", "unsafe_chunk", "_efficientzerotensor", "_local_scalar_dense",
    "_linalg_check_errors", "is_same_size", "_assert_async", "_assert_tensor_metadata",
    "promote_types", "can_cast",
}  # fmt: skip
# No value comes of these either, but they reach raw memory or the state of a device.
_LOW_LEVEL = frozenset({
    "set_", "set_data", "record_stream", "_pin_memory", "resize_storage_bytes_",
    "empty_with_format", "unsafe_empty_with_format", "empty_with_swapped_memory",
    # These read or reset an NPU's overflow flag.
    "npu_alloc_float_status", "npu_get_float_status", "npu_clear_float_status",
})  # fmt: skip
# The endings of torch_npu's operators that only allocate what a kernel in a graph is to be given.
_FOR_GRAPHS = ("_get_max_workspace", "_get_workspace", "_infer_output")
_SILENT_NAMESPACES = ("profiler", "prim", "streams", "debug_mode_ops")
_COLLECTIVE_NAMESPACES = (
    "c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "npu_custom_dist",
)  # fmt: skip
# A library's operator that has a collective inside mostly names its group in such a string.
_COMMUNICATOR = re.compile(r"hcom\w*|group(_?(name|ep|tp))?", re.IGNORECASE)
# The rest show it in their name: vLLM's find their group by themselves, and the kernels of
# attention and FFN workers poll for another machine's data.
_COMMUNICATES = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|_and_reduce|moe_forward|(attention|ffn)_worker"
)
_ANSWERS_IN_PYTHON = ("equal", "allclose")
# What torch 2.13 tags so. Older releases have no tag for reductions...
_REDUCTIONS = frozenset({
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "linalg__powsum",
    "linalg_vector_norm", "logsumexp", "max", "mean", "min", "nansum", "norm", "prod", "std",
    "std_mean", "sum", "var", "var_mean",
})  # fmt: skip
# ...and leave the tag off these.
_POINTWISE = frozenset({
    "_conj_physical", "celu", "elu", "hardshrink", "hardsigmoid", "hardtanh", "isfinite", "isinf",
    "ldexp", "leaky_relu", "mish", "rad2deg", "relu6", "selu", "silu", "silu_backward", "softplus",
    "softshrink", "threshold",
})  # fmt: skip


@cache
def computes(operator: Any) -> bool:
    """Tell whether an operator makes values that could be checked."""
    schema, name = operator._schema, _name(operator)
    if is_bookkeeping(operator) or name in _LOW_LEVEL or operator.namespace in _SILENT_NAMESPACES:
        return False
    if operator.namespace in ("npu", "atb") and name.endswith(_FOR_GRAPHS):
        return False
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    writes = bool(written_arguments(schema))
    return gives_tensors or writes or is_collective(operator) or name in _ANSWERS_IN_PYTHON


@cache
def is_bookkeeping(operator: Any) -> bool:
    """Tell whether an operator computes nothing, and is also safe to run on any arguments."""
    name = _name(operator)
    return name not in _LOW_LEVEL and (name in _BOOKKEEPING or only_lays_out(operator))


@cache
def only_lays_out(operator: Any) -> bool:
    """Tell whether an operator is a view, in place or not, or an allocation."""
    aliases = (result.alias_info for result in operator._schema.returns)
    is_view = any(alias is not None and not alias.is_write for alias in aliases)
    return is_view or torch.Tag.inplace_view in operator.tags or _name(operator) in _ALLOCATIONS


def may_be_random(operator: Any) -> bool:
    """Tell whether torch tags an operator as random, as it does attention even without dropout."""
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_random(operator: Any) -> bool:
    """Tell whether an operator draws numbers or applies a dropout mask, leaving attention out."""
    name = _name(operator)
    return "dropout" in name or (may_be_random(operator) and "attention" not in name)


def is_collective(operator: Any) -> bool:
    if operator.namespace == "fsdp":  # Its copies are named after the collectives that they serve.
        return False
    if operator.namespace in _COLLECTIVE_NAMESPACES or _COMMUNICATES.search(_name(operator)):
        return True
    texts = (a.name for a in operator._schema.arguments if str(a.type) in ("str", "Optional[str]"))
    return any(map(_COMMUNICATOR.fullmatch, texts))


def is_foreach(operator: Any) -> bool:
    return base_name(operator).startswith("_foreach_")


@cache
def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or _is_among(operator, _POINTWISE)


@cache
def is_reduction(operator: Any) -> bool:
    if (tag := getattr(torch.Tag, "reduction", None)) is not None and tag in operator.tags:
        return True
    return _is_among(operator, _REDUCTIONS) and not is_pointwise(operator)  # As `max` of two is.


@cache
def base_name(operator: Any) -> str:
    """Return `add` for `aten.add_.Tensor`."""
    name = _name(operator)
    return name if name.endswith("__") else name.removesuffix("_")


# The manuals say that these are written in place, and the schemas do not.
_UNMARKED_WRITES = {
    "npu::npu_apply_rotary_pos_emb": ("query", "key"),
    "npu::npu_kv_rmsnorm_rope_cache": ("k_cache", "ckv_cache"),
}


def written_arguments(schema: Any) -> tuple[str, ...]:
    """Return the names of the arguments that a `torch.FunctionSchema` writes, in its order."""
    return tuple(argument.name for argument in schema.arguments if _is_written(schema, argument))


def _is_written(schema: Any, argument: Any) -> bool:
    if argument.alias_info is not None and argument.alias_info.is_write:
        return True
    if argument.name == "noise" and schema.name.rstrip("_") == "aten::rrelu_with_noise":
        return True  # Old releases of torch do not mark it.
    if argument.name in _UNMARKED_WRITES.get(schema.name, ()):
        return True
    # torch_npu's build joins an operator's several outputs into one list, and drops their marks.
    return (
        schema.name.startswith("npu::")
        and argument.name == "out"
        and bool(argument.kwarg_only)
        and str(argument.type) == "List[Tensor]"
    )


def _is_among(operator: Any, names: frozenset[str]) -> bool:
    return operator.namespace == "aten" and base_name(operator) in names


def _name(operator: Any) -> str:
    return str(operator._schema.name).partition("::")[2]
