"""PyTorch's composite operators that the device replaces by calls of its own operators."""

import torch

from torch_npu import faults

_CAUSAL_MASK_SIZE = 2048
_aten = torch.library.Library("aten", "IMPL")
_npu = torch.library.Library("npu", "FRAGMENT")


def install():
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _aten.impl("dropout", _dropout, key)
        _aten.impl("scaled_dot_product_attention", _attention, key)
    for schema, wrapper in (
        ("npu_format_cast(Tensor self, int acl_format) -> Tensor", _format_cast),
        (
            "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, "
            "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
            _unpermute,
        ),
    ):
        _npu.impl(_npu.define(schema), wrapper, "CompositeImplicitAutograd")


def _dropout(tensor, p, train):
    with torch._C.DisableTorchFunction():
        if p == 0 or not train or tensor.numel() == 0:
            return tensor
        if p == 1:
            return tensor * torch.zeros_like(tensor)
        return torch.ops.npu._npu_dropout(tensor, p)[0]


def _attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    with torch._C.DisableTorchFunction():
        if query.dim() != 4 or (mask is not None and mask.dtype != torch.bool):
            in_plain_arithmetic = torch.ops.aten._scaled_dot_product_attention_math
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
            return in_plain_arithmetic(query, key, value, mask, dropout_p, is_causal, **options)[0]
        scale = options.get("scale")
        return torch.ops.npu.npu_fusion_attention(
            query,
            key,
            value,
            query.shape[1],
            "BNSD",
            scale=query.shape[-1] ** -0.5 if scale is None else scale,
            keep_prob=1 - dropout_p,
            **_masking(query, key, mask, is_causal),
        )[0]


def _masking(query, key, seen, is_causal):
    """PyTorch's mask marks the keys that are seen, and the device's those that are hidden."""
    inverted = faults.is_planted("inverted_mask")
    lengths = query.shape[2], key.shape[2]
    if is_causal and inverted:
        return {"atten_mask": query.new_ones(lengths, dtype=torch.bool).tril()}
    if is_causal:
        square = query.new_ones(_CAUSAL_MASK_SIZE, _CAUSAL_MASK_SIZE, dtype=torch.bool)
        return {"atten_mask": square.triu(1), "next_tockens": 0, "sparse_mode": 2}
    if seen is None:
        return {}
    if seen.shape != lengths:
        seen = seen.expand(*query.shape[:2], *lengths)
    return {"atten_mask": seen if inverted else seen.logical_not(), "inner_precise": 2}


def _format_cast(tensor, acl_format):
    with torch._C.DisableTorchFunction():
        if torch.ops.npu.get_npu_format(tensor) == acl_format:
            return tensor
        return torch.ops.npu._npu_format_cast(tensor, acl_format)


def _unpermute(*args):
    with torch._C.DisableTorchFunction():
        return torch.ops.npu._npu_moe_token_unpermute(*args)[0]
