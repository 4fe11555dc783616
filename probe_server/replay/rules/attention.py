"""Fused attention, from its definition. The CPU's own kernel misreads some strides."""

import math
from typing import Any

import torch

from probe_server.replay.rule import NotJudged, Rule, each
from probe_server.replay.schemas import Arguments

# A mask of -1e9 or the dtype's minimum leaves nothing of a float32 score that it is added to.
_SWAMPING = -1e6


def _without_dropout(a: Arguments, observed: list[Any]) -> Arguments:
    if a.dropout_p:
        raise NotJudged("its dropout mask is made inside the kernel and is not returned")
    if a.query.dim() != 4:
        raise NotJudged("attention is checked only for [batch, heads, tokens, size] inputs")
    return a.replaced(observed=observed)


def _per_query_head(a: Arguments, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.repeat_interleave(a.query.shape[1] // tensor.shape[1], dim=1)


def _per_key_head(a: Arguments, tensor: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(tensor, 1, (a.key.shape[1], -1)).sum(2)


def _scale(a: Arguments) -> float:
    return float(a.query.shape[-1] ** -0.5 if a.scale is None else a.scale)


def _scores(a: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """Also mark the rows, such as those of left padding, in which the mask swamps every score."""
    scores: torch.Tensor = a.query @ _per_query_head(a, a.key).mT * _scale(a)
    hidden = swamped = torch.zeros(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    if a.is_causal:
        hidden = (~hidden).triu(1)
    if (bias := a.get("attn_mask", a.get("attn_bias"))) is not None:
        if bias.dtype == torch.bool:
            hidden = hidden | ~bias
        else:
            scores, swamped = scores + bias, (bias < _SWAMPING) & bias.isfinite() & ~hidden
            hidden = hidden | (bias == -math.inf)
    rows = (hidden | swamped).all(-1, keepdim=True) & swamped.any(-1, keepdim=True)
    return scores.masked_fill(hidden | rows, -math.inf), rows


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
    if (swamped & (grad != 0) & grad.isfinite()).any():
        raise NotJudged("a row whose every key is masked has a gradient, which is not defined")
    # Multiplying by one stands for their rounding: a kernel may as well compute them again.
    saved_sums = a.logsumexp.flatten(2)[..., : scores.shape[-2], None] * 1.0
    weights = (scores - saved_sums).exp().masked_fill(scores == -math.inf, 0)
    grad_weights = grad @ _per_query_head(a, a.value).mT
    grad_scores = weights * (grad_weights - (grad * (a.out * 1.0)).sum(-1, keepdim=True))
    outputs = [
        grad_scores @ _per_query_head(a, a.key) * _scale(a),
        _per_key_head(a, grad_scores.mT @ a.query * _scale(a)),
        _per_key_head(a, weights.mT @ grad),
    ]
    if len(a.observed) == 3:
        return outputs
    bias = a.get("attn_bias")
    return [*outputs, None if bias is None else grad_scores.sum_to_size(bias.shape)]


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """It normalises last, so that its derivative cancels in the same places as a fused kernel's."""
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
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    blind = peak == -math.inf  # A row that sees no key gives zeros.
    weights = (scores - peak.masked_fill(blind, 0)).exp()
    return weights @ value / weights.sum(-1, keepdim=True).masked_fill(blind, 1)


_KERNELS = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention",
        "fused_attention_overrideable",
    )
]  # fmt: skip

RULES = [
    # An NPU shows this composite whole in inference mode.
    ("scaled_dot_product_attention", Rule(reference=lambda a: plain_attention(**a))),
    *each(" ".join(_KERNELS), Rule(prepare=_without_dropout, reference=_forward)),
    *each(
        " ".join(f"{kernel}_backward" for kernel in _KERNELS),
        Rule(prepare=_without_dropout, reference=_backward),
    ),
]
