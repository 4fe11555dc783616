"""Mixture of experts: sorting tokens by expert, and joining them again.

`sorted_indices` gives, for each of a token's choices in turn, the row that its copy was put in.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, int32

from probe_server.replay.rule import Dtype, OperatorSpec, Rule, always, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.tiling.plan import Axis, Tiling, Tilings


def by_features(names: str) -> Tilings:
    """Split the last axis of the arguments named, and of the first output."""

    def tilings(a: Arguments, observed: list[Any]) -> list[Tiling]:
        arguments = dict.fromkeys(names.split(), -1)
        return [Tiling([Axis(a[names.split()[0]].shape[-1], arguments, {0: -1})])]

    return tilings


def _choices_per_token(indices: Tensor | None) -> int:
    return 1 if indices is None or indices.dim() == 1 else indices.shape[1]


def _permute(a: Arguments) -> tuple[Tensor, Tensor]:
    """A limit below zero counts from the end, as in a slice."""
    order = a.indices.flatten().argsort(stable=True)
    tokens = order[: a.num_out_tokens or None] // _choices_per_token(a.indices)
    return a.tokens[tokens], order.argsort().to(int32)


def _copies(permuted: Tensor, sorted_indices: Tensor, choices: int) -> Tensor:
    """Return [tokens, choices, features], with zeros for the copies that were dropped."""
    places = sorted_indices.long().reshape(-1, choices)
    kept = (places >= 0) & (places < len(permuted))
    copies = permuted.new_zeros(*places.shape, permuted.shape[1])
    return copies.index_put((kept,), permuted[places[kept]])


def _permute_backward(a: Arguments) -> Tensor:
    choices = a.num_topK if "num_topK" in a else _choices_per_token(a.indices)
    return _copies(a.grad_permuted_tokens, a.sorted_indices, choices).sum(1)


def _unpermute(a: Arguments) -> Tensor:
    copies = _copies(a.permuted_tokens, a.sorted_indices, _choices_per_token(a.probs))
    return copies[:, 0] if a.probs is None else torch.sum(copies * a.probs[..., None], 1)


def _unpermute_backward(a: Arguments) -> tuple[Tensor, Tensor | None]:
    rows = a.permuted_tokens_size_0 if "permuted_tokens_size_0" in a else len(a.permuted_tokens)
    grad = grad_copies = a.grad_unpermuted_tokens[:, None]
    grad_probs = None
    if a.probs is not None:
        grad_copies = grad * a.probs[..., None]
        grad_probs = (grad * _copies(a.permuted_tokens, a.sorted_indices, a.probs.shape[1])).sum(-1)
    places = a.sorted_indices.long().flatten().clamp(max=rows)
    padded = grad.new_zeros(rows + 1, grad.shape[-1])
    return padded.index_copy(0, places, grad_copies.flatten(0, 1))[:rows], grad_probs


def _joined_by_features(a: Arguments, observed: list[Any]) -> list[Tiling]:
    return [replace(own, outputs=[0]) for own in by_features("permuted_tokens")(a, observed)]


def _backward_tilings(a: Arguments, observed: list[Any]) -> list[Tiling]:
    """The weights' gradient sums over the features, so a block of it has some tokens' copies."""
    (features,) = by_features("grad_unpermuted_tokens permuted_tokens")(a, observed)
    if a.probs is None:
        return [replace(features, outputs=[0])]
    tokens, choices = a.probs.shape

    def own_copies(spans: Sequence[range]) -> dict[str, Any]:
        places = a.sorted_indices.flatten()[spans[0].start * choices : spans[0].stop * choices]
        return {
            "permuted_tokens": _copies(a.permuted_tokens, places, 1)[:, 0],
            "permuted_tokens_size_0": len(places),
            "sorted_indices": torch.arange(len(places)),
        }

    by_tokens = Tiling(
        [Axis(tokens, {"grad_unpermuted_tokens": 0, "probs": 0}, {1: 0})],
        outputs=[1],
        inner=lambda extents: 2 * extents[0] * choices * a.permuted_tokens.shape[1],
        shared_arguments=lambda: dict.fromkeys(("permuted_tokens", "sorted_indices")),
        block_arguments=own_copies,
    )
    return [replace(features, outputs=[0]), by_tokens]


def _unpadded(
    parameters: dict[str, Any],
    results: tuple[Dtype, ...],
    reference: Callable[[Arguments], Any],
    **rule: Any,
) -> OperatorSpec:
    """The manual says that `padded_mode` is not supported."""
    return OperatorSpec(
        parameters, results, Rule(reference=reference, **rule), unsupported=("padded_mode",)
    )


def _unweighted(a: Arguments) -> bool:
    return a.probs is None


_JOINING = {"probs": None, "padded_mode": False, "restore_shape": None}

SPECS = {
    "npu.npu_moe_token_permute": _unpadded(
        takes("tokens indices", num_out_tokens=None, padded_mode=False),
        ("tokens", int32),
        _permute,
        exact=always,
        tilings=by_features("tokens"),
    ),
    "npu.npu_moe_token_permute_grad": _unpadded(
        takes("tokens grad_permuted_tokens indices sorted_indices", padded_mode=False),
        ("tokens",),
        _permute_backward,
        tilings=by_features("grad_permuted_tokens tokens"),
    ),
    "npu.npu_moe_token_permute_grad_v2": _unpadded(
        takes(
            "grad_permuted_tokens sorted_indices tokens_size_0 tokens_dtype num_topK",
            padded_mode=False,
        ),
        (lambda a: a.tokens_dtype,),
        _permute_backward,
        tilings=by_features("grad_permuted_tokens"),
    ),
    "npu.npu_moe_token_unpermute": _unpadded(
        takes("permuted_tokens sorted_indices", **_JOINING),
        ("permuted_tokens",),
        _unpermute,
        exact=_unweighted,
        tilings=by_features("permuted_tokens"),
    ),
    # Its second result is its own input, where backward will need that.
    "npu._npu_moe_token_unpermute": _unpadded(
        takes("permuted_tokens sorted_indices", **_JOINING),
        ("permuted_tokens", None),
        lambda a: (_unpermute(a), None),
        exact=_unweighted,
        tilings=_joined_by_features,
    ),
    "npu.npu_moe_token_unpermute_grad": _unpadded(
        takes("permuted_tokens grad_unpermuted_tokens sorted_indices", **_JOINING),
        ("permuted_tokens", None),
        _unpermute_backward,
        tilings=_backward_tilings,
    ),
    "npu.npu_moe_token_unpermute_grad_v2": _unpadded(
        takes(
            "grad_unpermuted_tokens sorted_indices permuted_tokens_size_0 permuted_tokens_dtype",
            **_JOINING,
            permuted_tokens=None,
        ),
        (lambda a: a.permuted_tokens_dtype, None),
        _unpermute_backward,
        tilings=_backward_tilings,
    ),
}
