"""Sorting tokens by expert and joining them again, where a map says which experts each has.

Without `drop_and_pad`, `sorted_indices` gives the row of each of a token's copies in turn. With
it, each expert has equally many rows, and it gives each row's token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from probe_server.replay.rule import OperatorSpec, Rule, always, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_UNEVEN = "its map does not give each token as many experts as it has rows"


class _Copies(NamedTuple):
    """For each copy of a token: its row, its token, and its expert if the map is given."""

    rows: Tensor
    tokens: Tensor
    experts: Any


def _copies(a: Arguments, indices: Tensor, tokens: int, needs_experts: bool) -> _Copies:
    """A negative row stands for no copy."""
    indices, places = indices.long(), torch.arange(len(indices))
    if a.drop_and_pad:
        experts = places // (len(places) // a.routing_map.shape[1]) if needs_experts else None
        return _Copies(places, indices, experts)
    used, each = indices >= 0, len(indices) // tokens
    if needs_experts and not (used.all() and (a.routing_map.bool().sum(1) == each).all()):
        raise NotJudged(_UNEVEN)
    experts = a.routing_map.nonzero()[:, 1] if needs_experts else None
    return _Copies(indices[used], places[used] // each, experts)


def _permute(a: Arguments) -> tuple[Tensor, Tensor | None, Tensor]:
    chosen = a.routing_map.bool().T
    rows = len(a.tokens) if a.num_out_tokens is None else a.num_out_tokens
    if a.drop_and_pad:
        kept = (~chosen).byte().argsort(dim=1, stable=True)[:, : rows // len(chosen)]
        experts, tokens = torch.arange(len(chosen)).repeat_interleave(kept.shape[1]), kept.flatten()
    elif (chosen.sum(0) == rows // len(a.tokens)).all():
        experts, tokens = chosen.nonzero().T
    else:
        raise NotJudged(_UNEVEN)
    indices = tokens if a.drop_and_pad else tokens.argsort(stable=True)
    probs = None if a.probs is None else a.probs.reshape(a.routing_map.shape)[tokens, experts]
    return a.tokens[tokens], probs, indices.to(int32)


def _summed(rows: Tensor, tokens: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add(0, tokens, rows)


def _mapped(values: Tensor, copies: _Copies, shape: Any) -> Tensor:
    return values.new_zeros(shape).index_put((copies.tokens, copies.experts), values)


def _permute_backward(a: Arguments) -> tuple[Tensor, Tensor | None]:
    copies = _copies(a, a.sorted_indices, a.tokens_num, a.probs_grad is not None)
    grad = _summed(a.permuted_token_out_grad[copies.rows], copies.tokens, a.tokens_num)
    if a.probs_grad is None:
        return grad, None
    return grad, _mapped(a.probs_grad[copies.rows], copies, a.routing_map.shape)


def _unpermute(a: Arguments) -> tuple[Tensor, Any, Any, Any]:
    """The three further results are saved for backward."""
    copies = _copies(a, a.sorted_indices, a.restore_shape[0], a.probs is not None)
    rows, weights, saved = a.permuted_tokens[copies.rows], None, (None, None)
    if a.probs is not None:
        weights = a.probs[copies.tokens, copies.experts]
        rows = rows * weights[:, None]
    if a.drop_and_pad:
        tokens, order = a.sorted_indices.sort(stable=True)
        saved = order.to(int32), tokens
    return _summed(rows, copies.tokens, a.restore_shape[0]), *saved, weights


def _unpermute_backward(a: Arguments) -> tuple[Tensor, Tensor | None]:
    indices = a.out_index
    if a.drop_and_pad:
        if len(indices.unique()) < len(indices):
            raise NotJudged("its `out_index` names a row twice, so no value is specified")
        indices = a.permuted_token_id[indices.argsort()]
    copies = _copies(a, indices, a.restore_shape[0], a.probs is not None)
    grad = a.unpermuted_tokens_grad[copies.tokens]
    if a.probs is None:
        return _summed(grad, copies.rows, len(indices)), None
    weighted = grad * a.probs[copies.tokens, copies.experts, None]
    grad_probs = _mapped((grad * a.permuted_tokens[copies.rows]).sum(-1), copies, a.probs.shape)
    return _summed(weighted, copies.rows, len(indices)), grad_probs


_JOINING = takes(
    "permuted_tokens sorted_indices restore_shape", probs=None, routing_map=None, drop_and_pad=False
)

SPECS = {
    "npu.npu_moe_token_permute_with_routing_map": OperatorSpec(
        takes("tokens routing_map", probs=None, num_out_tokens=None, drop_and_pad=False),
        ("tokens", None, int32),
        Rule(reference=_permute, exact=always),
    ),
    "npu.npu_moe_token_permute_with_routing_map_grad": OperatorSpec(
        takes(
            "permuted_token_out_grad probs_grad sorted_indices routing_map experts_num tokens_num"
            " drop_and_pad"
        ),
        ("permuted_token_out_grad", None),
        Rule(reference=_permute_backward),
    ),
    "npu.npu_moe_token_unpermute_with_routing_map": OperatorSpec(
        _JOINING, ("permuted_tokens",), Rule(reference=lambda a: _unpermute(a)[0])
    ),
    "npu._npu_moe_token_unpermute_with_routing_map": OperatorSpec(
        _JOINING, ("permuted_tokens", int32, int32, None), Rule(reference=_unpermute)
    ),
    "npu.npu_moe_token_unpermute_with_routing_map_grad": OperatorSpec(
        takes(
            "unpermuted_tokens_grad out_index permuted_token_id routing_map permuted_tokens probs"
            " drop_and_pad restore_shape"
        ),
        ("unpermuted_tokens_grad", None),
        Rule(reference=_unpermute_backward),
    ),
}
