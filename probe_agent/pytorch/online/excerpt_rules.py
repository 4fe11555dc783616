"""The operators that can be judged on a part of a large tensor, and which arguments pick the part.

An operator belongs in `INDEXING` if it gives the same result when the rows that it does not index
are taken out, and its indices are renumbered to match.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch.online.excerpt_reader import can_be_cut
from probe_agent.pytorch.operators import Operator


class Operands(list[Any]):
    """A call's arguments by position, which counts on through those given by keyword."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__([*args, *kwargs.values()])
        self.keywords = {name: at for at, name in enumerate(kwargs, len(args))}
        keys = (*range(len(args)), *kwargs)
        self.written = {at for at, key in enumerate(keys) if key in operator.written}

    def position(self, key: int | str) -> int | None:
        """Return None for an argument that is left out, or is None."""
        at = key if isinstance(key, int) else self.keywords.get(key, len(self))
        return at if at < len(self) and self[at] is not None else None

    def get(self, key: int | str, default: Any = None) -> Any:
        return default if (at := self.position(key)) is None else self[at]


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
            value = tuple(value) if isinstance(items, tuple) else value
        args[self.position] = value


class Indexed(NamedTuple):
    """A dimension of the tensor at `table`, and the tensors or numbers that index it.

    Tables that share their indices, as a paged cache's keys and values do, must be equally long.
    """

    table: int
    dimension: int
    indices: tuple[Place, ...]
    per_row: int = 1  # If it is more, an index names one of so many slots of a row.
    used: tuple[int, ...] | None = None  # For a block table: how many of each row's are read.
    tokens: int | None = None  # The position of what is copied into the slots.

    def has_neighbours(self, written: Collection[int]) -> bool:
        """Whether the rows beside those that are indexed are read too, for a stray write."""
        return self.table in written and self.per_row == 1

    def index_values(self, args: Sequence[Any]) -> list[Any]:
        found = [place.find(args) for place in self.indices]
        if self.used is None:
            return found
        return [found[0][at, :count] for at, count in enumerate(self.used) if count]


# It may put among the operands a view of a table, on which the call does the same.
Rule = Callable[[Operands], Iterator[Indexed]]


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


def _positions(table: int) -> Rule:
    return lambda args: iter([Indexed(table, 0, (Place(0),))])


def _caches(args: Operands, keys: Sequence[int | str], token_axis: int) -> list[int]:
    """Return their positions, unless they differ in their blocks."""
    found = [at for at in map(args.position, keys) if at is not None]
    if not all(can_be_cut(args[at]) and args[at].dim() > 2 for at in found):
        return []
    return found if len({(len(args[at]), args[at].shape[token_axis]) for at in found}) == 1 else []


def _blocks(
    caches: Sequence[int | str], table: int | str, lengths: int | str | None, token_axis: int
) -> Rule:
    """A paged cache's reader. Only lengths that the host has can tell which blocks are used."""

    def rule(args: Operands) -> Iterator[Indexed]:
        at, found = args.position(table), _caches(args, caches, token_axis)
        if at is None or not found or args[at].dim() != 2:
            return
        (rows, width), given, used = args[at].shape, args.get(lengths or ""), None
        if isinstance(given, torch.Tensor):
            given = given.flatten().tolist() if given.is_cpu else None
        if given and (rows == 1 or args[at].stride(0) > args[at].stride(1)) and args[at].stride(1):
            size, each = (
                args[found[0]].shape[token_axis],
                given * rows if len(given) == 1 else given,
            )
            used = tuple(min(max(-(-length // size), 0), width) for length in each[:rows])
        if used is None or any(used):
            yield from (Indexed(cache, 0, (Place(at),), used=used) for cache in found)

    return rule


def _slots(
    caches: Sequence[int | str], slots: int | str, mode: str, tokens: int | None = None
) -> Rule:
    """A paged cache's writer, with its default `cache_mode`.

    A prompt fills few blocks with many tokens, so where a slot's features lie together, each slot
    is made a block of its own.
    """

    def rule(args: Operands) -> Iterator[Indexed]:
        given = args[args.keywords["cache_mode"]] if "cache_mode" in args.keywords else mode
        is_copy, is_tiled = tokens is not None, "NZ" in (given or "")
        token_axis = -2 if is_tiled and is_copy else 1
        if (at := args.position(slots)) is None or (given == "Norm" and not is_copy):
            return
        found = _caches(args, caches, token_axis)
        by_slot = not is_tiled and "BLK" not in (given or "")
        by_slot &= all(args[c].stride(0) == args[c].stride(1) * args[c].shape[1] for c in found)
        for cache in found:
            if by_slot:
                args[cache] = args[cache].detach().flatten(0, 1).unsqueeze(1)
            watched = tokens if cache == found[0] and (by_slot or is_tiled) else None
            yield Indexed(cache, 0, (Place(at),), args[cache].shape[token_axis], tokens=watched)

    return rule


def _by_coordinates(args: Operands) -> Iterator[Indexed]:
    if args[0].dim() and args[1].dim() and args[1].shape[-1] == 1:
        yield Indexed(0, 0, (Place(1),), tokens=2 if args[1].dim() == 2 else None)


def _each(names: str, entry: Any, namespace: str = "aten") -> dict[str, Any]:
    overloads = (name if "." in name else f"{name}.default" for name in names.split())
    return {f"{namespace}.{overload}": entry for overload in overloads}


def _fused_attention(name: str, lengths: str) -> dict[str, Rule]:
    rule = _blocks((1, 2, "key_rope"), "block_table", lengths, -2)
    return _each(f"{name} {name}.out", rule, "npu")


# In each, the first table is the one whose size decides.
INDEXING: dict[str, Rule] = {
    **_each("embedding", _rows(padding=2)),
    **_each("embedding_renorm_", _rows()),
    **_each("_embedding_bag _embedding_bag_forward_only", _rows(padding=8)),
    **_each("index_select gather index_copy_ index_add_ index_reduce_", _along),
    **_each("index_fill_.int_Scalar index_fill_.int_Tensor", _along),
    **_each("scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce", _along),
    **_each("scatter_add_ scatter_reduce_.two", _along),
    **_each("index.Tensor _unsafe_index.Tensor index_put_ _index_put_impl_", _by_list),
    **_fused_attention("npu_fused_infer_attention_score", "actual_seq_lengths_kv"),
    **_fused_attention("npu_fused_infer_attention_score_v2", "actual_seq_kvlen"),
    "npu.npu_incre_flash_attention.default": _blocks(
        (1, 2), "block_table", "actual_seq_lengths", -2
    ),
    "npu.npu_sparse_flash_attention.default": _blocks((1, 2, "key_rope"), "block_table", None, 1),
    "npu.npu_lightning_indexer.default": _blocks((1,), "block_table", None, 1),
    "npu.npu_gather_pa_kv_cache.default": _blocks((0, 1), 2, None, 1),
    "atb._npu_paged_attention.default": _blocks((1, 2), 6, 7, 1),
    "atb._npu_paged_attention_splitfuse.default": _blocks((1, 2), 3, 4, 1),
    "atb._npu_paged_attention_splitfuse_v2.default": _blocks((1, 2), 3, 4, 1),
    "atb._npu_flash_attention_qlens.default": _blocks((1, 2), 3, 6, 1),
    "npu.npu_scatter_pa_kv_cache.default": _slots((2, 3), 4, "PA_NZ", tokens=0),
    "npu.npu_scatter_pa_cache.value": _slots(("key_cache",), 1, "Norm", tokens=0),
    "atb._npu_reshape_and_cache.default": _slots((2, 3), 4, "Norm", tokens=0),
    "npu.npu_kv_rmsnorm_rope_cache.default": _slots((5, 6), 4, "Norm"),
    "npu.npu_mla_prolog_v3.default": _slots((9, 10), "cache_index", "PA_BSND"),
    "npu.npu_scatter_nd_update_.default": _by_coordinates,
    "npu.npu_mrope.default": _positions(3),
    "atb._npu_rotary_embedding.default": _positions(4),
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
