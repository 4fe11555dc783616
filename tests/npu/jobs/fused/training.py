"""The operators of training, forward and backward."""

import torch
from torch.nn import functional

from tests.npu.jobs.fused.tensors import npu, on_device, triangle


def short_prefix_mask():
    below = (torch.arange(2048) >= 1024).expand(1024, 2048)
    return torch.cat([torch.ones(2048, 2048, dtype=torch.bool).triu(1), below]).npu()


def with_prefixes(*lengths):
    above = torch.ones(12, 12, dtype=torch.bool).triu(1)
    return torch.stack([above & (torch.arange(12) >= n) for n in lengths])[:, None].npu()


def attention(t, layout="BNSD", version="", keys=12, key_heads=4, **options):
    def tensor(tokens, heads):
        sizes = {"B": 2, "N": heads, "S": tokens, "D": 8, "H": heads * 8, "T": 2 * tokens}
        return t(*(sizes[axis] for axis in layout))

    inputs = tensor(12, 4), tensor(keys, key_heads), tensor(keys, key_heads)
    return getattr(npu, f"npu_fusion_attention{version}")(*inputs, 4, layout, scale=0.3, **options)


def packed(t, **options):
    lengths = {"actual_seq_qlen": [5, 5, 24], "actual_seq_kvlen": [9, 9, 32]}
    return attention(t, "TND", keys=16, key_heads=2, **lengths, **options)


def left_padded(t):
    """The first queries see no key, and no query sees the first keys."""
    mask = torch.ones(48, 48, dtype=torch.bool).triu(1).index_fill(1, torch.arange(32), True)
    inputs = t(1, 2, 48, 64), t(1, 1, 48, 64), t(1, 1, 48, 64)
    return npu.npu_fusion_attention(*inputs, 2, "BNSD", atten_mask=mask.npu(), inner_precise=2)


def attention_into_outputs(t):
    """The forms that a captured graph updates."""
    query, key, value, dy = (t.fixed(24, 4, 8) for _ in range(4))
    inputs = query, key, value, 4, "TND"
    options = dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), torch.tensor([5, 24]))
    outputs = list(npu.npu_fusion_attention_v3(*inputs, **options))
    options["workspace"] = torch.empty(1 << 16, dtype=torch.uint8, device="npu")
    npu.npu_fusion_attention_v3.out(*inputs, scale=0.3, **options, out=outputs)
    saved = dict(zip(("attention_in", "softmax_max", "softmax_sum"), outputs, strict=False))
    grads = [*map(torch.empty_like, inputs[:3]), query.new_empty(0), outputs[1].new_empty(0)]
    npu.npu_fusion_attention_grad_v3.out(
        *inputs[:3], dy, *inputs[3:], **saved, scale_value=0.3, seed=outputs[4], offset=outputs[5],
        **options, out=grads,
    )  # fmt: skip


def adam(t, operator, *scalars, options):
    var, m, v = t.fixed(9, 16), t.fixed(9, 16), t.fixed(9, 16).square()
    return operator(*scalars, 0.9, 0.99, 1e-6, t.fixed(9, 16), *options, out=(var, m, v))


def adam_w(t, *options):
    return adam(t, npu.npu_apply_adam_w, 0.81, 0.9801, 0.05, 0.1, options=options)


def fused_adam_w(t, amsgrad=False, maximize=False):
    weights, grads, m = ([t.fixed(9, 16), t.fixed(7)] for _ in range(3))
    v, largest_v = ([t.fixed(9, 16).square(), t.fixed(7).square()] for _ in range(2))
    steps = [on_device(1.0), on_device(40.0)]
    torch._fused_adamw_(
        weights, grads, m, v, largest_v if amsgrad else [], steps, lr=0.05, beta1=0.9, beta2=0.999,
        weight_decay=0.1, eps=1e-8, amsgrad=amsgrad, maximize=maximize,
    )  # fmt: skip


def routed(t, *options):
    experts = torch.randint(4, (10, 2), dtype=torch.int32).npu()
    return npu.npu_moe_token_permute(t(10, 16), experts, *options)


def unrouted(t, probs):
    return npu.npu_moe_token_unpermute(t(20, 16), torch.randperm(20).int().npu(), probs)


def older_routing_gradients(t):
    """Autograd calls these up to torch_npu 2.9."""
    experts, places = torch.randint(4, (10, 2)).int().npu(), torch.randperm(20).int().npu()
    npu.npu_moe_token_permute_grad(t.fixed(10, 16), t.fixed(20, 16), experts, places)
    npu.npu_moe_token_unpermute_grad(t.fixed(20, 16), t.fixed(10, 16), places, t.fixed(10, 2))


def unrouted_sparsely(t):
    """Some tokens were dropped, and another rank's expert left a row that has no weight."""
    rows, probs = torch.randn(15, 16), torch.rand(10, 2)
    places = torch.randperm(20).int()
    rows[3], probs.view(-1)[places == 3] = torch.nan, 0
    return npu.npu_moe_token_unpermute(t.of(rows), places.npu(), t.of(probs))


def grouped(t, groups, weight=None, **options):
    weight = weight or [t.fixed(3, 16, 8)]
    options = {"group_list": groups, "split_item": 2, "group_type": 0, **options}
    return npu.npu_grouped_matmul([t.fixed(12, 16)], weight, **options)


def matrices(t):
    return [t.fixed(16, 8) for _ in range(3)]


def shares(t, *shape, grad=False):
    return t.of(torch.randn(shape).softmax(-1)).requires_grad_(grad)


def drop_mask():
    return torch.randint(256, (48,), dtype=torch.uint8).npu()


def cross_entropy(t, **options):
    target = torch.randint(20, (64,)).index_fill(0, torch.tensor(3), -100).npu()
    return npu.npu_cross_entropy_loss(t(64, 20), target, **options)


def class_weights():
    return (torch.rand(20) + 0.5).npu()


CASES = {
    "rms_norm": lambda t: npu.npu_rms_norm(t(2, 6, 32), t(32)),
    "rms_norm_two_axes": lambda t: npu.npu_rms_norm(t(5, 4, 8), t(4, 8, dtype=torch.float32), 0.1),
    "add_rms_norm": lambda t: npu.npu_add_rms_norm(t.fixed(6, 32), t.fixed(6, 32), t.fixed(32)),
    "gemma_rms_norm": lambda t: npu.npu_gemma_rms_norm(t.fixed(6, 32), t.fixed(32)),
    "layer_norm": lambda t: npu.npu_layer_norm_eval(t.fixed(6, 32), [32], t.fixed(32), t.fixed(32)),
    "add_layer_norm": lambda t: npu.npu_add_layer_norm(
        t(6, 32), t(6, 32), t(32), t(32), 1e-5, True),
    "group_norm": lambda t: npu.npu_group_norm_silu(t.fixed(2, 8, 5, 5), t.fixed(8), t.fixed(8), 4),
    "add_layer_norm_alone": lambda t: npu.npu_add_layer_norm(t(6, 32), t(6, 32), t(32), t(32))[0],
    "deep_norm": lambda t: npu.npu_deep_norm(t(2, 40, 32), t(2, 40, 32), t(32), t(32), 0.7),
    "group_norm_swish": lambda t: npu.npu_group_norm_swish(
        t(2, 128, 2, 2), 32, t(128), t(128), 1e-3, 1.5),
    "group_norm_swish_frozen": lambda t: npu.npu_group_norm_swish(
        t(2, 8, 5, 5), 4, t.fixed(8), t.fixed(8)),
    "rotary_wider_tables": lambda t: npu.npu_rotary_mul(
        t(2, 6, 4, 8), t(1, 6, 1, 8, dtype=torch.float32), t(1, 6, 1, 8, dtype=torch.float32)),
    "rotary_matrix": lambda t: npu.npu_rotary_mul(
        t.fixed(2, 6, 4, 8), t.fixed(1, 6, 1, 8), t.fixed(1, 6, 1, 8), "half",
        t.of(torch.eye(8).roll(4, 0))),
    "rotary_quarter": lambda t: npu.npu_rotary_mul(
        t(2, 6, 4, 8), t(1, 6, 1, 8), t(1, 6, 1, 8), "quarter"),
    "rotary_interleave_half": lambda t: npu.npu_rotary_mul(
        t(2, 6, 4, 8), t(1, 6, 1, 8), t(1, 6, 1, 8), "interleave-half"),
    "rotary": lambda t: npu.npu_rotary_mul(t(2, 6, 4, 8), t.fixed(1, 6, 1, 8), t.fixed(1, 6, 1, 8)),
    "rotary_learnt": lambda t: npu.npu_rotary_mul(
        t(2, 6, 4, 8), t(1, 6, 1, 8), t(1, 6, 1, 8), "interleave"),
    "masked_softmax": lambda t: npu.npu_scaled_masked_softmax(
        t(1, 2, 32, 32), t.hidden(1, 1, 32, 32), 0.7),
    "masked_softmax_hidden_row": lambda t: npu.npu_scaled_masked_softmax(
        t(1, 2, 32, 32), torch.ones(1, 1, 32, 32).triu().bool().npu(), 3.3),
    "swiglu": lambda t: npu.npu_swiglu(t(6, 32)),
    "swiglu_rows": lambda t: npu.npu_swiglu(t(6, 32), 0),
    "fast_gelu": lambda t: npu.npu_fast_gelu(t(6, 32)),
    "fast_gelu_old_name": lambda t: npu.fast_gelu(t(6, 32)),
    "gelu_mul": lambda t: (
        npu.npu_gelu_mul(t.fixed(64, 64) * 3),
        npu.npu_gelu_mul(t.fixed(6, 32), approximate="tanh")),
    "gelu": lambda t: (npu.npu_gelu(t(6, 32)), npu.npu_gelu(t(6, 32), approximate="tanh")),
    "silu": lambda t: npu.npu_silu(t(6, 32)),
    "silu_in_place": lambda t: npu.npu_silu_(t.fixed(6, 32)),
    "mish": lambda t: npu.npu_mish(t(6, 32)),
    "geglu": lambda t: (*npu.npu_geglu(t(6, 32)), *npu.npu_geglu(t(64, 64) * 3, 0, 0, True)),
    "attention": attention,
    "attention_bsh": lambda t: attention(t, "BSH", key_heads=2, atten_mask=t.hidden(12, 12)),
    "attention_sbh": lambda t: attention(t, "SBH", keys=16, atten_mask=t.hidden(2, 1, 12, 16)),
    "attention_bsnd": lambda t: attention(t, "BSND", key_heads=1, pse=t.fixed(2, 4, 12, 12)),
    "attention_sink": lambda t: attention(t, sink=t(4, dtype=torch.float32)),
    "attention_causal": lambda t: attention(t, keys=16, atten_mask=triangle(), sparse_mode=2),
    "attention_from_the_end": lambda t: attention(t, keys=16, atten_mask=triangle(), sparse_mode=3),
    "attention_band": lambda t: attention(
        t, keys=16, atten_mask=triangle(), sparse_mode=4, pre_tockens=3, next_tockens=1),
    "attention_packed": lambda t: packed(t, atten_mask=triangle(), sparse_mode=3),
    "attention_packed_by_token": lambda t: packed(t, softmax_layout="TND"),
    "attention_learnt_bias": lambda t: attention(t, pse=t(1, 4, 12, 12)),
    "attention_prefix": lambda t: attention(
        t, atten_mask=with_prefixes(5, 2), sparse_mode=5, prefix=[5, 2]),
    "attention_last_in_band": lambda t: packed(
        t, atten_mask=triangle(), sparse_mode=7, pre_tockens=30, next_tockens=-2),
    "attention_first_in_band": lambda t: packed(
        t, atten_mask=triangle(), sparse_mode=8, pre_tockens=30, next_tockens=-2),
    "attention_hidden_row": lambda t: functional.scaled_dot_product_attention(
        t(2, 2, 8, 8), t(2, 2, 8, 8), t(2, 2, 8, 8), torch.ones(8, 8).tril(-1).bool().npu()),
    "attention_long": lambda t: npu.npu_fusion_attention(
        *(t(1, 2, 160, 64) for _ in range(3)), 2, "BNSD", scale=0.25),
    "attention_v2": lambda t: attention(t, version="_v2", pse=t.fixed(1, 4, 12, 12), pse_type=0),
    "attention_v3": lambda t: attention(t, version="_v3", atten_mask=t.hidden(12, 12)),
    "attention_v2_packed": lambda t: packed(t, version="_v2", atten_mask=triangle(), sparse_mode=2),
    "attention_v2_alibi": lambda t: attention(
        t, version="_v2", pse=torch.rand(4).npu(), pse_type=2),
    "attention_v2_alibi_packed": lambda t: attention(
        t, "TND", "_v2", actual_seq_qlen=[5, 24], actual_seq_kvlen=[5, 24],
        pse=torch.rand(2, 4).npu(), pse_type=3),
    "attention_v2_rope": lambda t: packed(
        t, version="_v2", query_rope=t(24, 4, 4), key_rope=t(32, 2, 4)),
    "attention_packed_sink": lambda t: packed(t, sink=t(4, dtype=torch.float32)),
    "attention_packed_masked": lambda t: packed(t, atten_mask=t.hidden(19, 23), sparse_mode=1),
    "attention_short_prefix": lambda t: attention(
        t, atten_mask=short_prefix_mask(), sparse_mode=6, prefix=[5, 2]),
    "attention_more_queries": lambda t: attention(t, keys=8, atten_mask=triangle(), sparse_mode=3),
    "attention_cleared_row": lambda t: attention(
        t, atten_mask=torch.ones(12, 12).triu().bool().npu(), inner_precise=2),
    "attention_left_padded": left_padded,
    "attention_dropout": lambda t: attention(t, keep_prob=0.8),
    "attention_v3_out": attention_into_outputs,
    "attention_functional": lambda t: functional.scaled_dot_product_attention(
        t(2, 4, 16, 8), t(2, 2, 16, 8), t(2, 2, 16, 8), is_causal=True, enable_gqa=True),
    "fused_adam_w": fused_adam_w,
    "fused_adam_w_amsgrad": lambda t: fused_adam_w(t, amsgrad=True, maximize=True),
    "adam_w": lambda t: adam_w(t, None, False, False),
    "adam_w_amsgrad": lambda t: adam_w(t, t.fixed(9, 16).square(), True, True),
    "adam": lambda t: adam(t, npu.npu_apply_adam, 0.81, 0.9801, 0.05, options=(False, False)),
    "adam_nesterov": lambda t: adam(t, npu.npu_apply_adam, 0.9, 0.99, 0.05, options=(False, True)),
    "linear": lambda t: npu.npu_linear(t(6, 16), t(12, 16), t(12)),
    "transpose": lambda t: (
        npu.npu_confusion_transpose(t(2, 3, 8), [2, 0, 1], [8, 6], True),
        npu.npu_confusion_transpose(t(6, 8), [2, 0, 1], [2, 3, 8], False)),
    "matmul": lambda t: (t(2, 6, 16) @ t(16, 8), t(6, 16) @ t(2, 16, 8), t(6, 16) @ t.fixed(16, 8)),
    "matmul_broadcast": lambda t: (t(2, 1, 6, 16) @ t(3, 16, 8), t(2, 6, 16) @ t(1, 16, 8)),
    "matmul_vectors": lambda t: (t(16) @ t(16, 8), t(2, 6, 16) @ t(16), t(16) @ t(16)),
    "grouped": lambda t: grouped(t, on_device([3, 3, 12])),
    "grouped_by_size": lambda t: grouped(t, on_device([3, 4, 5]), group_list_type=1),
    "grouped_with_rows_left": lambda t: grouped(t, on_device([3, 3, 10]), bias=[t.fixed(3, 8)]),
    "grouped_by_list": lambda t: grouped(t, [3, 7, 12], matrices(t)),
    "grouped_by_list_of_any_type": lambda t: grouped(t, [3, 7, 12], matrices(t), group_list_type=1),
    "grouped_apart": lambda t: grouped(t, on_device([3, 7, 12]), matrices(t), split_item=0),
    "grouped_lists": lambda t: npu.npu_grouped_matmul(
        [t.fixed(4, 16), t.fixed(6, 8)], [t.fixed(16, 8), t.fixed(8, 12)],
        bias=[t.fixed(8), t.fixed(12)], group_type=-1),
    "grouped_inner_axis": lambda t: npu.npu_grouped_matmul(
        [t.fixed(12, 6).T], [t.fixed(12, 8)], group_list=on_device([4, 12]), split_item=3,
        group_type=2),
    "cast": lambda t: npu._npu_dtype_cast(t(6, 32), t.other_dtype),
    "cast_by_number": lambda t: npu.npu_dtype_cast(t(6, 32), 5 if t.dtype != torch.float16 else 15),
    "cast_in_place": lambda t: npu.npu_dtype_cast_(
        t(6, 32, dtype=t.other_dtype, grad=False), t.fixed(6, 32)),
    "permute_axes": lambda t: npu.npu_transpose(t.fixed(2, 3, 8), [2, 0, 1]),
    "gather": lambda t: t(6, 32).gather(1, torch.randint(32, (6, 40)).npu()),
    "repeat": lambda t: t(6, 8).repeat_interleave(3, 1),
    "repeat_unevenly": lambda t: t(4, 8).repeat_interleave(on_device([2, 0, 5, 1]), 0),
    "l1_loss": lambda t: functional.l1_loss(t(6, 32), t(6, 32), reduction="none"),
    "l1_loss_of_nan": lambda t: functional.l1_loss(t(3), t.of(torch.tensor([1, torch.nan, 2]))),
    "kl_div_one_hot": lambda t: torch.kl_div(t(6, 6), t.of(torch.eye(6)).requires_grad_()),
    "kl_div": lambda t: functional.kl_div(t(6, 32), shares(t, 6, 32, grad=True), reduction="sum"),
    "kl_div_of_logs": lambda t: torch.kl_div(t(6, 32), t(6, 32), 1, log_target=True),
    "binary_cross_entropy": lambda t: functional.binary_cross_entropy_with_logits(
        t(6, 32), shares(t, 6, 32), t.fixed(32), pos_weight=t.fixed(32).abs()),
    "soft_cross_entropy": lambda t: npu.npu_softmax_cross_entropy_with_logits(
        t(64, 4), shares(t, 64, 4)),
    "dropout_by_mask": lambda t: npu.npu_dropout_do_mask(t(9, 33), drop_mask(), 0.3),
    "sort": lambda t: npu.npu_sort_v2(t.fixed(6, 32), descending=True),
    "sort_out": lambda t: npu.npu_sort_v2(t.fixed(6, 32), 0, out=t.fixed(6, 32)),
    "permute_axes_out": lambda t: npu.npu_transpose(t.fixed(3, 8), [1, 0], out=t.fixed(8, 3)),
    "gating": lambda t: npu.npu_moe_gating_top_k_softmax(t.fixed(2, 10, 8), t.hidden(2, 10), 2),
    "permute": routed,
    "permute_some": lambda t: routed(t, 15),
    "unpermute": lambda t: (unrouted(t, t(10, 2)), unrouted(t, None)),
    "unpermute_sparsely": unrouted_sparsely,
    "older_routing_gradients": older_routing_gradients,
    "cross_entropy": cross_entropy,
    "cross_entropy_by_row": lambda t: cross_entropy(t, reduction="none"),
    "cross_entropy_smoothed": lambda t: cross_entropy(
        t, weight=class_weights(), reduction="sum", label_smoothing=0.1),
    "dropout": lambda t: npu._npu_dropout(t(9, 33), 0.3),
    "native_dropout": lambda t: functional.dropout(t(9, 33), 0.3),
}  # fmt: skip
# A 950 has no aclop operators.
REFUSED = {
    "910B": {"rotary_quarter", "rotary_interleave_half"},
    "950": {
        "layer_norm", "silu", "silu_in_place", "mish", "cast_in_place", "permute_axes", "sort",
        "soft_cross_entropy", "dropout_by_mask", "rotary_matrix", "attention_v3",
        "attention_v3_out", "sort_out", "permute_axes_out"},
}  # fmt: skip
_ATTENTION = "aclnnFlashAttentionScore{0}/aclnnFlashAttentionScoreV4@013"
_ATTENTION_GRAD = "aclnnFlashAttentionScoreGrad{0}/aclnnFlashAttentionScoreGradV4@012"
SUSPECTS = {
    "rms_norm": {"npu_rms_norm": "aclnnRmsNorm@01", "npu_rms_norm_backward": "aclnnRmsNormGrad@01"},
    "add_rms_norm": {"npu_add_rms_norm": "aclnnAddRmsNorm@012"},
    "gemma_rms_norm": {"npu_gemma_rms_norm": "aclnnGemmaRmsNorm@01"},
    "layer_norm": {"npu_layer_norm_eval": "LayerNormV3"},
    "add_layer_norm": {
        "npu_add_layer_norm": "aclnnAddLayerNorm@0123",
        "npu_add_layer_norm_backward": "aclnnAddLayerNormGrad@012"},
    "deep_norm": {
        "npu_deep_norm": "aclnnDeepNorm@012", "npu_deep_norm_backward": "aclnnDeepNormGrad@0123"},
    "group_norm": {"npu_group_norm_silu": "aclnnGroupNormSilu@012"},
    "group_norm_swish": {
        "npu_group_norm_swish": "aclnnGroupNormSwish@012",
        "npu_group_norm_swish_grad": "aclnnGroupNormSwishGrad@012"},
    "rotary_learnt": {
        "npu_rotary_mul": "aclnnRotaryPositionEmbeddingV2",
        "npu_rotary_mul_backward": "aclnnRotaryPositionEmbeddingGrad@012"},
    "masked_softmax": {
        "npu_scaled_masked_softmax": "ScaledMaskedSoftmax/aclnnScaledMaskedSoftmax",
        "npu_scaled_masked_softmax_backward":
            "ScaledMaskedSoftmaxGrad/aclnnScaledMaskedSoftmaxBackward"},
    "swiglu": {"npu_swiglu": "aclnnSwiGlu", "npu_swiglu_backward": "aclnnSwiGluGrad"},
    "fast_gelu": {
        "npu_fast_gelu": "aclnnFastGelu", "npu_fast_gelu_backward": "aclnnFastGeluBackward"},
    "fast_gelu_old_name": {"fast_gelu": "aclnnFastGelu"},
    "gelu": {"npu_gelu": "aclnnGeluV2", "npu_gelu_backward": "aclnnGeluBackwardV2"},
    "gelu_mul": {"npu_gelu_mul": "aclnnGeluMul"},
    "silu": {"npu_silu": "Swish", "npu_silu_backward": "SwishGrad"},
    "silu_in_place": {"npu_silu_": "Swish"},
    "mish": {"npu_mish": "Mish", "npu_mish_backward": "MishGrad"},
    "geglu": {"npu_geglu": "aclnnGeGluV3@01", "npu_geglu_grad": "aclnnGeGluV3Backward"},
    "attention": {
        "npu_fusion_attention": _ATTENTION.format(""),
        "npu_fusion_attention_grad": _ATTENTION_GRAD.format("")},
    "attention_v2": {
        "npu_fusion_attention_v2": _ATTENTION.format("V2"),
        "npu_fusion_attention_grad_v2": _ATTENTION_GRAD.format("V2")},
    "attention_v3": {
        "npu_fusion_attention_v3": _ATTENTION.format(""),
        "npu_fusion_attention_grad_v3": _ATTENTION_GRAD.format("")},
    "fused_adam_w_amsgrad": {"aten._fused_adamw_": "aclnnApplyAdamWV2@0123"},
    "adam_w": {"npu_apply_adam_w": "ApplyAdamW/aclnnApplyAdamW@012"},
    "adam": {"npu_apply_adam": "ApplyAdamD/aclnnApplyAdam@012"},
    "linear": {"npu_linear": "aclnnAddmm", "npu_linear_backward": "aclnnMm"},
    "transpose": {
        "npu_confusion_transpose": "ConfusionTransposeD/aclnnConfusionTranspose",
        "npu_confusion_transpose_backward": "ConfusionTransposeD/aclnnConfusionTranspose"},
    "permute_axes": {"npu_transpose": "Transpose"},
    "matmul": {"aten.matmul": "aclnnMatmul", "aten.matmul_backward": "aclnnMatmul"},
    "grouped": {"npu_grouped_matmul": "aclnnGroupedMatmulV5"},
    "cast": {"_npu_dtype_cast": "aclnnCast", "_npu_dtype_cast_backward": "aclnnCast"},
    "cast_by_number": {"npu_dtype_cast": "aclnnCast", "npu_dtype_cast_backward": "aclnnCast"},
    "cast_in_place": {"npu_dtype_cast_": "Cast"},
    "sort": {"npu_sort_v2": "SortV2"},
    "gather": {"npu_gather_backward": "aclnnScatterAdd"},
    "repeat": {"repeat_interleave_backward_int": "aclnnReduceSum"},
    "repeat_unevenly": {"repeat_interleave_backward_tensor": "aclnnRepeatInterleaveGrad"},
    "gating": {"npu_moe_gating_top_k_softmax": "aclnnMoeGatingTopKSoftmax@012"},
    "permute": {
        "npu_moe_token_permute": "aclnnMoeTokenPermute@01",
        "npu_moe_token_permute_grad_v2": "aclnnMoeTokenPermuteGrad"},
    "unpermute": {
        "_npu_moe_token_unpermute": "aclnnMoeTokenUnpermute",
        "npu_moe_token_unpermute_grad_v2": "aclnnMoeTokenUnpermuteGrad@01"},
    "older_routing_gradients": {
        "npu_moe_token_permute_grad": "aclnnMoeTokenPermuteGrad",
        "npu_moe_token_unpermute_grad": "aclnnMoeTokenUnpermuteGrad@01"},
    "cross_entropy_by_row": {
        "npu_cross_entropy_loss": "aclnnCrossEntropyLoss@01",
        "npu_cross_entropy_loss_backward": "aclnnCrossEntropyLossGrad"},
    "soft_cross_entropy": {
        "npu_softmax_cross_entropy_with_logits": "SoftmaxCrossEntropyWithLogits",
        "npu_softmax_cross_entropy_with_logits_backward": "SoftmaxCrossEntropyWithLogits@1"},
    "l1_loss": {"l1_loss_backward": "aclnnL1LossBackward"},
    "kl_div": {
        "kl_div_backward": "aclnnKlDivBackward",
        "kl_div_target_backward": "aclnnKlDivTargetBackward"},
    "binary_cross_entropy": {
        "npu_binary_cross_entropy_with_logits_backward":
            "aclnnBinaryCrossEntropyWithLogitsBackward"},
    "dropout": {
        "_npu_dropout": "aclnnDropoutDoMask/aclnnDropoutV3",
        "npu_dropout_backward": "aclnnDropoutDoMask"},
    "dropout_by_mask": {"npu_dropout_do_mask": "DropOutDoMask"},
    "native_dropout": {
        "aten.native_dropout": "aclnnDropoutDoMask/aclnnDropoutV3",
        "aten.native_dropout_backward": "aclnnDropoutDoMask"},
}  # fmt: skip
# This release runs the public unpermute at the autograd key, so a hook sees only the private one
# that it calls.
TRIED_ELSEWHERE = {"npu.npu_moe_token_unpermute"}
