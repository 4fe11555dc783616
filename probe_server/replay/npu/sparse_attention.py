"""Attention over a choice of keys, and the indexer that makes the choice."""

import math
from typing import Any

import torch
from torch import Tensor, float32, int32

from probe_server.replay import formats
from probe_server.replay.npu import inference_attention, selection, sequences
from probe_server.replay.npu.inference_attention import BANDED_MASK, BOTTOM_RIGHT
from probe_server.replay.npu.sequences import Span, as_bsnd, laid_out, lengths
from probe_server.replay.rule import OperatorSpec, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_TIE_UNITS = 4  # A kernel may round each head's term to 16 bits before it adds them.
_NO_WINDOW = dict.fromkeys(("pre_tokens", "next_tokens"), 2**63 - 1)


def _restated(a: Arguments, key_layout: str, key_lengths: Any, by_query: Tensor) -> Arguments:
    if a.sparse_mode not in (BANDED_MASK, BOTTOM_RIGHT):
        raise NotJudged(f"the reference does not know `sparse_mode={a.sparse_mode}`")
    if a.key.shape[-2] != 1:
        raise NotJudged("the reference covers only one head of keys")
    return a.replaced(
        layout=a.layout_query,
        key_layout=key_layout.removeprefix("PA_"),
        block_table=a.block_table if key_layout.startswith("PA_") else None,
        token_axis=1,
        heads=a.query.shape[-2],
        key_heads=1,
        query_lengths=lengths(a.actual_seq_lengths_query, a.layout_query == "TND"),
        key_lengths=lengths(key_lengths, key_layout == "TND"),
        by_query=as_bsnd(by_query, a.layout_query, 1),
    )


def _in_the_future(a: Arguments, span: Span) -> Tensor:
    return span.ahead() > (0 if a.sparse_mode == BOTTOM_RIGHT else math.inf)


def _restated_attention(a: Arguments) -> Arguments:
    sums = ("DTN" if a.layout_query == "TND" else "BDSN") if a.return_softmax_lse else None
    return _restated(a, a.layout_kv, a.actual_seq_lengths_kv, a.sparse_indices).replaced(
        output_layouts=(a.layout_query, sums, sums),
        value=a.key if a.value is None else a.value,
        sparse_indices=None,
        scale=a.scale_value,
        sink=a.sinks,
    )


def _not_chosen(a: Arguments, span: Span) -> Tensor:
    """The kernel reads only as many of a row's choices as there are blocks that it may see."""
    choices, size = a.by_query[span.place][:, 0].long(), a.sparse_block_size
    future, blocks = _in_the_future(a, span), -(-span.keys // size)
    visible = -(-(~future).sum(-1, keepdim=True) // size)
    used = (choices >= 0) & (choices < visible)
    unread = ((choices < 0).cumsum(-1) > 0) | (torch.arange(choices.shape[-1]) >= visible)
    counts = choices.new_zeros(len(choices), blocks + 1)
    counts = counts.scatter_add(1, choices.masked_fill(~used, blocks), (~unread).long())
    if (used & unread & (counts.gather(1, choices.clamp(0, blocks)) == 0)).any():
        raise NotJudged("a row's valid choices do not come first, so no value is specified")
    counts = counts[:, torch.arange(span.keys) // size].masked_fill(future, 0)
    if (counts > 1).any():
        raise NotJudged("it chooses a key twice, so no value is specified")
    hidden: Tensor = counts[None] == 0
    return hidden


def _results(a: Arguments, *outputs: Tensor) -> tuple[Any, ...]:
    pairs = zip(outputs, a.output_layouts, strict=True)
    return tuple(layout and laid_out(x, layout) for x, layout in pairs)


def _restated_indexer(a: Arguments) -> Arguments:
    return _restated(a, a.layout_key, a.actual_seq_lengths_key, a.weights[..., None, :]).replaced(
        output_layouts=(a.layout_query, a.layout_query if a.return_value else None),
        **dict.fromkeys(("value", "query_rope", "key_rope", "weights")),
    )


def _terms(a: Arguments, at: int) -> Tensor:
    """Return what each head adds to a span's scores, as [queries, heads, keys]."""
    place = a.spans[at].place
    terms: Tensor = (a.query[place] @ a.span_keys[at][0].T).relu() * a.by_query[place].mT
    return terms


def _with_choices(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `choices`, and `blind` for their places that a query has too few keys to fill.

    The order of a row's choices means nothing to attention, so it is the device's.
    """
    shape, wide = (*a.query.shape[:2], 1, a.sparse_count), a.mapped(formats.converted)
    choices, blind = torch.zeros(shape, dtype=torch.int64), torch.ones(shape, dtype=torch.bool)
    given = None if observed[0] is None else as_bsnd(observed[0], a.layout, 1).long()
    unit = formats.number_format(a.query.dtype).unit
    for at, span in enumerate(a.spans):
        terms, future = _terms(wide, at), _in_the_future(a, span)
        scores, count = terms.sum(1).masked_fill(future, -math.inf), min(shape[-1], span.keys)
        margin = terms.norm(dim=1).amax(-1, keepdim=True) * (_TIE_UNITS * unit)
        spare = torch.arange(count) >= (~future).sum(-1, keepdim=True)
        theirs = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
        if given is not None and given.shape == shape:
            theirs = torch.where(spare, theirs, given[span.place][:, 0, :count])
        own = scores.gather(-1, theirs.clamp(0, span.keys - 1))
        order = own.argsort(dim=-1, descending=True, stable=True)
        ranked = selection.best(scores, count, theirs.gather(-1, order), margin)
        choices[span.place][:, 0, :count] = ranked.scatter(-1, order, ranked)
        blind[span.place][:, 0, :count] = spare
    return a.replaced(choices=choices, blind=blind)


def _index(a: Arguments) -> tuple[Any, ...]:
    values = a.query.new_zeros(a.choices.shape)
    for at, span in enumerate(a.spans if a.return_value else ()):
        values[span.place] = _terms(a, at).sum(1, keepdim=True).gather(-1, a.choices[span.place])
    return _results(a, a.choices.to(int32), values)


SPECS = {
    "npu.npu_sparse_flash_attention": OperatorSpec(
        takes(
            "query key value sparse_indices scale_value", block_table=None,
            actual_seq_lengths_query=None, actual_seq_lengths_kv=None, query_rope=None,
            key_rope=None, sparse_block_size=1, layout_query="BSND", layout_kv="BSND",
            sparse_mode=3, **_NO_WINDOW, attention_mode=0, return_softmax_lse=False, sinks=None,
        ),
        ("query", float32, float32),
        inference_attention.rule(_restated_attention, _results, _not_chosen),
        unsupported=tuple(_NO_WINDOW),
    ),
    "npu.npu_lightning_indexer": OperatorSpec(
        takes(
            "query key weights", actual_seq_lengths_query=None, actual_seq_lengths_key=None,
            block_table=None, layout_query="BSND", layout_key="BSND", sparse_count=2048,
            sparse_mode=3, **_NO_WINDOW, return_value=False,
        ),
        (int32, "query"),
        sequences.by_sequence(
            _restated_indexer, _with_choices, reference=_index, invariant=sequences.specified,
            follows_ties=True,
        ),
        unsupported=tuple(_NO_WINDOW),
    ),
}  # fmt: skip
