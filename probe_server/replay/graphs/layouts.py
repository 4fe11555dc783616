"""The nodes that compute no tensor: views, writes through them, allocations and sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from probe_proto.call import leaves, stored_shape
from probe_proto.graph import ARITHMETIC
from probe_proto.torch_operators import base_name, only_lays_out
from probe_server.replay import formats, permitted, schemas
from probe_server.replay.graphs.steps import Runnable, Step, Variant
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

Function = Callable[[Arguments], Any]
# The server's tensors are laid out in its own way, so a view by shape alone may need a copy.
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias")
_UNMARKED_VIEWS = (*_RESHAPES, "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# These may give a copy, or other values than their source holds. No write is followed through them.
_UNSURE_VIEWS = frozenset({
    "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "resolve_conj", "resolve_neg",
    "conj", "_conj", "_neg_view", "mH", "matrix_H", "adjoint", "real", "imag", "view_as_real",
    "view_as_complex",
})  # fmt: skip
_NUMBERS: dict[str, Function] = {
    **dict.fromkeys(("sym_size", "size"), lambda a: a.self.size(a.get("dim"))),
    **dict.fromkeys(("sym_numel", "numel"), lambda a: a.self.numel()),
    **dict.fromkeys(("_local_scalar_dense", "item"), lambda a: a.self.item()),
}
_RAW_MEMORY = "it addresses raw memory, whose layout on the device is not known"


@dataclass(eq=False)
class Allocation(Step):
    """A tensor that holds anything until it is written."""

    def runnable(self, arguments: Arguments, variant: Variant) -> Runnable:
        def allocate(a: Arguments) -> Any:
            tensor = self.function(a.replaced(pin_memory=None))
            if not variant.choice or tensor.dtype is torch.bool:
                return tensor.fill_(bool(variant.choice))
            if formats.holds_fractions(tensor):
                return tensor.fill_(torch.nan)
            # The largest would wrap round to a small number when it is multiplied.
            return tensor.fill_(torch.iinfo(tensor.dtype).max // (3 if variant.choice % 2 else 1))

        return allocate, arguments


def arithmetic(name: str, arguments: Arguments) -> Any:
    numbers = leaves(list(arguments.values())) if name == "sym_sum" else arguments.values()
    if not all(isinstance(number, int | float) for number in numbers):
        raise GapError("its arguments are not numbers")
    result = ARITHMETIC[name](*arguments.values())
    if not abs(result) < 1 << 64 and isinstance(result, int):
        raise GapError("its result is too large for a size")
    return result


def is_view(operator: Any) -> bool:
    name = base_name(operator)
    return name in _UNMARKED_VIEWS or (only_lays_out(operator) and not is_allocation(operator))


def is_allocation(operator: Any) -> bool:
    return "empty" in base_name(operator) and only_lays_out(operator)


def shares_memory(operator: Any) -> bool:
    """Tell whether a view surely shows the very elements of its source."""
    return base_name(operator) not in _UNSURE_VIEWS and operator._overloadname != "dtype"


def function_of(operator: Any, source_dtype: torch.dtype | None, known: bool) -> Function | None:
    """Return what runs an ATen operator that computes nothing, or None for any other.

    `known` says that the server lays out the source as the device did. Raises NotJudged.
    """
    name = base_name(operator)
    if name in _NUMBERS:
        return _NUMBERS[name]
    if name in ("as_strided", "as_strided_copy"):
        return partial(_strided, known)
    if name == "as_strided_scatter":
        return lambda a: scattered(partial(_strided, known), 0, a, a.src)
    if name == "view" and operator._overloadname == "dtype":
        return partial(_reinterpreted, source_dtype)
    if name == "_efficientzerotensor":
        return lambda a: torch.zeros(a["size"], dtype=a.dtype or torch.float64)
    if name in _RESHAPES:
        return lambda a: a.self.reshape(a["size"])
    if not (is_view(operator) or is_allocation(operator)):
        return None
    invoke = partial(schemas.invoke, permitted.resolve_layout(str(operator).replace("unsafe_", "")))
    if schemas.written(operator):  # It changes a tensor's shape in place.
        return lambda a: invoke(a.replaced(self=torch.ops.aten.alias(a.self)))
    return invoke


def _strided(known: bool, a: Arguments) -> Any:
    source, offset = a.self, a.storage_offset or 0
    steps = zip(a["size"], a.stride, source.stride(), strict=False)
    if list(source.shape) == a["size"] and all(n == 1 or new == old for n, new, old in steps):
        known = known or not offset
    if not known or not source.is_contiguous() or source.storage_offset():
        raise NotJudged(_RAW_MEMORY)
    if _span(a["size"], a.stride) + offset > source.numel():
        raise NotJudged(_RAW_MEMORY)
    return source.as_strided(a["size"], a.stride, offset)


def _reinterpreted(source_dtype: torch.dtype | None, a: Arguments) -> Any:
    return formats.converted(a.self.to(source_dtype).contiguous().view(a.dtype))


def scattered(view: Function, slot: int, arguments: Arguments, values: Any) -> torch.Tensor:
    """Return a view's source, the first argument, with `values` written to result `slot`."""
    name, source = next(iter(arguments.items()))
    places = torch.arange(source.numel()).view(source.shape)
    places = list(leaves(view(arguments.replaced(**{name: places}))))[slot]
    if places.shape != values.shape:
        raise NotJudged("it resizes a view")
    written: torch.Tensor = source.flatten().index_put((places.flatten(),), values.flatten())
    return written.view(source.shape)


Layout = tuple[Sequence[int], Sequence[int], int]  # A shape, its strides and an offset.


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in steps)


def may_overlap(first: Layout, second: Layout) -> bool:
    starts, ends = zip(*((at, at + _span(*rest)) for *rest, at in (first, second)), strict=True)
    return bool(max(starts) < min(ends))


def overlaid(own: Layout, other: Layout, a: Arguments) -> torch.Tensor:
    """Return the input `self` after `other`, which lies in the same memory, has been written."""
    start = min(own[2], other[2])
    end = max(offset + _span(shape, strides) for shape, strides, offset in (own, other))
    memory: torch.Tensor = a.self.new_zeros(end - start)
    for (shape, strides, offset), values in (own, a.self), (other, a.other):
        sizes = stored_shape(shape, strides)
        memory.as_strided(sizes, strides, offset - start).copy_(values[tuple(map(slice, sizes))])
    return memory.as_strided(own[0], own[1], own[2] - start)
