"""The sequences of an inference call: where each one's queries lie, and which keys are its own.

A layout names a tensor's axes: B is the batch, S a sequence's tokens, T the tokens of all
sequences in turn, N the heads, D a head's features, and H the last two together. Every layout is
brought to BSND, in which T makes one batch.

An operator's entry first restates its call with these names: `query`, `key`, `value` and the rotary
part of the first two; `heads`, `key_heads`; `layout`, `key_layout` and `output_layouts`;
`query_lengths`, `key_lengths`; and for a paged cache `block_table` and `token_axis`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import Rule
from probe_server.replay.rules.attention import SCORE_COPIES
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling

_LAYOUTS = ("BSH", "BSND", "BNSD", "NBSD", "NSD", "TND", "NTD", "TH")
_MISFIT = "its sequence lengths do not fit its tensors, so no value is specified"


@dataclass(frozen=True)
class Span:
    """The queries of one sequence, or those of them that a block of a large call has."""

    number: int  # Of the sequence.
    queries: int  # Of the whole sequence.
    keys: int
    first_key: int  # Among those of all sequences, if they lie in turn.
    batch: int
    rows: slice
    skipped: int = 0  # The sequence's queries that come before `rows`.

    @property
    def place(self) -> tuple[int, slice]:
        return self.batch, self.rows

    @property
    def positions(self) -> slice:
        return slice(self.skipped, self.skipped + self.rows.stop - self.rows.start)

    def ahead(self, from_the_end: bool = True) -> Tensor:
        """Return how far each key lies ahead of each query, with their ends or starts aligned."""
        shift = self.keys - self.queries if from_the_end else 0
        return torch.arange(self.keys) - (torch.arange(self.queries)[self.positions, None] + shift)


def _axes(layout: str) -> str:
    axes = layout.replace("T", "S").replace("H", "ND")
    return axes if "B" in axes else f"B{axes}"


def as_bsnd(x: Tensor, layout: str, heads: int) -> Tensor:
    x = torch.unflatten(x, -1, (heads, -1)) if layout.endswith("H") else x
    return (x if "B" in layout else x[None]).permute([_axes(layout).index(a) for a in "BSND"])


def laid_out(x: Tensor, layout: str) -> Tensor:
    """Undo `as_bsnd`."""
    x = x.permute(["BSND".index(axis) for axis in _axes(layout)])
    x = x if "B" in layout else x[0]
    return x.flatten(-2) if layout.endswith("H") else x


def lengths(given: Any, cumulative: bool) -> list[int] | None:
    numbers = given.flatten().tolist() if torch.is_tensor(given) else list(given or ())
    if cumulative:
        numbers = [end - start for start, end in pairwise([0, *numbers])]
    return numbers or None


def paged(cache: Tensor, token_axis: int, blocks: Tensor, count: int) -> Tensor:
    """Return the first `count` tokens of the blocks listed, each flat. No other token is read."""
    needed = -(-count // cache.shape[token_axis])
    blocks = blocks[:needed].long()
    if len(blocks) < needed or ((blocks < 0) | (blocks >= len(cache))).any():
        raise NotJudged("its block table leads outside the cache, so no value is specified")
    return cache[blocks].movedim(token_axis, 1).flatten(0, 1).flatten(1)[:count]


def _spans(a: Arguments) -> list[Span]:
    batch, rows = a.query.shape[:2]
    is_packed, is_paged = "T" in a.layout, a.block_table is not None
    count = len(a.query_lengths or ()) if is_packed else batch
    room = math.inf if is_paged else as_bsnd(a.key, a.key_layout, a.key_heads).shape[1]
    queries, keys = a.query_lengths or [rows], a.key_lengths or [room]
    queries, keys = (own * count if len(own) == 1 else own[:count] for own in (queries, keys))
    if not count or min(len(queries), len(keys)) < count or min(*queries, *keys) < 0:
        raise NotJudged(_MISFIT)
    extent = sum if is_packed else max
    if extent(queries) > rows or extent(keys) > room or math.inf in keys:
        raise NotJudged(_MISFIT)
    starts, first_keys = (
        [0, *accumulate(own)] if is_packed else [0] * count for own in (queries, keys)
    )
    return [
        Span(n, q, k, first_keys[n], 0 if is_packed else n, slice(starts[n], starts[n] + q))
        for n, (q, k) in enumerate(zip(queries, keys, strict=True))
        if q and k
    ]


def _described(a: Arguments) -> Arguments:
    """Bring the query to BSND, and add `spans`."""
    if not {a.layout, a.key_layout, a.output_layouts[0]} <= {*_LAYOUTS}:
        raise NotJudged("the reference does not know its layout")
    if not a.query.numel() or not a.key.numel():
        raise NotJudged("it has no queries or no keys")
    parts = [as_bsnd(x, a.layout, a.heads) for x in (a.query, a.query_rope) if x is not None]
    if parts[0].shape[2] != a.heads or a.heads % a.key_heads:
        raise NotJudged("its numbers of heads do not fit its tensors")
    a = a.replaced(query=torch.cat(parts, -1) if parts[1:] else parts[0], query_rope=None)
    if not (spans := _spans(a)):
        raise NotJudged("it has no queries or no keys")
    return a.replaced(spans=spans)


def _tokens(a: Arguments, x: Tensor, span: Span) -> Tensor:
    """Return a sequence's keys or values as [heads, tokens, features]."""
    if a.block_table is not None:
        own = paged(x, a.token_axis, a.block_table[span.number], span.keys)
    else:
        batch = as_bsnd(x, a.key_layout, a.key_heads)[span.batch]
        own = batch[span.first_key : span.first_key + span.keys]
    return own.reshape(span.keys, a.key_heads, -1).transpose(0, 1)


def _part(a: Arguments, batches: range, rows: range) -> Arguments:
    """Return the arguments for some of the queries, with `span_keys` and `span_values`."""
    spans, placed = [], []
    for span in a.spans:
        start, stop = max(span.rows.start, rows.start), min(span.rows.stop, rows.stop)
        if span.batch in batches and start < stop:
            spans.append(span)
            own = slice(start - rows.start, stop - rows.start)
            batch, skipped = span.batch - batches.start, start - span.rows.start
            placed.append(replace(span, batch=batch, rows=own, skipped=skipped))
    keys = [[_tokens(a, x, s) for x in (a.key, a.key_rope) if x is not None] for s in spans]
    here = slice(batches.start, batches.stop), slice(rows.start, rows.stop)
    return a.replaced(
        **dict.fromkeys(("key", "key_rope", "value")),
        **{name: a[name][here] for name in ("query", "by_query") if a.get(name) is not None},
        spans=placed,
        span_keys=[torch.cat(parts, -1) for parts in keys],
        span_values=[_tokens(a, a.value, span) for span in spans if a.value is not None],
        width=None
        if a.value is None
        else _tokens(a, a.value, replace(a.spans[0], keys=1)).shape[2],
    )


def by_sequence(
    restate: Callable[[Arguments], Arguments],
    finish: Callable[[Arguments, list[Any]], Arguments],
    **rule: Any,
) -> Rule:
    """Return a rule that checks a large call in blocks of queries.

    `restate` may add `by_query`, a tensor in BSND that is cut as the query is. `finish` prepares
    the call or a block, once that has its `span_keys` and `span_values`.
    """

    def prepare(a: Arguments, observed: list[Any]) -> Arguments:
        if "spans" not in a:
            a = _described(restate(a))
            a = _part(a, *map(range, a.query.shape[:2]))
        return finish(a, observed)

    def tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
        return [_tiling(a, _described(restate(a)))]

    return Rule(prepare=prepare, tilings=tilings, **rule)


def _tiling(given: Arguments, a: Arguments) -> Tiling:
    layouts = {i: name.replace("T", "S") for i, name in enumerate(a.output_layouts) if name}
    axes = [
        Axis(size, {}, {i: name.index(axis) for i, name in layouts.items() if axis in name})
        for size, axis in zip(a.query.shape, "BS", strict=False)
    ]
    longest, features = max(span.keys for span in a.spans), a.query.shape[-1]

    def inner(extents: Sequence[int]) -> int:
        queries = math.prod(extents)
        held = min(queries, len(a.spans)) * longest * a.key_heads * features * 2
        return int(held + queries * a.heads * (longest * SCORE_COPIES + features))

    return Tiling(
        axes,
        [*layouts],
        inner=inner,
        share=1 / 4,
        shared_arguments=lambda: dict.fromkeys(given),
        block_arguments=lambda spans: _part(a, *spans).replaced(is_block=True),
    )


def specified(a: Arguments, outputs: list[Any]) -> list[Any]:
    """Return the outputs with zeros where `blind`, which is in BSND, marks no value as due."""
    return [
        laid_out(as_bsnd(x, layout, a.heads).masked_fill(a.blind, 0), layout) if layout else x
        for x, layout in zip(outputs, a.output_layouts, strict=True)
    ]
