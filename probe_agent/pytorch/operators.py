"""What the agent needs to know of an operator, worked out once for each."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from probe_proto.torch_operators import written_arguments

# Their schemas look like computing, but no value comes of them.
_BOOKKEEPING = frozenset({
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    "empty_with_format", "resize_", "resize_as_", "_resize_output_", "set_", "set_data",
    "record_stream", "_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes",
    "unsafe_chunk", "_efficientzerotensor", "_pin_memory", "resize_storage_bytes_",
    "unsafe_empty_with_format", "empty_with_swapped_memory",
    # These read or reset an NPU's overflow flag.
    "npu_alloc_float_status", "npu_get_float_status", "npu_clear_float_status",
})  # fmt: skip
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
_BACKENDS = ("CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd")


@dataclass(frozen=True)
class Operator:
    name: str
    api: str  # What its calls are named when no API launched them.
    schema: str
    computes: bool
    collective: bool
    composite: bool  # It only calls other operators, and is seen whole only in inference mode.
    written: frozenset[int | str]  # Positions and keywords.


@cache
def describe(overload: Any) -> Operator:
    schema = overload._schema
    namespace, _, name = schema.name.partition("::")
    written: set[int | str] = set()
    written_names = written_arguments(schema)
    for position, argument in enumerate(schema.arguments):
        if argument.name in written_names:
            written.update((position, argument.name))
    aliases = [result.alias_info for result in schema.returns]
    is_view = any(alias is not None and not alias.is_write for alias in aliases)
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    collective = _is_collective(schema)
    computes = (
        (gives_tensors or bool(written) or collective or name in _ANSWERS_IN_PYTHON)
        and not is_view
        and name not in _BOOKKEEPING
        and namespace not in _SILENT_NAMESPACES
        and torch.Tag.inplace_view not in overload.tags
    )
    return Operator(
        name=str(overload),
        api=f"{'NPU' if namespace == 'npu' else 'Aten'}.{name}",
        schema=str(schema),
        computes=computes,
        collective=collective,
        composite=namespace == "aten" and _is_composite(overload.name()),
        written=frozenset(written),
    )


def _is_collective(schema: Any) -> bool:
    namespace, _, name = schema.name.partition("::")
    if namespace in _COLLECTIVE_NAMESPACES:
        return True
    texts = (a.name for a in schema.arguments if str(a.type) in ("str", "Optional[str]"))
    return bool(_COMMUNICATES.search(name)) or any(map(_COMMUNICATOR.fullmatch, texts))


def _is_composite(name: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not any(has_kernel(name, backend) for backend in _BACKENDS)
    )
