"""Fused attention, from its definition. The CPU's own kernel misreads some strides.

In a block of a large call, `ahead` is how far the first query lies beyond the first key.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from probe_server.replay.rule import Rule, each
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling

# A mask of -1e9 or the dtype's minimum leaves nothing of a float32 score that it is added to.
_SWAMPING = -1e6
# A trial holds this many times more for each score than for an element of a plain call.
SCORE_COPIES = 4
_OF_QUERIES = ("query", "grad_out", "grad_out_", "out", "logsumexp")
_OF_KEYS = ("key", "value")
_STRIP = 64


def _without_dropout(a: Arguments, observed: list[Any]) -> Arguments:
    if a.dropout_p:
        raise NotJudged("its dropout mask is made inside the kernel and is not returned")
    if a.query.dim() != 4:
        raise NotJudged("attention is checked only for [batch, heads, tokens, size] inputs")
    return a.replaced(observed=observed)


def _per_query_head(a: Arguments, tensor: torch.Tensor) -> torch.Tensor:
    group = a.query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, dim=1)


def _per_key_head(a: Arguments, tensor: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(tensor, 1, (a.key.shape[1], -1)).sum(2)


def _scale(a: Arguments) -> float:
    return float(a.query.shape[-1] ** -0.5 if a.scale is None else a.scale)


def _masks(a: Arguments, bias: torch.Tensor | None, size: Sequence[int]) -> tuple[Any, Any]:
    """Mark the hidden scores, and the rows, as in left padding, whose mask swamps every score."""
    hidden = swamped = torch.zeros(size, dtype=torch.bool, device=a.query.device)
    if a.is_causal:
        hidden = (~hidden).triu(1 + a.get("ahead", 0))
    if bias is None:
        return hidden, swamped[:, :1]
    if bias.dtype == torch.bool:
        return hidden | ~bias, swamped[:, :1]
    swamped = (bias < _SWAMPING) & bias.isfinite() & ~hidden
    hidden = hidden | (bias == -math.inf)
    return hidden, (hidden | swamped).all(-1, keepdim=True) & swamped.any(-1, keepdim=True)


def _bias(a: Arguments) -> Any:
    return a.get("attn_mask", a.get("attn_bias"))


def _scores(a: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """Also return the swamped rows."""
    scores: torch.Tensor = a.query @ _per_query_head(a, a.key).mT * _scale(a)
    hidden, rows = _masks(a, bias := _bias(a), scores.shape[-2:])
    if bias is not None and bias.dtype != torch.bool:
        scores, rows = scores + bias, a.get("swamped", rows)
        hidden = hidden | rows
    return scores.masked_fill(hidden, -math.inf), rows


def _forward(a: Arguments) -> list[Any]:
    scores, swamped = _scores(a)
    peak = scores.amax(-1, keepdim=True)
    blind = peak == -math.inf  # A row that sees no key gives zeros.
    weights = (scores - peak.masked_fill(blind, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    outputs: list[Any] = [None] * len(a.observed)  # The rest are seeds and lengths.
    values = _per_query_head(a, a.value)
    outputs[0] = weights / total @ values
    if swamped.any() and a.observed[0].shape == outputs[0].shape:
        # Such a row may weigh the values in any way.
        low, high = values.aminmax(dim=-2, keepdim=True)
        seen = a.observed[0].to(low).nan_to_num(0).clamp(low.clamp(max=0), high.clamp(min=0))
        outputs[0] = torch.where(swamped, seen, outputs[0])
    if (seen := a.observed[1]) is not None and seen.numel():
        # Kernels give it a last dimension of 1, or pad its rows.
        sums, tokens = seen.to(peak).flatten(2), scores.shape[-2]
        rows = torch.where(blind[..., 0], sums[..., :tokens], (peak + total.log())[..., 0])
        outputs[1] = torch.cat([rows, sums[..., tokens:]], -1).reshape(seen.shape)
    return outputs


def _backward(a: Arguments) -> list[Any]:
    """It uses the saved output and logsumexp as given, so a fault in forward stays there."""
    grad = a.grad_out if "grad_out" in a else a.grad_out_
    scores, swamped = _scores(a)
    if swamped.any() and (swamped & (grad != 0) & grad.isfinite()).any():
        raise NotJudged("a row whose every key is masked has a gradient, which is not defined")
    # Multiplying by one stands for their rounding: a kernel may as well compute them again.
    saved_sums = a.logsumexp.flatten(2)[..., : scores.shape[-2], None] * 1.0
    weights = (scores - saved_sums).exp().masked_fill(scores == -math.inf, 0)
    grad_weights = grad @ _per_query_head(a, a.value).mT
    grad_scores = weights * (grad_weights - (grad * (a.out * 1.0)).sum(-1, keepdim=True))
    outputs: list[Any] = [None] * len(a.observed)
    if a.get("tiled_by") != "keys":
        outputs[0] = grad_scores @ _per_query_head(a, a.key) * _scale(a)
    if a.get("tiled_by") != "queries":
        outputs[1] = _per_key_head(a, grad_scores.mT @ a.query * _scale(a))
        outputs[2] = _per_key_head(a, weights.mT @ grad)
    if outputs[3:] and a.get("attn_bias") is not None:
        outputs[3] = grad_scores.sum_to_size(a.attn_bias.shape)
    return outputs


def _tiling(a: Arguments, kind: str, outputs: tuple[int, ...]) -> Tiling:
    """Tiling batches, heads, and either "queries" or "keys". A block sees all of the other kind."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = a.query.shape, a.key.shape

    def axis(size: int, names: Sequence[str], dim: int, bias_dim: int) -> Axis:
        dims = dict.fromkeys(names, dim) | dict.fromkeys(("attn_mask", "attn_bias"), bias_dim)
        dims["swamped"] = bias_dim
        return Axis(size, dims, dict.fromkeys(outputs, dim), grouped=dim == 1)

    by_query = kind == "queries"
    tokens = axis(queries, _OF_QUERIES, 2, -2) if by_query else axis(keys, _OF_KEYS, 2, -1)
    every = (*_OF_QUERIES, *_OF_KEYS)
    others = heads // key_heads * (keys if by_query else queries)
    return Tiling(
        [axis(batch, every, 0, -4), axis(key_heads, every, 1, -3), tokens],
        outputs,
        inner=lambda extents: math.prod(extents) * others * SCORE_COPIES,
        share=1 / 4,
        shared_arguments=lambda: {} if by_query else _swamped_rows(a),
        block_arguments=lambda spans: {
            "tiled_by": kind,
            "ahead": spans[2].start * (1 if by_query else -1),
        },
        kernel_can_run=not a.is_causal,
    )


def _swamped_rows(a: Arguments) -> dict[str, torch.Tensor]:
    """A block of keys cannot tell these from its part of the mask."""
    if (bias := _bias(a)) is None or bias.dtype == torch.bool:
        return {}
    queries, keys = a.query.shape[2], a.key.shape[2]
    strips = bias.expand(*bias.shape[:-2], queries, keys).split(_STRIP, -2)
    rows = [
        _masks(a.replaced(ahead=number * _STRIP), strip, strip.shape[-2:])[1]
        for number, strip in enumerate(strips)
    ]
    return {"swamped": torch.cat(rows, -2)}


def _can_be_tiled(a: Arguments) -> bool:
    shapes = [a[name].shape for name in ("query", "key", "value")]
    usual = all(len(shape) == 4 and all(shape) and shape[0] == shapes[0][0] for shape in shapes)
    return usual and shapes[1][1] == shapes[2][1]


def _forward_tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    return [_tiling(a, "queries", (0, 1))] if _can_be_tiled(a) else ()


def _backward_tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """The saved logsumexp lets each key's gradients be found without the other keys."""
    if not _can_be_tiled(a) or any(gradient is not None for gradient in observed[3:]):
        return ()  # That of the bias may be a sum over all the blocks.
    return [_tiling(a, "queries", (0,)), _tiling(a, "keys", (1, 2))]


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    ahead: int = 0,
) -> torch.Tensor:
    """Return attention that normalises last, so that its derivative cancels as a kernel's does."""
    if dropout_p:
        raise NotJudged("its dropout mask is made inside the call and is not returned")
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = torch.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(future.triu(1 + ahead), -math.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    blind = peak == -math.inf  # A row that sees no key gives zeros.
    weights = (scores - peak.masked_fill(blind, 0)).exp()
    return weights @ value / weights.sum(-1, keepdim=True).masked_fill(blind, 1)


def _composite(a: Arguments) -> torch.Tensor:
    return plain_attention(**{name: value for name, value in a.items() if name != "tiled_by"})


_KERNELS = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention",
        "fused_attention_overrideable",
    )
]  # fmt: skip

RULES = [
    # An NPU shows this composite whole in inference mode.
    ("scaled_dot_product_attention", Rule(reference=_composite, tilings=_forward_tilings)),
    *each(
        " ".join(_KERNELS),
        Rule(prepare=_without_dropout, reference=_forward, tilings=_forward_tilings),
    ),
    *each(
        " ".join(f"{kernel}_backward" for kernel in _KERNELS),
        Rule(prepare=_without_dropout, reference=_backward, tilings=_backward_tilings),
    ),
]
