"""The other operators of inference: rotary forms, routing, sampling and products."""

import torch

from tests.npu.jobs.fused.tensors import npu, on_device

atb = torch.ops.atb


def by_position(t, *shape, **options):
    positions = torch.randint(40, (*shape, 6)).npu()
    return npu.npu_mrope(positions, t.fixed(6, 64), t.fixed(6, 32), t.fixed(40, 24), 32, **options)


def atb_rotary(t):
    """torch_npu keeps the first table that it is given, so each call has the same."""
    table = torch.arange(640).reshape(40, 16) % 17 / 8 - 1
    for is_neox in (True, False):
        inputs = torch.randint(40, (6,)).npu(), t.fixed(6, 64), t.fixed(6, 32)
        atb._npu_rotary_embedding(*inputs, 16, t.of(table), is_neox)


def tied(t, *shape):
    return t.of((torch.randn(shape) * 2).round() / 2)


def expanded(t, **options):
    experts = torch.rand(10, 6).argsort()[:, :2].int().npu()
    options = {"expert_num": 6, "active_expert_range": [1, 5], **options}
    return npu.npu_moe_init_routing_v2(
        t.fixed(10, 32), experts, expert_tokens_num_flag=True, **options
    )


def expanded_by_row_numbers(t):
    experts, rows = torch.rand(10, 6).argsort()[:, :2], torch.arange(20).view(2, 10).T.contiguous()
    return npu.npu_moe_init_routing(t.fixed(10, 32), rows.int().npu(), experts.int().npu(), 8)


def finalized(t, mode):
    experts = torch.randint(4, (10, 2)).int().npu()
    given = t.fixed(20, 16), t.fixed(10, 16), None, t.fixed(4, 16), t.fixed(10, 2)
    return npu.npu_moe_finalize_routing(*given, torch.randperm(20).int().npu(), experts, mode)


def routing_map():
    return torch.rand(10, 4).argsort() < 2


def mapped(t, pads):
    return npu.npu_moe_token_permute_with_routing_map(
        t(10, 16), routing_map().npu(), probs=t(10, 4), num_out_tokens=20, drop_and_pad=pads
    )


def unmapped(t, pads, weighted=True):
    indices = torch.rand(4, 10).argsort()[:, :5].flatten() if pads else torch.randperm(20)
    options = {"probs": t(10, 4), "routing_map": routing_map().npu()} if weighted else {}
    return npu.npu_moe_token_unpermute_with_routing_map(
        t(20, 16), indices.int().npu(), [10, 16], drop_and_pad=pads, **options
    )


def delta_rule(t):
    query, key = (t.of(torch.nn.functional.normalize(torch.randn(80, 2, 8), dim=-1)) for _ in "qk")
    return npu.npu_chunk_gated_delta_rule(
        query, key, t.fixed(80, 4, 8), beta=t.of(torch.rand(80, 4)), g=(-torch.rand(80, 4)).npu(),
        initial_state=t.fixed(2, 4, 8, 8), actual_seq_lengths=on_device([70, 10]).int(), scale=0.4,
    )  # fmt: skip


def single(*shape):
    return torch.randn(shape).npu()


CASES = {
    "interleave_rope": lambda t: npu.npu_interleave_rope(
        t.fixed(2, 4, 3, 16), t.fixed(2, 1, 3, 16), t.fixed(2, 1, 3, 16)),
    "rotary_in_place": lambda t: npu.npu_apply_rotary_pos_emb(
        t.fixed(2, 3, 4, 16), t.fixed(2, 3, 2, 16), t.fixed(2, 3, 1, 16), t.fixed(2, 3, 1, 16)),
    "mrope": lambda t: by_position(t, 3, mrope_section=[2, 4, 6]),
    "mrope_interleaved": lambda t: by_position(
        t, 3, mrope_section=[6, 3, 3], cache_mode="interleave"),
    "mrope_of_text": lambda t: by_position(t, mrope_section=[0, 0, 0], rotary_mode="interleave"),
    "atb_rotary": atb_rotary,
    "clipped_swiglu": lambda t: npu.npu_clipped_swiglu(t.fixed(6, 32) * 4),
    "clipped_swiglu_grouped": lambda t: npu.npu_clipped_swiglu(
        t.fixed(6, 32), group_index=on_device([1, 3]), limit=1.0, bias=0.5, interleaved=False),
    "gating_by_groups": lambda t: npu.npu_moe_gating_top_k(
        t.fixed(20, 16), 3, bias=t.fixed(16), k_group=2, group_count=4, group_select_mode=1,
        norm_type=1, out_flag=True, routed_scaling_factor=2.5),
    "gating_tied": lambda t: npu.npu_moe_gating_top_k(tied(t, 60, 16), 3, k_group=2, group_count=4),
    "top_k_top_p": lambda t: npu.npu_top_k_top_p(
        t.fixed(4, 200), t.of(torch.rand(4)), on_device([1, 20, 0, 200]).int()),
    "top_p_tied": lambda t: npu.npu_top_k_top_p(tied(t, 4, 200), t.of(torch.rand(4))),
    "expand": lambda t: expanded(t, scale=single(10), expert_tokens_num_type=1),
    "expand_some": lambda t: expanded(t, active_num=9, row_idx_type=1, expert_tokens_num_type=2),
    "expand_padded": lambda t: expanded(
        t, drop_pad_mode=1, expert_capacity=3, active_expert_range=[0, 6],
        expert_tokens_num_type=1),
    "expand_int8": lambda t: expanded(t, quant_mode=1, scale=single(4, 32)),
    "expand_static_int8": lambda t: expanded(
        t, quant_mode=0, scale=single(1) * 9, offset=single(1)),
    "expand_by_row_numbers": expanded_by_row_numbers,
    "expert_ends": lambda t: npu.npu_moe_compute_expert_tokens(on_device([0, 0, 2, 5]).int(), 7),
    "finalize": lambda t: (finalized(t, 0), finalized(t, 2)),
    "permute_by_map": lambda t: mapped(t, pads=False),
    "permute_by_map_padded": lambda t: mapped(t, pads=True),
    "unpermute_by_map": lambda t: (unmapped(t, False), unmapped(t, False, weighted=False)),
    "unpermute_by_map_padded": lambda t: unmapped(t, pads=True),
    "transposed_product": lambda t: (
        npu.npu_transpose_batchmatmul(t.fixed(4, 6, 16), t.fixed(4, 16, 8)),
        npu.npu_transpose_batchmatmul(
            t.fixed(6, 4, 16), t.fixed(4, 16, 8), perm_x1=[1, 0, 2], batch_split_factor=2)),
    "grouped_into_gradient": lambda t: npu.npu_grouped_matmul_add_(
        single(3, 6, 8), t.fixed(12, 6), t.fixed(12, 8), on_device([3, 3, 12])),
    "atb_into_gradient": lambda t: atb._npu_matmul_add_fp32(
        t.fixed(12, 6), t.fixed(12, 8), single(6, 8)),
    "attention_update": lambda t: npu.npu_attention_update(
        [single(40), on_device([0.5, torch.inf] * 20)], [t.fixed(40, 8), t.fixed(40, 8)], 1),
    "delta_rule": delta_rule,
}  # fmt: skip
# The delta rule gives bfloat16, and ATB's table keeps the dtype that it first had.
_ONE_DTYPE = {
    f"{case} {d}" for case in ("delta_rule", "atb_rotary") for d in ("float32", "float16")
}
REFUSED = {"910B": _ONE_DTYPE, "950": _ONE_DTYPE}
_MAPPED = "aclnnMoeToken{}WithRoutingMap{}"
SUSPECTS = {
    "interleave_rope": {"npu_interleave_rope": "aclnnInterleaveRope"},
    "rotary_in_place": {"npu_apply_rotary_pos_emb": "aclnnApplyRotaryPosEmb@01"},
    "mrope": {"npu_mrope": "aclnnRopeWithSinCosCache@01"},
    "atb_rotary": {"atb._npu_rotary_embedding": "AtbRope@01"},
    "clipped_swiglu": {"npu_clipped_swiglu": "aclnnClippedSwiglu"},
    "gating_by_groups": {"npu_moe_gating_top_k": "aclnnMoeGatingTopK@012"},
    "top_k_top_p": {"npu_top_k_top_p": "aclnnApplyTopKTopP"},
    "expand_int8": {"npu_moe_init_routing_v2": "aclnnMoeInitRouting@0123"},
    "expand_by_row_numbers": {"npu_moe_init_routing": "aclnnMoeInitRouting@012"},
    "expert_ends": {"npu_moe_compute_expert_tokens": "aclnnMoeComputeExpertTokens"},
    "finalize": {"npu_moe_finalize_routing": "aclnnMoeFinalizeRouting"},
    "permute_by_map": {
        "npu_moe_token_permute_with_routing_map": _MAPPED.format("Permute", "@012"),
        "npu_moe_token_permute_with_routing_map_grad": _MAPPED.format("Permute", "Grad@01")},
    "unpermute_by_map_padded": {
        "_npu_moe_token_unpermute_with_routing_map": _MAPPED.format("Unpermute", "@03"),
        "npu_moe_token_unpermute_with_routing_map_grad": _MAPPED.format("Unpermute", "Grad@01")},
    "transposed_product": {"npu_transpose_batchmatmul": "aclnnTransposeBatchMatMul"},
    "grouped_into_gradient": {"npu_grouped_matmul_add_": "aclnnGroupedMatmulAdd"},
    "atb_into_gradient": {"atb._npu_matmul_add_fp32": "AtbLinear"},
    "attention_update": {"npu_attention_update": "aclnnAttentionUpdate@01"},
    "delta_rule": {"npu_chunk_gated_delta_rule": "aclnnChunkGatedDeltaRule@01"},
}  # fmt: skip
# It runs at the autograd key, so a hook sees only the private one that it calls.
TRIED_ELSEWHERE = {"npu.npu_moe_token_unpermute_with_routing_map"}
