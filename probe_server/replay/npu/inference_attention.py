"""The mathematics of inference attention: `softmax(mask(scale * Q K' + pse_shift)) V`.

Beside what `sequences` names, it reads the arguments in `DEFAULTS`. In a mask, True hides.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.npu import sequences
from probe_server.replay.npu.sequences import Span
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# The values of `sparse_mode`.
BANDED_MASK, MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = range(5)
ENDLESS = 2**31 - 1
UNKNOWN_CACHE = "the reference does not cover its cache's layout or packing"
DEFAULTS = {
    **dict.fromkeys(("query_rope", "key_rope", "block_table", "atten_mask", "pse_shift", "sink")),
    "sparse_mode": BANDED_MASK, "pre_tokens": ENDLESS, "next_tokens": ENDLESS,
    # For the keys and for the values, if they are quantised: a scale, an offset and their mode.
    "dequantisers": ((None, None, 0), (None, None, 0)),
}  # fmt: skip
# The axes of a scale or an offset in each mode, as [batch, heads, tokens, features].
_PER_CHANNEL, _PER_TOKEN, _PER_HEAD, _PER_HEAD_AND_TOKEN = range(4)

Hidden = Callable[[Arguments, Span], Tensor]


def rule(
    restate: Callable[[Arguments], Arguments],
    results: Callable[[Arguments, Tensor, Tensor, Tensor], Any],
    hidden: Hidden | None = None,
) -> Rule:
    """`results` gets the output, and each row's highest score and sum of weights, all in BSND."""
    hides = hidden or _hidden
    return sequences.by_sequence(
        lambda a: restate(Arguments({**DEFAULTS, **a})),
        lambda a, observed: _prepare(a, hides),
        reference=lambda a: results(a, *_attend(a, hides)),
        invariant=sequences.specified,
        scratch=("workspace",),
    )


def checked_mask(a: Arguments) -> Tensor | None:
    """Return the mask as [batch, heads, queries, keys].

    Most sparse modes state the pattern themselves. Their mask must be a fixed triangle, of which a
    corner is kept, to show that there is one.
    """
    mask: Tensor | None = a.atten_mask
    if a.sparse_mode not in range(BAND + 1):
        raise NotJudged(f"the reference does not know `sparse_mode={a.sparse_mode}`")
    if a.sparse_mode in (BANDED_MASK, MASK):
        if mask is None:
            return None
        return mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    if mask is None or not mask.bool().equal(torch.ones_like(mask, dtype=torch.bool).triu_(1)):
        raise NotJudged("its mask does not agree with its sparse mode, so no value is specified")
    return mask[..., :1, :1]


def _cropped(x: Tensor, span: Span) -> Tensor:
    """Pick a span's part from a mask or a bias, either of which may be padded."""
    own = x[span.number if len(x) > 1 else 0]
    if own.shape[-1] < span.keys or 1 < own.shape[-2] < span.queries:
        raise NotJudged("its mask or its bias is shorter than a sequence")
    return (own[:, span.positions] if own.shape[-2] > 1 else own)[..., : span.keys]


def _outside_pattern(a: Arguments, span: Span) -> Tensor:
    ahead = span.ahead(from_the_end=a.sparse_mode in (BOTTOM_RIGHT, BAND))[None]
    if a.sparse_mode in (TOP_LEFT, BOTTOM_RIGHT):
        return ahead > 0
    outside: Tensor = (ahead < -a.pre_tokens) | (ahead > a.next_tokens)
    return outside


def _hidden(a: Arguments, span: Span) -> Tensor:
    if a.atten_mask is None:
        return torch.zeros(1, 1, 1, dtype=torch.bool)
    if a.sparse_mode in (BANDED_MASK, MASK):
        return _cropped(a.atten_mask, span).bool()
    return _outside_pattern(a, span)


def _factor(a: Arguments, x: Tensor | None, mode: int, span: Span) -> Tensor | None:
    """Return a scale or an offset, so that it broadcasts to the span's keys."""
    if x is None or x.numel() == 1:
        return x if x is None else x.reshape(1, 1, 1)
    if mode in (_PER_CHANNEL, _PER_HEAD):
        return x.reshape(a.key_heads, 1, -1)
    if mode not in (_PER_TOKEN, _PER_HEAD_AND_TOKEN) or "T" in a.layout:
        raise NotJudged(f"the reference does not cover its cache's quantisation mode {mode}")
    heads = a.key_heads if mode == _PER_HEAD_AND_TOKEN else 1
    return x.reshape(-1, heads, x.shape[-1], 1)[span.number, :, : span.keys]


def _prepare(a: Arguments, hides: Hidden) -> Arguments:
    """Add each span's bias and factors, and `blind`, which marks the queries that see no key."""
    if a.query.itemsize == 1:
        raise NotJudged("the reference does not cover a quantised query")
    blind = torch.ones(*a.query.shape[:3], 1, dtype=torch.bool)
    for span, key, value in zip(a.spans, a.span_keys, a.span_values, strict=True):
        if key.shape[-1] != a.query.shape[-1]:
            raise NotJudged(UNKNOWN_CACHE)
        hidden = hides(a, span)
        is_banded = a.atten_mask is not None and a.sparse_mode == BANDED_MASK
        if is_banded and (_outside_pattern(a, span) & ~hidden).any():
            raise NotJudged("its mask does not agree with its band, so no value is specified")
        if hidden.any() and not all(x.float().isfinite().all() for x in (key, value)):
            raise NotJudged(
                "it holds NaN or infinity, and how far that spreads under a mask is open"
            )
        blind[span.place] = hidden.all(-1, keepdim=True).transpose(0, 1)
    if blind.all() and "is_block" not in a:
        raise NotJudged("its mask hides everything, so no value is specified")
    return a.replaced(
        query=a.query.masked_fill(blind, 0),
        blind=blind,
        pse_shift=None,
        biases=[None if a.pse_shift is None else _cropped(a.pse_shift, span) for span in a.spans],
        dequantisers=[
            [[_factor(a, x, mode, span) for x in pair] for *pair, mode in a.dequantisers]
            for span in a.spans
        ],
    )


def _dequantised(x: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    x = x if offset is None else x + offset
    return x if scale is None else x * scale


def _attend(a: Arguments, hides: Hidden) -> tuple[Tensor, Tensor, Tensor]:
    """The query heads that share a key head are multiplied with it as one matrix."""
    output = a.query.new_zeros(*a.query.shape[:3], a.width)
    peaks, totals = a.query.new_zeros(a.blind.shape), a.query.new_ones(a.blind.shape)
    for at, span in enumerate(a.spans):
        key, value = (
            _dequantised(a[name][at], *factors)
            for name, factors in zip(("span_keys", "span_values"), a.dequantisers[at], strict=True)
        )
        query, blind = (x[span.place].transpose(0, 1) for x in (a.query, a.blind))
        scores = query.reshape(a.key_heads, -1, query.shape[-1]) @ key.mT
        scores = scores.view(a.heads, -1, span.keys) * a.scale
        if a.biases[at] is not None:
            scores = scores + a.biases[at]
        scores = scores.masked_fill(hides(a, span), -math.inf)
        peak = scores.amax(-1, keepdim=True).masked_fill(blind, 0)
        if a.sink is not None:  # One more score in each row, which has no value.
            peak = torch.maximum(peak, a.sink[:, None, None])
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
        if a.sink is not None:
            total = total + (a.sink[:, None, None] - peak).exp()
        mixed = (weights.reshape(a.key_heads, -1, span.keys) @ value).view(a.heads, -1, a.width)
        for whole, own in ((output, mixed / total), (peaks, peak), (totals, total)):
            whole[span.place] = own.transpose(0, 1)
    return output, peaks, totals
