"""Writes into a cache of keys and values, and reads from one. A slot holds one token."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.non_aten import Updated, shows_writes
from probe_server.replay.npu.sequences import lengths, paged
from probe_server.replay.rule import OperatorSpec, Rule, always, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

TILE_BYTES = 32  # Of a token's features that lie together in the NZ layout.
_UNKNOWN_LAYOUT = "the reference does not cover its cache's layout"


@dataclass(frozen=True)
class Slots:
    """Where a call is to write its tokens."""

    numbers: Tensor  # For each token. One that is negative is not written.
    # It views a contiguous cache as [blocks, slots of a block, ...].
    in_blocks: Callable[[Tensor], Tensor] = lambda cache: cache
    undecided: Tensor | None = None  # Further slots that may or may not be written.

    def rows(self, cache: Tensor) -> Tensor:
        """Return a cache as [slots, features]."""
        blocks = self.in_blocks(cache.contiguous())
        return blocks.reshape(blocks.shape[:2].numel(), -1)

    def stored(self, cache: Tensor, tokens: Tensor) -> Tensor:
        """Return a copy of the cache with the tokens in it."""
        used, copy = self.numbers >= 0, cache.clone(memory_format=torch.contiguous_format)
        blocks = self.in_blocks(copy)
        if tokens.numel() != len(used) * blocks.shape[2:].numel():
            raise NotJudged(_UNKNOWN_LAYOUT)
        if (self.numbers >= blocks.shape[:2].numel()).any():
            raise NotJudged("a slot lies outside the cache, so no value is specified")
        blocks[self._places(self.numbers[used], blocks)] = tokens.reshape(-1, *blocks.shape[2:])[
            used
        ]
        return copy

    def specified(self, cache: Tensor) -> Tensor:
        """Return the cache with zeros in each slot that several tokens name, or is undecided."""
        numbers, counts = self.numbers[self.numbers >= 0].unique(return_counts=True)
        open_ = torch.cat(
            [numbers[counts > 1], *([] if self.undecided is None else [self.undecided])]
        )
        if len(open_):
            cache = cache.clone(memory_format=torch.contiguous_format)
            blocks = self.in_blocks(cache)
            blocks[self._places(open_, blocks)] = 0
        return cache

    @staticmethod
    def _places(numbers: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        return numbers // blocks.shape[1], numbers % blocks.shape[1]


def writing(caches: int, slots: Callable[[Arguments], Slots], reference: Any, **rule: Any) -> Rule:
    """Return the rule of an operator whose last outputs are so many caches. It adds `slots`."""

    def specified(a: Arguments, outputs: list[Any]) -> list[Any]:
        return [*outputs[:-caches], *map(a.slots.specified, outputs[-caches:])]

    return Rule(
        prepare=lambda a, observed: a.replaced(slots=slots(a)),
        reference=reference,
        invariant=specified,
        **rule,
    )


def _is_tiled(cache: Tensor, tokens: Tensor) -> bool:
    """Tell by its shape whether it has the NZ layout: [blocks, tiles, slots, a tile's features]."""
    return cache.shape[2:] != tokens.shape[1:] and cache.shape[-1] * cache.itemsize == TILE_BYTES


def _mapped_slots(a: Arguments) -> Slots:
    """ATB goes by the cache's format, which does not travel."""
    if a.key.dim() > 3:
        raise NotJudged("the reference does not cover a compressed cache")
    if "slot_indices" in a:
        numbers, is_tiled = a.slot_indices, _is_tiled(a.key_cache, a.key)
    else:
        numbers, is_tiled = a.slot_mapping, a.get("cache_mode") == "PA_NZ"
    if is_tiled and a.key_cache.shape[-1] * a.key_cache.itemsize != TILE_BYTES:
        raise NotJudged("its cache has not the NZ layout that its `cache_mode` names")
    numbers = numbers.long().flatten()
    return Slots(numbers, lambda cache: cache.movedim(-2, 1)) if is_tiled else Slots(numbers)


def _scatter(a: Arguments) -> Updated:
    names = ("key", "value")
    return Updated({f"{x}_cache": a.slots.stored(a[f"{x}_cache"], a[x]) for x in names})


def _one_to_a_block(depth: int, cache: Tensor) -> Tensor:
    return cache.flatten(0, depth - 1)[:, None]


def _indexed_slots(a: Arguments) -> Slots:
    """The manual allows no negative index. One may be passed over, or be counted from the end."""
    depth = a.indices.shape[-1]
    indices, sizes = a.indices.long().reshape(-1, depth), a.self.shape[:depth]
    bounds = torch.tensor(sizes)
    if ((indices < -bounds) | (indices >= bounds)).any():
        raise NotJudged("an index lies outside the tensor, so no value is specified")
    steps = torch.tensor([sizes[at + 1 :].numel() for at in range(depth)])
    numbers, negative = (indices % bounds * steps).sum(-1), (indices < 0).any(-1)
    return Slots(
        numbers.masked_fill(negative, -1), partial(_one_to_a_block, depth), numbers[negative]
    )


def _with_tokens(a: Arguments, observed: list[Any]) -> Arguments:
    """Put in place of each cache the tokens that are asked for."""
    counts = a.seq_lens.tolist()
    if a.is_seq_lens_cumsum:
        counts = [end - start for start, end in pairwise(counts)]
    axis = -2 if _is_tiled(a.key_cache, a.key) else 1
    size, starts = a.key_cache.shape[axis], lengths(a.seq_offset, False) or [0] * len(counts)
    if axis == -2 and any(starts):
        raise NotJudged("chips disagree on whether an offset into an NZ cache counts blocks")
    if any(start % size for start in starts):
        raise NotJudged("the reference covers only offsets at the start of a block")

    def tokens(cache: Tensor) -> Tensor:
        each = zip(a.block_tables, starts, counts, strict=False)
        return torch.cat([paged(cache, axis, row[at // size :], n) for row, at, n in each])

    return a.replaced(key_cache=tokens(a.key_cache), value_cache=tokens(a.value_cache))


def _gather(a: Arguments) -> Updated:
    def filled(target: Tensor, tokens: Tensor) -> Tensor:
        if tokens.shape[1] != target.shape[1:].numel():
            raise NotJudged(_UNKNOWN_LAYOUT)
        return torch.cat([tokens[: len(target)], target.flatten(1)[len(tokens) :]]).view(
            target.shape
        )

    return Updated({name: filled(a[name], a[f"{name}_cache"]) for name in ("key", "value")})


def _scatter_nd(a: Arguments) -> Any:
    return a.slots.stored(a.self, a.updates)


_COMPRESSION = dict.fromkeys(("compress_lens", "compress_seq_offsets", "seq_lens"))
_BOTH = writing(2, _mapped_slots, _scatter, exact=always)
_BY_INDEX = OperatorSpec(
    takes("self indices updates"), ("self",), writing(1, _indexed_slots, _scatter_nd, exact=always)
)

SPECS = {
    "npu.npu_scatter_pa_kv_cache": OperatorSpec(
        takes("key value key_cache value_cache slot_mapping", **_COMPRESSION, cache_mode="PA_NZ"),
        (),
        _BOTH,
        unsupported=tuple(_COMPRESSION),
        applies=shows_writes,
    ),
    "npu.npu_scatter_pa_cache": OperatorSpec(
        takes("key slot_mapping key_cache", **_COMPRESSION),
        ("key_cache",),
        writing(1, _mapped_slots, lambda a: a.slots.stored(a.key_cache, a.key), exact=always),
        unsupported=tuple(_COMPRESSION),
        applies=shows_writes,
    ),
    "atb._npu_reshape_and_cache": OperatorSpec(
        takes("key value key_cache value_cache slot_indices"), (), _BOTH
    ),
    "npu.npu_scatter_nd_update": _BY_INDEX,
    "npu.npu_scatter_nd_update_": replace(_BY_INDEX, applies=shows_writes),
    "npu.npu_gather_pa_kv_cache": OperatorSpec(
        takes(
            "key_cache value_cache block_tables seq_lens key value",
            seq_offset=None,
            is_seq_lens_cumsum=False,
        ),
        (),
        Rule(prepare=_with_tokens, reference=_gather, exact=always),
        applies=shows_writes,
    ),
}
