"""Which calls can be run again with no effect on the job, on what, and at what cost."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch.operators import Operator
from probe_proto import torch_operators, torch_values
from probe_proto.call import map_leaves

# Products have most of a model's arithmetic, and so most of a bad card's errors.
PRODUCTS = frozenset({
    "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "matmul", "matmul_backward", "linear",
    "linear_backward", "npu_linear", "npu_linear_backward", "convolution", "convolution_backward",
})  # fmt: skip
# Like the pointwise operators and the reductions, these draw no numbers, never wait for the
# device, write only what they declare, and assert nothing of their inputs' values.
_LAYERS = frozenset({
    "_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data",
    "native_layer_norm", "native_layer_norm_backward", "native_group_norm",
    "native_group_norm_backward", "npu_rms_norm", "npu_rms_norm_backward", "npu_swiglu",
    "npu_swiglu_backward", "npu_rotary_mul", "npu_rotary_mul_backward", "npu_gelu",
    "npu_gelu_backward", "gelu", "cumsum", "cat",
})  # fmt: skip
_UNSAFE_TAGS = ("nondeterministic_seeded", "data_dependent_output", "dynamic_output_shape")
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
# A kernel may be picked by its inputs' alignment, so a copy keeps its offset up to this.
_ALIGNMENT = 512
# Guesses at the time of a launch, a byte and a multiply-add. The latter two by whether on the host.
_SECONDS_PER_TENSOR = 8e-6
_SECONDS_PER_BYTE = {True: 3e-10, False: 3e-12}
_SECONDS_PER_MULTIPLY = {True: 5e-11, False: 2e-14}
_FLOAT32_IS_SLOWER = 4


@cache
def overload_of(operator: Operator) -> Any:
    """Return the operator to call, or None unless it is known to be safe to run again."""
    namespace, name, overload = [*operator.name.split("."), "", ""][:3]
    if namespace not in ("aten", "npu") or not operator.schema or operator.random:
        return None
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    if any(getattr(torch.Tag, tag) in function.tags for tag in _UNSAFE_TAGS):
        return None
    kinds = torch_operators.is_pointwise, torch_operators.is_reduction, torch_operators.is_foreach
    listed = torch_operators.base_name(function) in PRODUCTS | _LAYERS
    return function if listed or any(is_kind(function) for is_kind in kinds) else None


@cache
def is_product(operator: Operator) -> bool:
    function = overload_of(operator)
    return function is not None and torch_operators.base_name(function) in PRODUCTS


class Arguments(NamedTuple):
    """The arguments of a call, which may be the job's or copies."""

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    on_host: bool

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Those to copy. A device's kernel takes a number as a tensor on the host."""
        found = torch_values.tensors_in(self.args, *self.kwargs.values())
        return list({id(t): t for t in found if self.on_host or t.dim() or not t.is_cpu}.values())

    @property
    def written(self) -> list[torch.Tensor]:
        return self.operator.written_tensors(self.args, self.kwargs)

    @property
    def size(self) -> int:
        return sum(_span(tensor) * tensor.element_size() for tensor in self.tensors)

    def can_be_copied(self) -> bool:
        tensors, written = self.tensors, self.written
        if not tensors or not all(is_plain(t) and t.is_cpu == self.on_host for t in tensors):
            return False
        if len({tensor.device for tensor in (*tensors, *written)}) > 1:
            return False
        # Copies would not overlap, as these may.
        keys = [torch_values.storage_key(tensor) for tensor in tensors] if written else []
        return len(set(keys)) == len(keys)

    def copied(self, tensors: Sequence[torch.Tensor]) -> "Arguments":
        """Return the arguments with copies in place of these tensors."""
        if not (copies := {id(tensor): _copy(tensor) for tensor in tensors}):
            return self
        args, values = map_leaves(
            lambda leaf: copies.get(id(leaf), leaf), (tuple(self.args), list(self.kwargs.values()))
        )
        return self._replace(args=args, kwargs=dict(zip(self.kwargs, values, strict=True)))

    def fill(self, generator: torch.Generator) -> None:
        """Overwrite copies with random numbers."""
        for tensor in self.tensors:
            _stretch(tensor).uniform_(-1, 1, generator=generator)

    def seconds_per_run(self, outputs: Sequence[torch.Tensor]) -> float:
        """Guess at one run and its comparison, from shapes alone, so that all ranks agree."""
        tensors = [*self.tensors, *outputs]
        size = sum(tensor.nbytes for tensor in tensors)
        seconds = len(tensors) * _SECONDS_PER_TENSOR + size * _SECONDS_PER_BYTE[self.on_host]
        if is_product(self.operator):  # Exact for matrices, whose sizes are MK, KN and MN.
            multiplies = math.sqrt(math.prod(sorted(t.numel() for t in tensors)[-3:]))
            is_slow = not self.on_host and tensors[0].element_size() > 2
            multiplies *= _FLOAT32_IS_SLOWER if is_slow else 1
            seconds += multiplies * _SECONDS_PER_MULTIPLY[self.on_host]
        return seconds


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in torch_values.PLAIN_TYPES
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and tensor.numel() > 0
        and (tensor.is_cpu or not torch_values.is_swapped(tensor))
        and torch_values.has_plain_memory(tensor)
    )


def _span(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _stretch(tensor: torch.Tensor) -> torch.Tensor:
    """Return its memory from its first element to its last."""
    return tensor.as_strided([_span(tensor)], [1], tensor.storage_offset())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    offset = tensor.storage_offset() % _ALIGNMENT
    copy = tensor.new_empty(offset + _span(tensor)).as_strided(
        tensor.shape, tensor.stride(), offset
    )
    _stretch(copy).copy_(_stretch(tensor))
    return copy
