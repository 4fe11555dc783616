"""Products of quantised matrices, which are summed one block of terms at a time."""

import numpy as np

from tests.cann import narrow
from tests.cann.kernels import quantisers
from tests.cann.registry import KERNELS, Dtype, Int32, Out, Ref, kernel, register
from tests.cann.tensors import Tensor, rounded

ROWS, INNER_AXIS = 0, 2


def matrix(tensor):
    """An int32 holds eight int4, and a float32 eight float4, along the axis that is innermost."""
    values = tensor.read()
    if tensor.dtype not in ("int32", "float32"):
        return values.astype(np.float32)
    numbers = narrow.NUMBERS["int4" if tensor.dtype == "int32" else "float4_e2m1"]
    axis = -2 if tensor.strides[-1] > 1 else -1
    return np.moveaxis(numbers[narrow.split(np.moveaxis(values, axis, -1))], -1, axis).astype("f")


def _is_parameter(scale):
    return scale is not None and scale.dtype in (np.int64, np.uint64)


def _floats(scale):
    return (scale.astype(np.uint32) & 0xFFFFE000).view("f") if _is_parameter(scale) else scale


def _offsets(parameter):
    field = (parameter >> 37 & 0x1FF).astype(np.float32)
    return field - 512 * (field > 255)


@kernel
def aclnnTransQuantParamV3(scale, offset, rounds: int, out: Out):
    bits = ((scale.view(np.uint32) + 0x1000 * rounds) & 0xFFFFE000).astype(np.int64) | 1 << 46
    if offset is None:
        return bits
    return bits | (np.clip(np.rint(offset), -256, 255).astype(np.int64) & 0x1FF) << 37


@kernel
def aclnnTransQuantParamV2(scale, offset, out: Out):
    return aclnnTransQuantParamV3(scale, offset, 0, out)


def _in_blocks(x1, x2, left, right, sizes):
    """The scales are [rows, blocks] and [blocks, columns]. `sizes` may leave a size to be found."""
    shape = x1.shape[-2], x2.shape[-1], x1.shape[-1]
    counts = left.shape[-2], right.shape[-1], max(left.shape[-1], right.shape[-2])
    rows, columns, terms = (s or -(-n // c) for s, n, c in zip(sizes, shape, counts, strict=True))
    left = left[..., np.arange(shape[0]) // rows, :]
    right = right[..., np.arange(shape[1]) // columns]
    total = np.zeros((*x1.shape[:-1], shape[1]), np.float32)
    for block, start in enumerate(range(0, shape[2], terms)):
        part = x1[..., start : start + terms] @ x2[..., start : start + terms, :]
        total += part * left[..., block % left.shape[-1], None] * right[..., None, block, :]
    return total


def scaled(x1, x2, left, right, bias, sizes=(0, 0, 0), is_mx=False):
    """`left` and `right` are the scales as the manual shapes them."""
    is_early = bias is not None and (bias.dtype == np.int32 or _is_parameter(right))
    left, right = (np.ones(1, "f") if scale is None else _floats(scale) for scale in (left, right))
    if is_mx:
        left, sizes = left.reshape(*x1.shape[:-1], -1), (1, 1, 32)
        right = right.swapaxes(-1, -2).reshape(*x2.shape[:-2], -1, x2.shape[-1])
    if right.ndim > 1:
        total = _in_blocks(x1, x2, left if left.ndim > 1 else left[:, None], right, sizes)
    else:
        total = (x1 @ x2 + (bias.astype("f") if is_early else 0)) * right * left.reshape(-1, 1)
    return total if bias is None or is_early else total + bias


def in_halves(x1, x2, tokens, scale, bias):
    """Each int8 is split into two int4, whose products pass through float16."""
    high, low = np.divmod(x1, 16)
    scale = np.atleast_2d(_floats(scale))
    high, low = (
        rounded(scaled(half, x2, None, scale, None), "float16") for half in (high, low - 8)
    )
    return (high * 16 + low + bias) * tokens.reshape(-1, 1)


def _sizes(packed):
    return packed >> 32, packed >> 16 & 0xFFFF, packed & 0xFFFF


@kernel
def aclnnQuantMatmulV5(
    x1: Tensor, x2: Tensor, tokens, scale: Tensor, y_scale, x1_offset, x2_offset, y_offset, bias,
    transposes1: bool, transposes2: bool, sizes: int, out: Out,
):  # fmt: skip
    left, right, scales = matrix(x1), matrix(x2), scale.read()
    if (x1.dtype, x2.dtype) == ("int8", "int32"):
        return in_halves(left, right, tokens, scales, y_offset)
    if out.dtype == "int32":
        return left.astype(np.int64) @ right.astype(np.int64) + (0 if bias is None else bias)
    if x2_offset is not None and x2_offset.ndim == 2:
        right = right - np.repeat(x2_offset, len(right) // len(x2_offset), 0)
    total = scaled(left, right, tokens, scales, bias, _sizes(sizes), scale.dtype == "e8m0")
    if out.dtype == "int8":
        return quantisers.cast(np.rint(total) + _offsets(scales), out)
    return total


register("aclnnQuantMatmulWeightNz", *KERNELS["aclnnQuantMatmulV5"])


@kernel
def aclnnQuantBatchMatmulInplaceAdd(
    x1, x2, left, right: Tensor, y: Ref, transposes1: bool, transposes2: bool, sizes: int
):
    return scaled(x1, x2, left, right.read(), y, is_mx=right.dtype == "e8m0")


@kernel
def aclnnTransposeQuantBatchMatMul(
    x1, x2, bias, left, right: Tensor, dtype: Dtype, sizes: int, first, second, last,
    split: Int32, out: Out,
):  # fmt: skip
    is_mx, right = right.dtype == "e8m0", right.read()
    if is_mx:
        left, right = left.transpose(*first, 3), right.transpose(*second, 3)
    total = scaled(x1.transpose(first), x2.transpose(second), left, right, None, is_mx=is_mx)
    return total.transpose(last)


def dequantised(weight, scale, offset, dtype):
    """Both steps are rounded to the dtype of the other factor."""
    scale, offset = np.atleast_2d(scale, 0 * scale if offset is None else offset)
    group = np.arange(len(weight)) // -(-len(weight) // len(scale))
    return rounded(rounded(weight + offset[group], dtype) * scale[group], dtype)


@kernel
def aclnnWeightQuantBatchMatmulV2(
    x: Tensor, weight: Tensor, scale, offset, quant_scale, quant_offset, bias, group: Int32, y: Out
):
    total = x.read() @ dequantised(matrix(weight), scale, offset, x.dtype)
    total = total if bias is None else total + bias
    if quant_scale is None:
        return total
    return quantisers.cast(total * _floats(quant_scale) + _offsets(quant_scale), y)


def _by_terms(x, weight, left, right, ends):
    """The scales of blocks have a spare place after each group's."""
    is_mx, right = right.dtype == "e8m0", right.read()
    span, products = 64 if is_mx else 128, []
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        scales = np.atleast_1d(left[group % len(left)], right[group])
        if is_mx or len(right) > len(ends):
            own = slice(start // span + group, start // span + group - (start - end) // span)
            scales = left[:, own], right[own]
        factors = x[:, start:end], weight[start:end]
        products.append(
            scaled(*factors, *scales, None, (1, 128, 128), is_mx)
            if end > start
            else np.dot(*factors)
        )
    return np.stack(products)


@kernel
def aclnnQuantGroupedMatmulInplaceAdd(
    x1, x2, left, right: Tensor, groups, y: Ref, are_sizes: int, sizes: int
):
    return y + _by_terms(x1, x2, left, right, np.cumsum(groups) if are_sizes else groups)


def grouped(x, weight, bias, scale, weight_scale, weight_offset, tokens, ends, axis=ROWS):
    """Return the rows of the groups. `x`, `weight` and the two kinds of scale are still unread."""
    if axis == INNER_AXIS:
        return _by_terms(x.read(), weight.read(), tokens, scale, ends)
    left = x.read() if x.dtype in ("float16", "bfloat16") else matrix(x)
    given, products = scale or weight_scale, []
    weights, scales = matrix(weight), given and given.read()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        part, right = left[start:end], weights[group]
        own, own_bias, offset = (
            None if v is None else v[group] for v in (scales, bias, weight_offset)
        )
        own_tokens = None if tokens is None else tokens[start:end]
        if start == end:
            continue
        if tokens is None and weight_scale:
            total = part @ dequantised(right, own, offset, x.dtype)
            products.append(total if bias is None else total + own_bias)
        elif (x.dtype, weight.dtype) == ("int8", "int32"):
            products.append(in_halves(part, right, own_tokens, own, own_bias))
        else:
            sizes = (1, 128, 128) if np.ndim(own_tokens) == 2 else (0, 0, 0)
            is_mx = bool(given) and given.dtype == "e8m0"
            products.append(scaled(part, right, own_tokens, own, own_bias, sizes, is_mx))
    return np.concatenate(products)


@kernel
def aclnnGroupedMatmulSwigluQuantV2(
    x: Tensor, weight: Tensor, scale: Tensor, assist, bias, tokens, smooth, groups,
    dequant_mode: int, dequant_dtype: int, mode: int, are_sizes: int, tuning, y: Out, y_scale: Out,
):  # fmt: skip
    ends = np.cumsum(groups) if are_sizes else groups
    total = grouped(x, weight[0], assist[0] if assist else None, scale[0], None, None, tokens, ends)
    activated = quantisers.swiglu(*np.split(total, 2, -1))
    if smooth is not None:
        activated *= np.repeat(smooth.reshape(len(ends), -1), np.diff(ends, prepend=0), 0)
    if y_scale.dtype == "e8m0":
        values, scales = quantisers.mx(rounded(activated, "bfloat16"), y)
    else:
        values, scales = quantisers.by_token(activated, y)
    return quantisers.after_rows(values, y), quantisers.after_rows(scales, y_scale)


register("aclnnGroupedMatmulSwigluQuantWeightNzV2", *KERNELS["aclnnGroupedMatmulSwigluQuantV2"])


@kernel
def aclnnGroupedMatmulSwigluQuantWeightNZ(
    x: Tensor, weight: Tensor, bias, offset, scale: Tensor, tokens, ends, y: Out, y_scale: Out,
    y_offset: Out,
):  # fmt: skip
    given = x, [weight], [scale], None if bias is None else [bias], None, tokens, None, ends
    return *aclnnGroupedMatmulSwigluQuantV2(*given, 0, 0, 0, 0, None, y, y_scale), None
