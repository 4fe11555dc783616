"""Ascend's products of quantised matrices, and the operators that prepare their arguments.

The formulas are those of CANN's manuals for aclnnQuantMatmulV5 and aclnnWeightQuantBatchMatmulV2.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import codes
from probe_server.replay.codes import Code, Quantised
from probe_server.replay.rule import Accumulation, OperatorSpec, Rule, always, one_result, takes
from probe_server.replay.scaled import ascend, product, quantising
from probe_server.replay.scaled.product import Factors
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# With int4 weights the kernel splits each int8 into halves, the lower one less this. The caller
# gives what that leaves out, as a bias.
_LOWER_HALF_OFFSET = -8.0
# The matrix unit gives the product of each half and each group of terms in float16.
THROUGH_FLOAT16 = product.rounding(torch.float16, 16)
NAMES = {"left": "x1", "right": "x2", "left_scale": "x1_scale", "right_scale": "x2_scale"}
_DTYPES = dict.fromkeys(("x1_dtype", "x2_dtype"))


def row(tensor: Tensor | None) -> Tensor | None:
    """Return a bias or an offset as numbers, in a matrix if it was a vector."""
    return None if tensor is None else torch.atleast_2d(product.numbers(tensor))


def with_bias(factors: Factors, bias: Tensor | None, before_scales: bool = False) -> Factors:
    """An int32 bias joins the sum."""
    if bias is not None and (before_scales or not bias.is_floating_point()):
        return replace(factors, sum_bias=row(bias))
    return replace(factors, bias=row(bias))


def in_halves(factors: Factors, bias: Tensor | None) -> Factors:
    if bias is None:
        return factors
    offset = torch.full((1, 1), _LOWER_HALF_OFFSET)
    return replace(factors, left_offset=offset, token_bias=row(bias))


def weight_only(x: Tensor) -> Accumulation:
    """The kernel adds the offset to a weight and scales it, in the dtype of `x`."""
    return product.rounding(x.dtype if x.element_size() > 1 else torch.bfloat16, 2)


def _factors(
    a: Arguments, scales: tuple[Tensor | None, Tensor | None]
) -> tuple[Factors, dict[str, tuple[int, Code]]]:
    """Read `x1` and `x2`. Return their factors, and how they were packed."""
    first, second = ascend.code_in(a.x1, a.x1_dtype), ascend.code_in(a.x2, a.x2_dtype)
    left_scale, right_scale = ascend.left_scale(scales[0]), ascend.right_scale(scales[1])
    # Only its scales tell whether the left factor was transposed after it was packed.
    rows = a.x1.shape[-2] if left_scale is None else left_scale.shape[-2]
    left_dim = -2 if ascend.is_mx(scales[0]) and rows != a.x1.shape[-2] else -1
    left = ascend.unpacked(a.x1, first, left_dim)
    right_dim = ascend.packed_along(a.x2, second, left.shape[-1])
    right = ascend.unpacked(a.x2, second, right_dim)
    blocks = ascend.blocks(a.group_sizes, *scales)
    packed = ascend.packing(left=(left_dim, first), right=(right_dim, second))
    return product.scaled(left, right, left_scale, right_scale, blocks), packed


def _quant_matmul(a: Arguments, observed: list[Any]) -> Arguments:
    output, scale, offset = ascend.output_of(a.output_dtype, torch.int8), a.scale, a.offset
    is_integer = a.x1.dtype in (torch.int8, torch.int32)
    is_split = a.x1.dtype == torch.int8 and a.x2.dtype == torch.int32
    plain = is_integer and not is_split and a.x1_dtype is None
    takes_floats = a.pertoken_scale is not None or (plain and output == torch.bfloat16)
    if scale.dtype == torch.float32 and not takes_floats:  # As torch_npu's wrapper does.
        scale = ascend.as_parameters(scale, offset)
    scales = (None, None) if output == torch.int32 else (a.pertoken_scale, scale)
    factors, packed = _factors(a, scales)
    factors = with_bias(factors, a.bias, before_scales=ascend.has_parameters(scale))
    accumulation = None
    if is_split:
        factors, accumulation = in_halves(factors, offset), THROUGH_FLOAT16
    elif ascend.has_parameters(scale):
        if output in (torch.int8, codes.INT8):
            factors = replace(factors, output_offset=row(ascend.offset_in(scale)))
    elif offset is not None and offset.dim() == 2:
        factors, accumulation = replace(factors, right_offset=-offset), THROUGH_FLOAT16
    elif offset is not None:
        raise NotJudged("the manual gives no formula for its `offset` beside these scales")
    names = {
        "left": "x1", "right": "x2", "left_scale": "pertoken_scale", "right_scale": "scale",
        "right_offset": "offset", "output_offset": "offset", "token_bias": "offset",
        "sum_bias": "bias",
    }  # fmt: skip
    if not ascend.has_parameters(scale):
        factors = ascend.as_multiplied(factors, observed[0])
    return product.restated([factors], output, names, packed=packed, accumulation=accumulation)


def _add_quant_matmul(a: Arguments, observed: list[Any]) -> Arguments:
    factors, packed = _factors(a, (a.x1_scale, a.x2_scale))
    factors = ascend.as_multiplied(replace(factors, bias=a.self), observed[0])
    return product.restated([factors], a.self.dtype, {**NAMES, "bias": "self"}, packed=packed)


def _transposed_batch(a: Arguments, observed: list[Any]) -> Arguments:
    first, second = list(a.perm_x1 or (1, 0, 2)), list(a.perm_x2 or (0, 1, 2))
    if list(a.perm_y or (1, 0, 2)) != [1, 0, 2] or (a.batch_split_factor or 1) != 1:
        raise NotJudged("the reference covers only a result with its batch in the middle")
    scales = tuple(
        scale.permute(*order, 3) if scale is not None and scale.dim() == 4 else scale
        for scale, order in ((a.x1_scale, first), (a.x2_scale, second))
    )
    batches = a.replaced(x1=a.x1.permute(first), x2=a.x2.permute(second))
    factors, packed = _factors(batches, (scales[0], scales[1]))
    output = ascend.output_of(a.dtype, torch.float16)
    return product.restated([factors], output, NAMES, "heads", packed=packed)


def dequantising(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, block: int = 0
) -> Factors:
    """Return the factors of `x` and a weight that is unpacked but not yet scaled."""
    scales = ascend.right_scale(scale)
    assert scales is not None
    blocks = 0, 0, block or (product.MX_BLOCK if ascend.is_mx(scale) else 0)
    offset = None if offset is None else product.numbers(offset).reshape(len(scales), -1)
    return product.scaled(x, weight, None, scales, blocks, right_offset=offset)


def _weight_quant_matmul(a: Arguments, observed: list[Any]) -> Arguments:
    code, scale = ascend.code_in(a.weight, a.weight_dtype), a.antiquant_scale
    dim = ascend.packed_along(a.weight, code, a.x.shape[-1])
    scale = scale if a.antiquant_group_size or ascend.is_mx(scale) else scale.flatten()
    weight = ascend.unpacked(a.weight, code, dim)
    factors = dequantising(a.x, weight, scale, a.antiquant_offset, a.antiquant_group_size)
    factors, output = replace(factors, bias=row(a.bias)), a.x.dtype
    if (given := a.quant_scale) is not None:
        given = (
            given if ascend.has_parameters(given) else ascend.as_parameters(given, a.quant_offset)
        )
        offset, output = row(ascend.offset_in(given)), torch.int8
        factors = replace(factors, output_scale=ascend.right_scale(given), output_offset=offset)
    names = {
        "right": "weight", "right_scale": "antiquant_scale", "right_offset": "antiquant_offset",
        "output_scale": "quant_scale", "output_offset": "quant_offset",
    }  # fmt: skip
    packed = ascend.packing(right=(dim, code))
    return product.restated([factors], output, names, packed=packed, accumulation=weight_only(a.x))


def _as_parameters(a: Arguments) -> Tensor:
    scale = a.scale.float()
    if a.round_mode:
        scale = (scale.view(torch.int32) + (1 << 12)).view(torch.float32)
    return ascend.as_parameters(scale, a.offset)


def _packing(a: Arguments) -> dict[int, Quantised]:
    return {0: Quantised(ascend.FLOAT4_IN_FLOAT32 if a.weight.is_floating_point() else codes.INT4)}


def _to_pack(a: Arguments) -> Tensor:
    """Of an integer, only the lowest 4 bits are kept."""
    weight: Tensor = a.weight
    return weight if weight.is_floating_point() else ((weight + 8) % 16 - 8).double()


SPECS = {
    # With `y_scale` it rounds the scaled weights to 8 bits, in a way that the manual leaves open.
    "npu.npu_quant_matmul": product.spec(
        takes(
            "x1 x2 scale",
            **dict.fromkeys(("offset", "pertoken_scale", "bias", "output_dtype", *_DTYPES)),
            **dict.fromkeys(("pertoken_scale_dtype", "scale_dtype", "group_sizes", "y_scale")),
        ),
        _quant_matmul,
        unsupported=("y_scale",),
    ),
    "npu.npu_add_quant_matmul_": product.spec(
        takes(
            "self x1 x2 x2_scale",
            **dict.fromkeys(
                ("x1_scale", "group_sizes", *_DTYPES, "x1_scale_dtype", "x2_scale_dtype")
            ),
        ),
        _add_quant_matmul,
    ),
    "npu.npu_transpose_quant_batchmatmul": product.spec(
        takes(
            "x1 x2 dtype",
            **dict.fromkeys(("bias", "x1_scale", "x2_scale", "group_sizes")),
            **dict.fromkeys(("perm_x1", "perm_x2", "perm_y")),
            batch_split_factor=1,
            **_DTYPES,
        ),
        _transposed_batch,
        unsupported=("bias",),
    ),
    # With `inner_precise` it trades accuracy for speed, and the manual does not say how much.
    "npu.npu_weight_quant_batchmatmul": product.spec(
        takes(
            "x weight antiquant_scale",
            **dict.fromkeys(("antiquant_offset", "quant_scale", "quant_offset", "bias")),
            antiquant_group_size=0,
            inner_precise=0,
            weight_dtype=None,
        ),
        _weight_quant_matmul,
        unsupported=("inner_precise",),
    ),
    "npu.npu_trans_quant_param": one_result(
        takes("scale", offset=None, round_mode=0), torch.int64, _as_parameters, exact=always
    ),
    "npu.npu_convert_weight_to_int4pack": OperatorSpec(
        takes("weight", inner_k_tiles=0),
        (None,),
        Rule(reference=_to_pack, quantised=_packing, tilings=quantising.in_rows("weight")),
        working_dtype=torch.float32,
    ),
}
