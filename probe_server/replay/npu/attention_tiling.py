"""Splits a large fusion attention by batch, by head, and by either its queries or its keys.

The whole call is prepared once. Each block then gets its own layout, masks and biases, spelt out.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.npu import attention_layout
from probe_server.replay.npu.attention_layout import Chunk, Layout
from probe_server.replay.rules.attention import SCORE_COPIES
from probe_server.replay.schemas import Arguments
from probe_server.replay.tiling.plan import Axis, Tiling

Prepare = Callable[[Arguments, list[Any]], Arguments]

_NAMES = {
    "queries": ("query", "query_rope", "dy", "attention_in"),
    "keys": ("key", "key_rope", "value"),
}
_STATISTICS = ("softmax_max", "softmax_sum")
# The dimensions of the batch, the heads and the tokens.
_DIMS = {
    "BNSD": (0, 1, 2), "BSND": (0, 2, 1), "BSH": (0, 2, 1), "SBH": (1, 2, 0), "TND": (0, 1, 0),
}  # fmt: skip


def forward(prepare: Prepare, a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    layout = Layout.of(a)
    tiling = _tiling(
        cache(lambda: prepare(a, observed)), layout, "queries", (0,), statistics=(1, 2)
    )
    if layout.name == "TND" and not layout.token_major:
        tiling = replace(tiling, arranged=dict.fromkeys((1, 2), partial(_token_major, layout)))
    return [tiling]


def backward(prepare: Prepare, rotary: bool, a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    layout, whole = Layout.of(a), cache(lambda: prepare(a, observed))
    tilings = [
        _tiling(whole, layout, "queries", (0, 4) if rotary else (0,)),
        _tiling(whole, layout, "keys", (1, 2, 5) if rotary else (1, 2)),
    ]
    if a.sink is not None:  # Its gradient needs every query of a head, but no score.
        last, heads = 6 if rotary else 4, tilings[0].axes[1]
        batch, queries = [range(layout.batch)], [range(layout.queries)]
        sinks = Tiling(
            [replace(heads, outputs={last: 0})],
            (last,),
            shared_arguments=tilings[0].shared_arguments,
            block_arguments=lambda spans: _block_arguments(
                whole(), "sinks", [*batch, *spans, *queries]
            ),
        )
        tilings.append(sinks)
    return tilings


def _tiling(
    whole: Callable[[], Arguments],
    layout: Layout,
    kind: str,
    outputs: Collection[int],
    statistics: Collection[int] = (),
) -> Tiling:
    every = (*_NAMES["queries"], *_NAMES["keys"])
    sizes = layout.batch, layout.key_heads, getattr(layout, kind)
    own = _DIMS["TND" if layout.name == "TND" else "BNSD"]
    axes = [
        Axis(
            sizes[at],
            dict.fromkeys(_NAMES[kind] if at == 2 else every, dim),
            dict.fromkeys(outputs, dim) | dict.fromkeys(statistics, own[at]),
            grouped=at == 1,
        )
        for at, dim in enumerate(_DIMS[layout.name])
    ]
    spans = (pair[kind == "queries"] for pair in layout.sequences)
    others = layout.heads // layout.key_heads * max(span.stop - span.start for span in spans)
    return Tiling(
        axes,
        (*outputs, *statistics),
        inner=lambda extents: math.prod(extents) * others * SCORE_COPIES,
        share=1 / 4,
        shared_arguments=lambda: (
            whole() | dict.fromkeys(("atten_mask", "pse", "blind", "spoilt", *_STATISTICS))
        ),
        block_arguments=lambda spans: _block_arguments(whole(), kind, spans),
    )


def _block_arguments(a: Arguments, kind: str, spans: Sequence[range]) -> dict[str, Any]:
    whole, (batches, key_heads, tokens) = a.layout, spans
    group = whole.heads // whole.key_heads
    heads = range(key_heads.start * group, key_heads.stop * group)
    queries = range(whole.queries) if kind == "keys" else tokens
    keys = tokens if kind == "keys" else range(whole.keys)
    rows, here = _rows(batches, heads, whole.heads), slice(queries.start, queries.stop)
    chunks, sequences = [], []
    for number, (own_queries, own_keys) in enumerate(whole.sequences if kind != "sinks" else ()):
        shared = _shared(own_queries, queries), _shared(own_keys, keys)
        if all(shared):
            part = _within(shared[0], own_queries.start), _within(shared[1], own_keys.start)
            chunks.append(Chunk(rows, own_queries, own_keys, number, whole, part))
            sequences.append((_within(shared[0], queries.start), _within(shared[1], keys.start)))
    sizes = len(batches), len(heads), len(key_heads), len(queries), len(keys)
    layout = Layout(whole.name, *sizes, tuple(sequences), token_major=True)
    arguments = {
        "tiled_by": kind,
        "layout": layout,
        "masks": [attention_layout.hidden(a, chunk) for chunk in chunks],
        "biases": [attention_layout.bias(a, chunk) for chunk in chunks if a.pse is not None],
        "blind": a.blind[rows, here],
        "sink": None if a.sink is None else a.sink[heads.start : heads.stop],
    }
    if "spoilt" in a:
        arguments["spoilt"] = a.spoilt[
            _rows(batches, key_heads, whole.key_heads), keys.start : keys.stop
        ]
        arguments |= {
            name: layout.stored(whole.loaded(a[name])[rows, here]) for name in _STATISTICS
        }
    return arguments


def _rows(batches: range, heads: range, count: int) -> Tensor:
    return torch.tensor([batch * count + head for batch in batches for head in heads])


def _shared(span: slice, window: range) -> range:
    return range(max(span.start, window.start), min(span.stop, window.stop))


def _within(span: range, start: int) -> slice:
    return slice(span.start - start, span.stop - start)


def _token_major(layout: Layout, statistic: Tensor) -> Tensor:
    if statistic.dim() != 3 or statistic.shape[:2] != (layout.queries, layout.heads):
        return statistic
    copies = [layout.loaded(copy) for copy in statistic.split(1, -1)]
    return torch.cat(copies, -1).transpose(0, 1).contiguous()
