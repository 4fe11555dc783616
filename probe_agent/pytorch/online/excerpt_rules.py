"""The operators that can be judged on a part of a large tensor, and which arguments pick the part.

An operator belongs in `INDEXING` if it gives the same result when the rows that it does not index
are taken out, and its indices are renumbered to match.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """An argument's position, and its slot if it is in a list."""

    position: int
    slot: int | None = None

    def find(self, args: Sequence[Any]) -> Any:
        return args[self.position] if self.slot is None else args[self.position][self.slot]

    def put(self, args: list[Any], value: Any) -> None:
        if self.slot is not None:
            items = args[self.position]
            value = [*items[: self.slot], value, *items[self.slot + 1 :]]
        args[self.position] = value


class Indexed(NamedTuple):
    """A dimension of the tensor at `table`, and the tensors or numbers that index it.

    Tables that share their indices, as a paged cache's keys and values do, must be equally long.
    """

    table: int
    dimension: int
    indices: tuple[Place, ...]


Rule = Callable[[Sequence[Any]], Iterator[Indexed]]


def _rows(padding: int | None = None) -> Rule:
    def rule(args: Sequence[Any]) -> Iterator[Indexed]:
        pads = padding is not None and len(args) > padding and args[padding] >= 0
        yield Indexed(0, 0, (Place(1), Place(padding)) if padding and pads else (Place(1),))

    return rule


def _along(args: Sequence[Any]) -> Iterator[Indexed]:
    if -(dimensions := args[0].dim()) <= args[1] < dimensions:
        yield Indexed(0, args[1] % dimensions, (Place(2),))


def _by_list(args: Sequence[Any]) -> Iterator[Indexed]:
    """A mask takes as many dimensions as it has, and leaves them whole."""
    dimension = 0
    for slot, index in enumerate(args[1]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dimension < args[0].dim():
            yield Indexed(0, dimension, (Place(1, slot),))
        dimension += index.dim() if is_mask else 1


def _each(names: str, entry: Any) -> dict[str, Any]:
    return {f"aten.{name}{'' if '.' in name else '.default'}": entry for name in names.split()}


# In each, the first argument is the one whose size decides.
INDEXING: dict[str, Rule] = {
    **_each("embedding", _rows(padding=2)),
    **_each("embedding_renorm_", _rows()),
    **_each("_embedding_bag _embedding_bag_forward_only", _rows(padding=8)),
    **_each("index_select gather index_copy_ index_add_ index_reduce_", _along),
    **_each("index_fill_.int_Scalar index_fill_.int_Tensor", _along),
    **_each("scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce", _along),
    **_each("scatter_add_ scatter_reduce_.two", _along),
    **_each("index.Tensor _unsafe_index.Tensor index_put_ _index_put_impl_", _by_list),
}

# A device gathers rows by `index`, and for these by `index_select`, which the others may run.
SHARES_KERNEL_WITH_INDEX = frozenset(_each("index.Tensor _unsafe_index.Tensor", None))

# These draw every element from one distribution, so a sample is judged as the whole would be. Each
# has the position of the tensor or the list that gives its size.
RANDOM_FILLS: dict[str, int] = {
    **_each("normal_ uniform_ bernoulli_.float exponential_ cauchy_ log_normal_ geometric_", 0),
    **_each("random_ random_.from random_.to", 0),
    **_each("rand_like randn_like randint_like randint_like.low_dtype", 0),
    **_each("rand rand.generator randn randn.generator", 0),
    **_each("randint randint.generator", 1),
    **_each("randint.low randint.low_generator normal.float_float", 2),
}
