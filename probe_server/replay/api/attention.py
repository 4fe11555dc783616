"""`scaled_dot_product_attention` from its definition. The CPU's fused kernel cannot be trusted."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from probe_server.replay.rule import NotJudged


def attention(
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


@contextmanager
def substituted() -> Iterator[None]:
    """Make multi-head attention call it too."""
    names = vars(torch.nn.functional)
    fused, names["scaled_dot_product_attention"] = names["scaled_dot_product_attention"], attention
    try:
        yield
    finally:
        names["scaled_dot_product_attention"] = fused
