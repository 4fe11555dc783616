"""Fusion attention: `softmax(mask(scale * (Q K' + pse))) V`, in its three versions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay.npu import attention_layout, attention_tiling
from probe_server.replay.npu.attention_layout import Chunk, Layout, chunks, hidden
from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_SYNONYMS = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}
_ONLY_IN_V2 = {"query_rope": None, "key_rope": None, "pse_type": 1}
_CARES_FOR_BLIND_ROWS = 2  # A value of `inner_precise`.
# The kernel silences a blind query by saving the largest float32 as its sum, which leaves each key
# a weight of 3e-39 in backward. Adding this to both sides hides that where a gradient should be 0.
_BLIND_ROWS_FLOOR = 2.0**-70


def _prepare(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `layout`, and `blind`, which marks the queries that see no key and so have no value."""
    if "tiled_by" in a:  # A block of a call that was prepared whole.
        return a
    a = Arguments({**_ONLY_IN_V2, **{_SYNONYMS.get(key, key): value for key, value in a.items()}})
    if a.keep_prob != 1:
        raise NotJudged("its dropout mask is made inside the kernel and is not returned")
    layout = Layout.of(a)
    attention_layout.check_mask(a, layout)
    attention_layout.check_bias(a, layout)
    blind = torch.ones(layout.batch * layout.heads, layout.queries, 1, dtype=torch.bool)
    for strip in attention_layout.strips(layout):
        blind[:, strip.queries][:, strip.part[0]] = hidden(a, strip).all(-1, keepdim=True)
    if blind.all():
        raise NotJudged("its mask hides everything, so no value is specified")
    if a.atten_mask is not None and not _is_finite(a, layout):
        raise NotJudged("it holds NaN or infinity, and how far that spreads under a mask is open")
    return a.replaced(layout=layout, blind=blind)


def _is_finite(a: Arguments, layout: Layout) -> bool:
    """A hidden infinity gives NaN in the tiles that a kernel computes, but not in the others."""
    queries, keys = layout.sequences[-1]
    used = {"query": queries.stop, "dy": queries.stop, "key": keys.stop, "value": keys.stop}
    return all(
        (a[key][:end] if layout.name == "TND" else a[key]).isfinite().all()
        for key, end in used.items()
        if key in a
    )


def _operands(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The rotary parts, if there are any, are further features of the query and the key."""
    layout = a.layout
    query, key = layout.split(a.query, layout.heads), layout.per_query_head(a.key)
    if a.query_rope is not None:
        query = torch.cat([query, layout.split(a.query_rope, layout.heads)], -1)
        key = torch.cat([key, layout.per_query_head(a.key_rope)], -1)
    return query, key, layout.per_query_head(a.value)


def _scores(a: Arguments, chunk: Chunk, query: Tensor, key: Tensor) -> Any:
    scores = query[chunk.rows, chunk.queries] @ key[chunk.rows, chunk.keys].mT
    if (bias := attention_layout.bias(a, chunk)) is None:
        scores = scores * a.scale
    elif a.pse_type == 1:
        scores = (scores + bias) * a.scale
    else:
        scores = scores * a.scale + bias
    return scores.masked_fill(hidden(a, chunk).to(scores.device), -math.inf)


def _sinks(a: Arguments) -> Any:
    """A sink is one more score in each row of its head. It is not scaled, and has no value."""
    return a.sink.repeat(a.layout.batch)[:, None, None]


def _forward(a: Arguments) -> list[Tensor]:
    layout, (query, key, value) = a.layout, _operands(a)
    output = query.new_zeros(*query.shape[:2], value.shape[-1])
    peaks, totals = (query.new_zeros(a.blind.shape) for _ in range(2))
    for chunk in chunks(layout):
        here = chunk.rows, chunk.queries
        scores = _scores(a, chunk, query, key)
        peak = scores.amax(-1, keepdim=True).masked_fill(a.blind[here], 0)
        if a.sink is not None:
            peak = torch.maximum(peak, _sinks(a)[chunk.rows])
        peak = peak.detach()  # So that its derivative cancels only where the kernel's does.
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True).masked_fill(a.blind[here], 1)
        if a.sink is not None:
            total = total + (_sinks(a)[chunk.rows] - peak).exp()
        output[here] = weights @ value[chunk.rows, chunk.keys] / total
        peaks[here], totals[here] = peak, total
    return [layout.join(output), layout.stored(peaks), layout.stored(totals)]


def _without(unspecified: Tensor, layout: Layout, x: Any) -> Any:
    """Return `x`, which is in the call's layout, with zeros at the tokens marked."""
    rows = layout.split(x, len(unspecified) // layout.batch)
    return layout.join(rows.masked_fill(unspecified, 0))


def _seeing_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    statistics = [x.masked_fill(a.layout.stored(a.blind), 0) for x in outputs[1:3]]
    return [_without(a.blind, a.layout, outputs[0]), *statistics, *outputs[3:]]


def _prepare_backward(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `spoilt`, which marks the rows whose blind queries may add anything to the keys' sums.

    The kernel takes care of blind queries if it is told to, or if the sparse mode shows them.
    """
    if "tiled_by" in a:
        return a
    a = _prepare(a, observed)
    if any(a[key] is None for key in ("softmax_max", "softmax_sum", "attention_in")):
        raise NotJudged("it was not given the forward call's output and statistics")
    layout = a.layout
    careless = attention_layout.reads_whole_mask(a) and a.inner_precise != _CARES_FOR_BLIND_ROWS
    stray = a.blind & (layout.split(a.dy, layout.heads) != 0).any(-1, keepdim=True) & careless
    spoilt = torch.ones(len(a.blind), layout.keys, 1, dtype=torch.bool)
    for chunk in chunks(layout):
        spoilt[chunk.rows, chunk.keys] = stray[chunk.rows, chunk.queries].any(1, keepdim=True)
    spoilt = layout.groups(spoilt).any(1)
    if spoilt.all():
        raise NotJudged("its mask hides whole rows, which without `inner_precise=2` spoil the sums")
    return a.replaced(spoilt=spoilt, sink_spoilt=bool(stray.any()))


def _backward(a: Arguments) -> list[Any]:
    """Return the gradients of the query, key, value, `pse`, both rotary parts and the sink.

    It uses the saved output and statistics as given, so a fault in forward stays there.
    Multiplying by one stands for their rounding: a kernel may as well compute them again.
    """
    layout, (query, key, value) = a.layout, _operands(a)
    grad, output = (
        layout.split(x, layout.heads).masked_fill(a.blind, 0) for x in (a.dy, a.attention_in)
    )
    peak = layout.loaded(a.softmax_max).masked_fill(a.blind, 0) * 1.0
    total = layout.loaded(a.softmax_sum).masked_fill(a.blind, 1) * 1.0
    common = (grad * (output * 1.0)).sum(-1, keepdim=True)
    grad_query, grad_key, grad_value = (x.new_zeros(x.shape) for x in (query, key, value))
    for chunk in chunks(layout):
        here, there = (chunk.rows, chunk.queries), (chunk.rows, chunk.keys)
        weights = (_scores(a, chunk, query, key) - peak[here]).exp() / total[here]
        grad_scores = weights * (grad[here] @ value[there].mT - common[here])
        if a.get("tiled_by") != "keys":
            grad_query[here] = grad_scores @ key[there] * a.scale
        if a.get("tiled_by") != "queries":
            grad_key[there] = grad_scores.mT @ query[here] * a.scale
            grad_value[there] = weights.mT @ grad[here]
    grad_key, grad_value = (layout.groups(x).sum(1) for x in (grad_key, grad_value))
    size = layout.split(a.query, layout.heads).shape[-1]
    main = [layout.join(x) for x in (grad_query[..., :size], grad_key[..., :size], grad_value)]
    rotary = [
        None if a.query_rope is None else layout.join(x[..., size:]) for x in (grad_query, grad_key)
    ]
    grad_sink = None
    if a.sink is not None and not a.sink_spoilt:
        terms = -(_sinks(a) - peak).exp() / total * common
        grad_sink = terms.reshape(layout.batch, layout.heads, -1).sum((0, 2))
    # The gradient of `pse` is allocated, but the kernel's manual calls it reserved and unused.
    return [*main, None, *rotary, grad_sink]


def _backward_without_rotary(a: Arguments) -> list[Any]:
    gradients = _backward(a)
    return [*gradients[:4], gradients[-1]]


def _specified_gradients(a: Arguments, outputs: list[Any]) -> list[Any]:
    marks = {0: a.blind, 1: a.spoilt, 2: a.spoilt}
    if a.query_rope is not None:
        marks |= {4: a.blind, 5: a.spoilt}
    if a.blind.any():
        outputs = [
            x + _BLIND_ROWS_FLOOR if i in (1, 2, 5) and x is not None else x
            for i, x in enumerate(outputs)
        ]
    return [
        _without(marks[i], a.layout, x) if i in marks and x is not None else x
        for i, x in enumerate(outputs)
    ]


def _window(spelling: str) -> dict[str, int]:
    return {f"pre_{spelling}": 2**31 - 1, f"next_{spelling}": 2**31 - 1, "inner_precise": 0}


_MASKS = dict.fromkeys(("pse", "padding_mask", "atten_mask"))
_SAVED = dict.fromkeys(("softmax_max", "softmax_sum", "softmax_in", "attention_in"))
_ROTARY = dict.fromkeys(("query_rope", "key_rope"))
_SPARSITY = {
    **dict.fromkeys(("prefix", "actual_seq_qlen", "actual_seq_kvlen")),
    "sparse_mode": 0, "gen_mask_parallel": True, "sync": False,
}  # fmt: skip
_MADE_BIAS = {"pse_type": 1, "q_start_idx": None, "kv_start_idx": None}
_SINK = {"softmax_layout": "", "sink": None}
# These matter only with dropout.
_SEEDS = {"dropout_mask": None, "seed": 0, "offset": 0}
_SAVED_SEEDS = {"seed": 0, "offset": 0, "numels": 0}
_UNSUPPORTED = ("padding_mask", "q_start_idx", "kv_start_idx")


def _forward_entry(extras: int, spelling: str, rotary: Any, last: Any) -> OperatorSpec:
    """`extras` counts the results that hold nothing to judge: a reserved tensor, and the seeds."""
    parameters = takes(
        "query key value head_num input_layout",
        **{**_MASKS, **rotary, "scale": 1.0, "keep_prob": 1.0},
        **{**_window(spelling), **_SPARSITY, **last},
    )
    rule = Rule(
        prepare=_prepare,
        reference=lambda a: (*_forward(a), *[None] * extras),
        invariant=_seeing_rows,
        tilings=partial(attention_tiling.forward, _prepare),
        scratch=("workspace",),
    )
    results = ("query", float32, float32, *[None] * extras)
    return OperatorSpec(parameters, results, rule, unsupported=_UNSUPPORTED)


def _backward_entry(spelling: str, rotary: Any, last: Any) -> OperatorSpec:
    parameters = takes(
        "query key value dy head_num input_layout",
        **{**_MASKS, **_SAVED, **rotary, "scale_value": 1.0, "keep_prob": 1.0},
        **{**_window(spelling), **_SAVED_SEEDS, **_SPARSITY, **last},
    )
    rule = Rule(
        prepare=_prepare_backward,
        reference=_backward if rotary else _backward_without_rotary,
        invariant=_specified_gradients,
        tilings=partial(attention_tiling.backward, _prepare_backward, bool(rotary)),
        scratch=("workspace",),
    )
    results = ("query", "key", "value", *[None] * (2 + len(rotary)))
    return OperatorSpec(parameters, results, rule, unsupported=_UNSUPPORTED)


SPECS = {
    "npu.npu_fusion_attention": _forward_entry(4, "tockens", {}, _SINK | _SEEDS),
    "npu.npu_fusion_attention_v2": _forward_entry(
        4, "tokens", _ROTARY, _MADE_BIAS | _SINK | _SEEDS
    ),
    "npu.npu_fusion_attention_v3": _forward_entry(3, "tockens", {}, _SINK | {"workspace": None}),
    "npu.npu_fusion_attention_grad": _backward_entry("tockens", {}, _SINK),
    "npu.npu_fusion_attention_grad_v2": _backward_entry("tokens", _ROTARY, _MADE_BIAS | _SINK),
    "npu.npu_fusion_attention_grad_v3": _backward_entry("tockens", {}, _SINK | {"workspace": None}),
}
