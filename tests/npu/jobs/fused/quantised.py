"""The quantisers and the quantised products, called as vllm-ascend and MindSpeed call them."""

import torch

from tests.npu.jobs.fused.tensors import npu, on_device

INT4, FLOAT4, E1M2, HIFLOAT8, E8M0 = torch.quint4x2, 296, 297, 290, 293
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NZ = 29
MX = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
GROUPED_MX = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0}
ACCUMULATED_MX = {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}


def whole(*shape, dtype=torch.int8, limit=128):
    return torch.randint(-limit, limit, shape, dtype=dtype).npu()


def int4(*shape):
    """The last size counts the int4."""
    return whole(*shape[:-1], shape[-1] // 8, dtype=torch.int32, limit=2**31)


def data(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8).npu()


def powers(*shape):
    return data(*shape, low=122, high=128)


def floats(*shape, dtype=E4M3):
    return torch.randn(shape).to(dtype).npu()


def scales(*shape, size=0.01, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) * size).to(dtype).npu()


def parameters(*shape, size=0.01):
    """Scales as vllm-ascend makes them: a float32's bits in an int64."""
    return ((torch.rand(shape) + 0.5) * size).view(torch.int32).long().npu()


def tiled(weight):
    torch.npu.config.allow_internal_format = True
    weight = npu.npu_format_cast(weight, NZ)
    torch.npu.config.allow_internal_format = False
    assert npu.get_npu_format(weight) == NZ
    return weight


def product(t, *factors, **options):
    factors = factors or (whole(24, 64), whole(64, 40), scales(40))
    return npu.npu_quant_matmul(*factors, **{"output_dtype": t.dtype, **options})


def requantised(t, prepared):
    scale, offset = scales(40, size=1e-3), scales(40, size=20)
    scale = npu.npu_trans_quant_param(scale, offset) if prepared else scale
    return npu.npu_quant_matmul(whole(24, 64), whole(64, 40), scale, offset=offset)


def halves_bias(weight, scale):
    """Return what the kernel leaves out when it splits an int8: 8 times the sum of the weights."""
    stored = weight.cpu().view(torch.int8)
    numbers = torch.stack([stored << 4 >> 4, stored >> 4], -1).flatten(-2).float()
    steps = (scale.cpu().int() & -(1 << 13)).view(torch.float32)
    return 8 * (numbers * steps.repeat_interleave(256, -2)).sum(-2).npu()


def a8w4(t):
    weight, scale = int4(512, 32), parameters(2, 32)
    bias = halves_bias(weight, scale)
    return product(t, whole(6, 512), weight, scale, pertoken_scale=scales(6, 1), offset=bias)


def mx_product(t, dtype=E4M3, **options):
    (x, x_scale), (weight, scale) = (
        npu.npu_dynamic_mx_quant(t.fixed(rows, 96), dst_type=dtype) for rows in (24, 40)
    )
    return product(t, x, weight.T, scale.transpose(0, 1), pertoken_scale=x_scale, **MX, **options)


def mx_weight_gradient(t, dtype=E4M3, **options):
    (grad, grad_scale), (x, scale) = (
        npu.npu_dynamic_mx_quant_with_dual_axis(t.fixed(128, n), dst_type=dtype)[2:]
        for n in (64, 32)
    )
    return product(t, grad.T, x, scale, pertoken_scale=grad_scale.transpose(0, 1), **MX, **options)


def block_product(t):
    x, x_scale = npu.npu_dynamic_block_quant(t.fixed(8, 300), dst_type=E4M3)
    weight, scale = npu.npu_dynamic_block_quant(
        t.fixed(160, 300), dst_type=E4M3, row_block_size=128
    )
    return product(t, x, weight.T, scale.T, pertoken_scale=x_scale, group_sizes=[1, 128, 128])


def current_scaling(t, dtype, **options):
    (x, x_scale), (weight, scale) = (
        npu.npu_dynamic_quant(t.fixed(rows, 64), dst_type=dtype, quant_mode="pertensor")
        for rows in (24, 40)
    )
    return product(t, x, weight.T, scale, pertoken_scale=x_scale, **options)


def weight_only(t, weight, *shape, **options):
    scale, offset = scales(*shape, dtype=t.dtype), scales(*shape, size=3, dtype=t.dtype)
    return npu.npu_weight_quant_batchmatmul(t.fixed(8, 128), weight, scale, offset, **options)


def packed_weight(*shape, layout=lambda weight: weight):
    return npu.npu_convert_weight_to_int4pack(layout(whole(*shape, dtype=torch.int32, limit=8)))


def grouped(t, x, weight, **lists):
    """The second group is empty, and two rows are in none."""
    options = {key: [v] if torch.is_tensor(v) else v for key, v in lists.items()}
    options = {"output_dtype": t.dtype, "split_item": 2, "group_type": 0, **options}
    return npu.npu_grouped_matmul([x], [weight], group_list=on_device([5, 5, 10]), **options)


def grouped_a8w4(t):
    weight, scale = int4(3, 512, 32), parameters(3, 2, 32)
    bias = halves_bias(weight, scale)
    return grouped(t, whole(12, 512), weight, scale=scale, bias=bias, per_token_scale=scales(12))


def by_groups(t):
    ends = torch.tensor([40, 40, 170], dtype=torch.int32).npu()
    (x, x_scale), (grad, scale) = (
        npu.npu_grouped_dynamic_mx_quant(t.fixed(170, n), ends, dst_type=E4M3) for n in (16, 24)
    )
    return x.T, grad, x_scale.transpose(0, 1), scale, on_device([40, 40, 170])


def grouped_weight_gradient(t):
    x, grad, x_scale, scale, ends = by_groups(t)
    options = {"group_list": ends, "group_type": 2, "split_item": 3, "output_dtype": t.dtype}
    lists = {"scale": [scale], "per_token_scale": [x_scale]}
    return npu.npu_grouped_matmul([x], [grad], **lists, **options, **GROUPED_MX)


def accumulated_groups(t):
    x, grad, x_scale, scale, ends = by_groups(t)
    total = scales(3, 16, 24, size=1)
    return npu.npu_add_quant_gmm_(total, x, grad, scale, ends, x1_scale=x_scale, **ACCUMULATED_MX)


def swiglu_product(x=whole, weight=whole, **options):
    return npu.npu_grouped_matmul_swiglu_quant_v2(
        x(12, 64),
        [weight(3, 64, 64)],
        [scales(3, 64)],
        scales(12),
        on_device([5, 5, 10]),
        **options,
    )


def norm_inputs(t):
    return t.fixed(24, 128), t.fixed(24, 128), t.fixed(128)


def swiglu(t, **options):
    groups = len(options.get("group_index", [0]))
    return npu.npu_dequant_swiglu_quant(
        whole(12, 128, dtype=torch.int32, limit=20000), weight_scale=scales(groups, 128),
        activation_scale=scales(12, 1), quant_scale=scales(groups, 64, size=0.1), **options,
    )  # fmt: skip


def kronecker(t, *options):
    return npu.npu_kronecker_quant(t.fixed(6, 8, 16), t.fixed(8, 8), t.fixed(16, 16), *options)


# fmt: off
_ON_ANY_CHIP = {
    "dynamic_quant": lambda t: npu.npu_dynamic_quant(t.fixed(2, 12, 64)),
    "dynamic_quant_int4": lambda t: npu.npu_dynamic_quant(
        t.fixed(12, 64), smooth_scales=t.fixed(2, 64), dst_type=INT4,
        group_index=torch.tensor([5, 12], dtype=torch.int32).npu()),
    "dynamic_quant_zeros": lambda t: npu.npu_dynamic_quant(
        t.of(torch.randn(4, 64) * torch.arange(4)[:, None])),
    "dynamic_quant_asymmetric": lambda t: npu.npu_dynamic_quant_asymmetric(t.fixed(40, 64)),
    "block_quant": lambda t: npu.npu_dynamic_block_quant(t.fixed(2, 6, 300)),
    "quantize": lambda t: npu.npu_quantize(
        t.fixed(4, 6, 32), scales(6, size=0.02), whole(6, dtype=torch.int32, limit=9), torch.qint8),
    "quantize_by_product": lambda t: npu.npu_quantize(
        t.fixed(12, 32), t.fixed(32), t.fixed(32), INT4, -1, False),
    "anti_quant": lambda t: npu.npu_anti_quant(
        whole(12, 32), scales(32), offset=scales(32, size=5), dst_dtype=t.dtype),
    "anti_quant_int4": lambda t: npu.npu_anti_quant(int4(12, 32), scales(32), src_dtype=INT4),
    "norm_quant": lambda t: npu.npu_add_rms_norm_quant(
        *norm_inputs(t), scales(128, size=0.03), whole(128, dtype=torch.int32, limit=9),
        t.fixed(128), scales(128, size=0.05)),
    "norm_quant_plain": lambda t: npu.npu_add_rms_norm_quant(
        *norm_inputs(t), scales(128, size=0.03), None),
    "norm_dynamic_quant": lambda t: npu.npu_add_rms_norm_dynamic_quant(
        *norm_inputs(t), smooth_scale1=t.fixed(128), smooth_scale2=t.fixed(128), beta=t.fixed(128)),
    "norm_dynamic_quant_once": lambda t: npu.npu_add_rms_norm_dynamic_quant(
        *norm_inputs(t), output_mask=[True, False], y_dtype=INT4),
    "swiglu_quant": lambda t: swiglu(
        t, quant_mode=1, activate_left=True, group_index=on_device([4, 0, 6])),
    "swiglu_quant_floats": lambda t: npu.npu_dequant_swiglu_quant(t.fixed(12, 128), quant_mode=1),
    "kronecker": lambda t: kronecker(t, 0.9),
    "w8a8": lambda t: product(t, pertoken_scale=scales(24), bias=t.fixed(40)),
    "w8a8_static": lambda t: product(t, bias=whole(40, dtype=torch.int32, limit=9999)),
    "w8a8_to_int32": lambda t: product(
        t, output_dtype=torch.int32, bias=whole(40, dtype=torch.int32)),
    "w8a8_to_int8": lambda t: requantised(t, prepared=False),
    "w8a8_prepared": lambda t: requantised(t, prepared=True),
    "w4a4": lambda t: product(t, int4(24, 64), int4(64, 40), parameters(40)),
    "w4a4_transposed": lambda t: product(
        t, int4(24, 64), int4(40, 64).T, scales(40), pertoken_scale=scales(24)),
    "w4a8": a8w4,
    "w8a16": lambda t: weight_only(t, whole(128, 40), 40, bias=t.fixed(40)),
    "w8a16_to_int8": lambda t: weight_only(
        t, whole(128, 40), 1, 40, quant_scale=scales(40, size=4), quant_offset=scales(40, size=9)),
    "w4a16": lambda t: weight_only(t, packed_weight(128, 40), 4, 40, antiquant_group_size=32),
    "w4a16_transposed": lambda t: weight_only(t, packed_weight(40, 128).T, 40),
    "grouped_w8a8": lambda t: grouped(
        t, whole(12, 64), whole(3, 64, 40), scale=scales(3, 40), per_token_scale=scales(12),
        bias=whole(3, 40, dtype=torch.int32)),
    "grouped_w8a8_to_int8": lambda t: grouped(
        t, whole(12, 64), whole(3, 64, 40), scale=parameters(3, 40, size=1e-3), output_dtype=None),
    "grouped_w4a8": grouped_a8w4,
    "grouped_w4a16": lambda t: grouped(
        t, t.fixed(12, 64), int4(3, 64, 40), antiquant_scale=t.fixed(3, 2, 40),
        antiquant_offset=t.fixed(3, 2, 40)),
    "grouped_swiglu": lambda t: swiglu_product(),
}
# The stand-in has no private formats for a 950, whose wrapper also loses a lone `swiglu_mode`.
_BEFORE_950 = {
    "swiglu_quant_static": lambda t: swiglu(
        t, quant_offset=scales(1, 64, size=3), bias=whole(128, dtype=torch.int32), swiglu_mode=1),
    "w8a8_tiled": lambda t: product(
        t, whole(2, 12, 64), tiled(whole(64, 96)), scales(96), pertoken_scale=scales(12)),
    "grouped_w8a8_tiled": lambda t: grouped(
        t, whole(12, 64), tiled(whole(3, 64, 64)), output_dtype=torch.int32),
    "grouped_swiglu_w4a4": lambda t: swiglu_product(int4, int4, smooth_scale=scales(3, 32)),
    "grouped_swiglu_tiled": lambda t: npu.npu_grouped_matmul_swiglu_quant(
        whole(12, 64), tiled(whole(3, 64, 64)), on_device([5, 5, 10]), scales(3, 64), scales(12)),
    "w4a16_tiled": lambda t: weight_only(t, packed_weight(128, 128, layout=tiled), 128),
}
_ON_950 = {
    "dynamic_quant_by_channel": lambda t: npu.npu_dynamic_quant(
        t.fixed(12, 64), smooth_scales=t.fixed(12), dst_type=E5M2, quant_mode="perchannel"),
    "fp8": lambda t: current_scaling(t, E4M3),
    "hifloat8": lambda t: current_scaling(t, HIFLOAT8, x1_dtype=HIFLOAT8, x2_dtype=HIFLOAT8),
    "fp8_blocks": block_product,
    "scaled_mm": lambda t: torch._scaled_mm(
        floats(32, 64), floats(48, 64).T, scales(32, 1), scales(1, 48), out_dtype=torch.bfloat16),
    "scaled_mm_by_tensor": lambda t: torch._scaled_mm(
        floats(32, 64), floats(48, 64).T, scales(1), scales(1), out_dtype=t.dtype),
    "scaled_mm_mx": lambda t: torch._scaled_mm_v2(
        floats(32, 128), floats(128, 48), [powers(32, 2, 2).view(torch.float8_e8m0fnu)], [3], [0],
        [powers(2, 48, 2).view(torch.float8_e8m0fnu)], [3], [0], None, t.dtype),
    "scaled_grouped_mm": lambda t: torch._scaled_grouped_mm(
        floats(32, 64), floats(2, 48, 64).mT, scales(32), scales(2, 48),
        torch.tensor([16, 32], dtype=torch.int32).npu(), out_dtype=torch.bfloat16),
    "mxfp8": lambda t: mx_product(t, bias=scales(40)),
    "mxfp4": lambda t: mx_product(t, FLOAT4, x1_dtype=FLOAT4, x2_dtype=FLOAT4),
    "mxfp8_weight_gradient": mx_weight_gradient,
    "mxfp4_weight_gradient": lambda t: mx_weight_gradient(
        t, FLOAT4, x1_dtype=FLOAT4, x2_dtype=FLOAT4),
    "mx_quant": lambda t: npu.npu_dynamic_mx_quant(
        t.fixed(2, 70, 8), axis=1, dst_type=E5M2, scale_alg=1),
    "mx_quant_fitting": lambda t: npu.npu_dynamic_mx_quant(
        t.fixed(8, 128), scale_alg=2, dst_type_max=7),
    "mx_quant_e1m2": lambda t: npu.npu_dynamic_mx_quant(t.fixed(8, 128), dst_type=E1M2),
    "mx_squares": lambda t: npu.npu_dynamic_block_mx_quant(t.fixed(2, 70, 40), dst_type=E4M3),
    "mx_norm": lambda t: npu.npu_rms_norm_dynamic_mx_quant(
        t.fixed(24, 96), t.fixed(96), dst_type=E4M3),
    "mx_add_norm": lambda t: npu.npu_add_rms_norm_dynamic_mx_quant(
        *norm_inputs(t), beta=t.fixed(128)),
    "mx_kronecker": lambda t: kronecker(t, 1.0, FLOAT4),
    "mx_accumulated": lambda t: npu.npu_add_quant_matmul_(
        scales(24, 40, size=1), floats(128, 24).T, floats(128, 40), powers(2, 40, 2),
        x1_scale=powers(2, 24, 2).transpose(0, 1), group_sizes=[1, 1, 32], **ACCUMULATED_MX),
    "mx_heads": lambda t: npu.npu_transpose_quant_batchmatmul(
        floats(6, 2, 64), floats(2, 64, 40), t.dtype, group_sizes=[0, 0, 32],
        x1_scale=powers(6, 2, 1, 2).view(torch.float8_e8m0fnu),
        x2_scale=powers(2, 1, 40, 2).view(torch.float8_e8m0fnu)),
    "grouped_mx": lambda t: grouped(
        t, floats(12, 128), floats(3, 128, 40), scale=powers(3, 2, 40, 2),
        per_token_scale=powers(12, 2, 2), **GROUPED_MX),
    "grouped_mx_w4a8": lambda t: grouped(
        t, floats(12, 128), data(3, 40, 64).mT, weight_dtype=FLOAT4,
        antiquant_scale=powers(3, 2, 40, 2).view(torch.float8_e8m0fnu),
        per_token_scale=powers(12, 2, 2), per_token_scale_dtype=E8M0),
    "grouped_fp8_blocks": lambda t: grouped(
        t, floats(12, 300), floats(3, 300, 160), scale=scales(3, 3, 2),
        per_token_scale=scales(12, 3)),
    "grouped_mx_weight_gradient": grouped_weight_gradient,
    "grouped_mx_accumulated": accumulated_groups,
    "grouped_mx_swiglu": lambda t: npu.npu_grouped_matmul_swiglu_quant_v2(
        floats(12, 128), [floats(3, 128, 128)], [powers(3, 2, 128, 2)], powers(12, 2, 2),
        on_device([5, 5, 10]), dequant_mode=2, quant_mode=2, quant_dtype=E4M3,
        weight_scale_dtype=E8M0, x_scale_dtype=E8M0),
}
CASES = {**_ON_ANY_CHIP, **_BEFORE_950, **_ON_950}
SUSPECTS = {
    "dynamic_quant": {"npu_dynamic_quant": "aclnnDynamicQuant@01"},
    "dynamic_quant_asymmetric": {"npu_dynamic_quant_asymmetric": "aclnnDynamicQuant@012"},
    "block_quant": {"npu_dynamic_block_quant": "aclnnDynamicBlockQuant@01"},
    "quantize": {"npu_quantize": "aclnnQuantize"},
    "anti_quant": {"npu_anti_quant": "aclnnAscendAntiQuant"},
    "norm_quant": {"npu_add_rms_norm_quant": "aclnnAddRmsNormQuant@012"},
    "norm_dynamic_quant": {
        "npu_add_rms_norm_dynamic_quant": "aclnnAddRmsNormDynamicQuant:1.05@01234"},
    "swiglu_quant": {"npu_dequant_swiglu_quant": "aclnnDequantSwigluQuant@01"},
    "kronecker": {"npu_kronecker_quant": "aclnnFlatQuant:1.1@01"},
    "w8a8": {"npu_quant_matmul": "aclnnQuantMatmul:1.02"},
    "w8a8_prepared": {"npu_trans_quant_param": "aclnnTransQuantParam"},
    "w8a16": {"npu_weight_quant_batchmatmul": "aclnnWeightQuantBatchMatmul:1.02"},
    "grouped_w8a8": {"npu_grouped_matmul": "aclnnGroupedMatmul:1.02"},
    "grouped_swiglu": {"npu_grouped_matmul_swiglu_quant_v2": "aclnnGroupedMatmulSwigluQuant@01"},
    "grouped_swiglu_tiled": {
        "npu_grouped_matmul_swiglu_quant": "aclnnGroupedMatmulSwigluQuantWeightNZ@01"},
    "scaled_mm": {"aten._scaled_mm": "aclnnQuantMatmul:1.02"},
    "scaled_mm_mx": {"aten._scaled_mm_v2": "aclnnQuantMatmul:1.02"},
    "scaled_grouped_mm": {"aten._scaled_grouped_mm": "aclnnGroupedMatmul:1.02"},
    "mxfp8": {"npu_dynamic_mx_quant": "aclnnDynamicMxQuant@01"},
    "mxfp8_weight_gradient": {
        "npu_dynamic_mx_quant_with_dual_axis": "aclnnDynamicMxQuantWithDualAxis@0123"},
    "mx_squares": {"npu_dynamic_block_mx_quant": "aclnnDynamicBlockMxQuant@012"},
    "mx_norm": {"npu_rms_norm_dynamic_mx_quant": "aclnnRmsNormDynamicMxQuant:1.1@01"},
    "mx_add_norm": {"npu_add_rms_norm_dynamic_mx_quant": "aclnnAddRmsNormDynamicMxQuant:1.1@012"},
    "mx_accumulated": {"npu_add_quant_matmul_": "aclnnQuantBatchMatmulInplaceAdd:1.001"},
    "mx_heads": {"npu_transpose_quant_batchmatmul": "aclnnTransposeQuantBatchMatMul:1.02"},
    "grouped_mx_accumulated": {
        "npu_grouped_dynamic_mx_quant": "aclnnGroupedDynamicMxQuant@01",
        "npu_add_quant_gmm_": "aclnnQuantGroupedMatmulInplaceAdd:1.001"},
}
# fmt: on
# CANN's kernels for these take no float32, and only a 950 has the floats of 8 and 4 bits.
_IN_FLOAT32 = {f"{case} float32" for case in CASES}
REFUSED = {"910B": {*_ON_950, *_IN_FLOAT32}, "950": {*_BEFORE_950, *_IN_FLOAT32}}
# It runs on the host, with no kernel to plant a fault in.
TRIED_ELSEWHERE = {"npu.npu_convert_weight_to_int4pack"}
