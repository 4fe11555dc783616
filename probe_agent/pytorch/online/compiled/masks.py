"""Dropout's masks, which a compiled forward draws in its own way and saves for its backward."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.lowered_graph import LoweredGraph, Value, base_name
from probe_proto.graph import ITEM

DRAW = "aten.bernoulli_.float"  # A trace draws every mask by it.
_UNIFORM = ("inductor_random", "rand", "rand_like")


def _drawn(like: torch.Tensor, chance: float) -> torch.Tensor:
    return torch.empty_like(like, dtype=torch.bool).bernoulli_(chance)


def _dropout(x: torch.Tensor, p: float, train: bool | None = True) -> tuple[torch.Tensor, ...]:
    """Even a mask that is certain counts as drawn, or it could be taken for another's."""
    kept = 1.0 if train is False else 1.0 - p
    mask = _drawn(x, kept)
    return x * mask * (1 / kept if kept else 0.0), mask


# The other operators that draw a mask or apply one.
FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.bernoulli.p": lambda x, p, **_: _drawn(x, p).to(x.dtype),
    "aten.native_dropout.default": _dropout,
    "aten.native_dropout_backward.default": lambda x, mask, scale: x * mask * scale,
}


def returned_by(lowered: LoweredGraph, results: Sequence[Any]) -> list[torch.Tensor]:
    """Return the masks among the results of one of Inductor's graphs, as it drew them."""
    if len(lowered.returned) != len(results):
        return []
    returned = {
        v: t for v, t in zip(lowered.returned, results, strict=True) if isinstance(v, Value)
    }
    return [returned[v] for v in lowered.nodes.values() if v in returned and _is_mask(v)]


def _is_mask(value: Value) -> bool:
    name, source = base_name(value.operator), next(iter(value.args), None)
    if not isinstance(source, Value):
        return False
    if value.operator == ITEM:
        return base_name(source.operator) == "native_dropout" and value.args[1] == 1
    if base_name(source.operator) == "convert_element_type":
        source = source.args[0]
    is_compared = name in ("gt", "lt") and base_name(source.operator) in _UNIFORM
    return (is_compared or name == "bernoulli") and not isinstance(value.args[-1], Value)


def saved_by(nodes: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the masks that any backend's nodes of autograd hold, as they were drawn.

    An NPU's have a bit for each element, in an order that depends on formats, and are left out.
    """
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        for maker, tensor in compiler.saved_for_backward(node):
            is_mask = maker == "aten.native_dropout.default" and tensor.dtype is torch.bool
            if is_mask or maker in (DRAW, "aten.bernoulli.p"):
                yield tensor


def matched(
    shapes: Mapping[int, tuple[int, ...]], found: Iterable[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Return each draw's mask. Those of one shape go by their order, if they are as many."""
    numbers, tensors = defaultdict(list), defaultdict(list)
    for number, shape in shapes.items():
        numbers[shape].append(number)
    for tensor in found:
        tensors[tuple(tensor.shape)].append(tensor)
    alike = (shape for shape in numbers if len(numbers[shape]) == len(tensors[shape]))
    return {n: t for shape in alike for n, t in zip(numbers[shape], tensors[shape], strict=True)}
