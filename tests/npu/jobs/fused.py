"""Each of the device's own operators, forward and backward: honest, and then with a fault."""

from functools import partial

import torch
from torch.nn import functional

from tests.npu.jobs.stage import perform

npu = torch.ops.npu
DTYPES = ("float32", "bfloat16", "float16")


class Maker:
    """Makes a case's tensors on the device."""

    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)

    def __call__(self, *shape, grad=True, dtype=None):
        return torch.randn(shape).to(dtype or self.dtype).npu().requires_grad_(grad)

    def fixed(self, *shape):
        return self(*shape, grad=False)

    def hidden(self, *shape):
        """A mask that leaves each row its first key."""
        return (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False).npu()


def on_device(values):
    return torch.tensor(values).npu()


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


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


def adam(t, operator, *scalars, options):
    var, m, v = t.fixed(9, 16), t.fixed(9, 16), t.fixed(9, 16).square()
    return operator.out(*scalars, 0.9, 0.99, 1e-6, t.fixed(9, 16), *options, var=var, m=m, v=v)


def adam_w(t, *options):
    return adam(t, npu.npu_apply_adam_w, 0.81, 0.9801, 0.05, 0.1, options=options)


def routed(t, *options):
    experts = torch.randint(4, (10, 2), dtype=torch.int32).npu()
    return npu.npu_moe_token_permute(t(10, 16), experts, *options)


def unrouted(t, probs):
    return npu.npu_moe_token_unpermute(t(20, 16), torch.randperm(20).int().npu(), probs)


def grouped(t, ends, operator="default", **options):
    return getattr(npu.npu_grouped_matmul, operator)(
        [t.fixed(12, 16)],
        [t.fixed(3, 16, 8)],
        group_list=ends,
        split_item=2,
        group_type=0,
        **options,
    )


def cross_entropy(t, **options):
    target = torch.randint(20, (12,)).index_fill(0, torch.tensor(3), -100).npu()
    return npu.npu_cross_entropy_loss(t(12, 20), target, **options)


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
    "rotary": lambda t: npu.npu_rotary_mul(t(2, 6, 4, 8), t.fixed(1, 6, 1, 8), t.fixed(1, 6, 1, 8)),
    "rotary_learnt": lambda t: npu.npu_rotary_mul(
        t(2, 6, 4, 8), t(1, 6, 1, 8), t(1, 6, 1, 8), "interleave"),
    "masked_softmax": lambda t: npu.npu_scaled_masked_softmax(
        t(1, 2, 32, 32), t.hidden(1, 1, 32, 32), 0.7),
    "swiglu": lambda t: npu.npu_swiglu(t(6, 32)),
    "swiglu_rows": lambda t: npu.npu_swiglu(t(6, 32), 0),
    "fast_gelu": lambda t: (npu.fast_gelu(t(6, 32)), npu.npu_fast_gelu(t(6, 32))),
    "gelu": lambda t: (npu.npu_gelu(t(6, 32)), npu.npu_gelu(t(6, 32), approximate="tanh")),
    "silu": lambda t: npu.npu_silu(t(6, 32)),
    "mish": lambda t: npu.npu_mish(t(6, 32)),
    "geglu": lambda t: (*npu.npu_geglu(t(6, 32)), *npu.npu_geglu(t(6, 32), 0, 0, True)),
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
    "grouped_by_size": lambda t: grouped(t, [3, 4, 5], "List", group_list_type=1),
    "grouped_lists": lambda t: npu.npu_grouped_matmul(
        [t.fixed(4, 16), t.fixed(6, 8)], [t.fixed(16, 8), t.fixed(8, 12)],
        bias=[t.fixed(8), t.fixed(12)], group_type=-1),
    "grouped_inner_axis": lambda t: npu.npu_grouped_matmul(
        [t.fixed(12, 6).T], [t.fixed(12, 8)], group_list=on_device([4, 12]), split_item=3,
        group_type=2),
    "cast": lambda t: (
        npu._npu_dtype_cast(t(6, 32), torch.float16), npu.npu_dtype_cast(t(6, 32), 15)),
    "sort": lambda t: npu.npu_sort_v2(t.fixed(6, 32), descending=True),
    "gating": lambda t: npu.npu_moe_gating_top_k_softmax(t.fixed(2, 10, 8), t.hidden(2, 10), 2),
    "permute": routed,
    "permute_some": lambda t: routed(t, 15),
    "unpermute": lambda t: (unrouted(t, t(10, 2)), unrouted(t, None)),
    "cross_entropy": cross_entropy,
    "cross_entropy_smoothed": lambda t: cross_entropy(
        t, weight=class_weights(), reduction="none", label_smoothing=0.1),
    "dropout": lambda t: functional.dropout(t(9, 33), 0.3),
    "native_dropout": lambda t: torch.native_dropout(t(9, 33), 0.3, True),
}  # fmt: skip
# A case, and the operators to plant a fault in while it runs.
_SUSPECTS = {
    "rms_norm": "npu_rms_norm npu_rms_norm_backward",
    "add_rms_norm": "npu_add_rms_norm",
    "gemma_rms_norm": "npu_gemma_rms_norm",
    "layer_norm": "npu_layer_norm_eval",
    "add_layer_norm": "npu_add_layer_norm npu_add_layer_norm_backward",
    "group_norm": "npu_group_norm_silu",
    "rotary": "npu_rotary_mul npu_rotary_mul_backward",
    "masked_softmax": "npu_scaled_masked_softmax npu_scaled_masked_softmax_backward",
    "swiglu": "npu_swiglu npu_swiglu_backward",
    "fast_gelu": "fast_gelu npu_fast_gelu npu_fast_gelu_backward",
    "gelu": "npu_gelu npu_gelu_backward",
    "silu": "npu_silu npu_silu_backward",
    "mish": "npu_mish npu_mish_backward",
    "geglu": "npu_geglu npu_geglu_grad",
    "attention": "npu_fusion_attention npu_fusion_attention_grad",
    "attention_v2": "npu_fusion_attention_v2 npu_fusion_attention_grad_v2",
    "attention_v3": "npu_fusion_attention_v3 npu_fusion_attention_grad_v3",
    "adam_w": "npu_apply_adam_w",
    "adam": "npu_apply_adam",
    "linear": "npu_linear npu_linear_backward",
    "transpose": "npu_confusion_transpose npu_confusion_transpose_backward",
    "matmul": "aten.matmul aten.matmul_backward",
    "grouped": "npu_grouped_matmul",
    "cast": "_npu_dtype_cast _npu_dtype_cast_backward npu_dtype_cast npu_dtype_cast_backward",
    "sort": "npu_sort_v2",
    "gating": "npu_moe_gating_top_k_softmax",
    "permute": "npu_moe_token_permute npu_moe_token_permute_grad_v2",
    "unpermute": "_npu_moe_token_unpermute npu_moe_token_unpermute_grad_v2",
    "cross_entropy": "npu_cross_entropy_loss npu_cross_entropy_loss_backward",
    "dropout": "_npu_dropout npu_dropout_backward",
    "native_dropout": "aten.native_dropout aten.native_dropout_backward",
}
FAULTS = {
    name if "." in name else f"npu.{name}": case
    for case, names in _SUSPECTS.items()
    for name in names.split()
}


def run_case(case, dtype):
    result = CASES[case](Maker(dtype))
    for output in result if isinstance(result, tuple | list) else [result]:
        if torch.is_tensor(output) and output.requires_grad:
            output.backward(torch.randn(output.shape).to(output.dtype).npu(), retain_graph=True)


def run_with_fault(operator, dtype):
    import torch_npu

    with torch_npu.planted(operator):
        run_case(FAULTS[operator], dtype)


if __name__ == "__main__":
    scenes = {f"{case} {d}": partial(run_case, case, d) for case in CASES for d in DTYPES}
    scenes |= {f"{op} {d}": partial(run_with_fault, op, d) for op in FAULTS for d in DTYPES[:2]}
    perform(scenes)
