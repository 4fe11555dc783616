"""Quantisers, alone and after a norm, an activation or a transform, and the way back."""

import numpy as np

from tests.cann import narrow
from tests.cann.registry import Dtype, Float32, Int32, Out, kernel
from tests.cann.tensors import Tensor, rounded


def largest(y):
    return narrow.largest("int4" if y.dtype == "int32" else y.dtype)


def cast(values, y):
    """Return `values` for the output `y`. An int32 holds eight int4, and a float rounds itself."""
    if y.dtype == "int32":
        return narrow.joined(narrow.patterns(values, "int4")).view(np.int32)
    if y.dtype in narrow.NUMBERS:
        return values
    return np.clip(np.rint(np.nan_to_num(values)), np.iinfo(y.dtype).min, largest(y))


def by_token(x, y, top=None):
    peak = np.abs(x).max(-1, keepdims=True)
    top = top or largest(y)
    return cast(x * (top / peak), y), peak / top


@kernel
def aclnnDynamicQuantV4(
    x, smooth, ends, dtype: Dtype, symmetric: bool, mode: str, top: Float32, y: Out, scale: Out,
    offset: Out,
):  # fmt: skip
    if ends is not None:
        smooth = np.repeat(smooth, np.diff(ends, prepend=0), 0).reshape(x.shape)
    if smooth is not None:
        x = x * (smooth[:, None] if mode == "perchannel" else smooth)
    axis = {"pertoken": -1, "perchannel": -2, "pertensor": None}[mode]
    top = np.float32(top) or largest(y)
    if symmetric:
        step = np.abs(x).max(axis, keepdims=True) * (1 / top)
        return cast(x / step, y), step, None
    high, low = x.max(axis, keepdims=True), x.min(axis, keepdims=True)
    step = (high - low) / (2 * top + ("int" in y.dtype))
    return cast(x / step + (top - high / step), y), step, top - high / step


@kernel
def aclnnDynamicQuantV3(
    x, smooth, ends, dtype: Dtype, symmetric: bool, mode: str, y: Out, scale: Out, offset: Out
):
    return aclnnDynamicQuantV4(x, smooth, ends, dtype, symmetric, mode, 0, y, scale, offset)


@kernel
def aclnnDynamicQuantV2(x, smooth, ends, dtype: Dtype, y: Out, scale: Out, offset: Out):
    return aclnnDynamicQuantV3(x, smooth, ends, dtype, offset is None, "pertoken", y, scale, offset)


def _along(values, x, axis):
    if values is None:
        return np.float32(0)
    shape = [-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)]
    return values.astype(np.float32).reshape(shape if values.ndim == 1 else values.shape)


@kernel
def aclnnQuantize(x, scales, zero_points, dtype: Dtype, axis: Int32, y: Out):
    return cast(x / _along(scales, x, axis) + _along(zero_points, x, axis), y)


@kernel
def aclnnAscendQuantV3(
    x, scale, offset, sqrt_mode: bool, rounding: str, dtype: Dtype, axis: Int32, y: Out
):
    return cast(x * _along(scale, x, axis) + _along(offset, x, axis), y)


@kernel
def aclnnAscendAntiQuant(x, scale, offset, dtype: Dtype, sqrt_mode: bool, y: Out):
    x = narrow.NUMBERS["int4"][narrow.split(x)] if x.dtype == np.int32 else x
    return (x.astype(np.float32) + _along(offset, x, -1)) * scale


def _peaks(x, rows, columns):
    """Return the greatest magnitude in each block, and in each element's."""
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-2], rows), -2)
    peaks = np.maximum.reduceat(peaks, np.arange(0, x.shape[-1], columns), -1)
    spread = peaks[..., np.arange(x.shape[-2]) // rows, :][..., np.arange(x.shape[-1]) // columns]
    return peaks, spread


@kernel
def aclnnDynamicBlockQuantV2(
    x, min_scale: float, rounding: str, dtype: Dtype, rows: int, columns: int, top: float, y: Out,
    scale: Out,
):  # fmt: skip
    limit = np.float32(1 / min_scale if min_scale else np.inf)
    top = np.float32(top) or largest(y)
    steps, own = (np.minimum(peaks / top, limit) for peaks in _peaks(x, rows, columns))
    return cast(x / own, y), steps


def _power(peak, y, algorithm, top):
    if algorithm == 0:
        exponent = np.floor(np.log2(peak)) - np.floor(np.log2(largest(y)))
    else:
        exponent = np.ceil(np.log2(peak.astype(np.float64) / (top or largest(y))))
    return np.exp2(np.maximum(exponent, -127)).astype(np.float32)


def _in_pairs(scales, axis):
    scales = np.moveaxis(scales, axis, -1)
    padding = np.full((*scales.shape[:-1], scales.shape[-1] % 2), 2.0**-127)
    pairs = np.concatenate([scales, padding], -1).reshape(*scales.shape[:-1], -1, 2)
    return np.moveaxis(pairs, -2, axis % scales.ndim)


def mx(x, y, axis=-1, block=32, algorithm=0, top=0, low=0):
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], block), axis)
    scales = _power(np.maximum(peaks, low), y, algorithm, top)
    return x / scales.take(np.arange(x.shape[axis]) // block, axis), _in_pairs(scales, axis)


@kernel
def aclnnDynamicMxQuantV3(
    x, axis: int, rounding: str, dtype: Dtype, block: int, algorithm: int, top: float, low: float,
    y: Out, scale: Out,
):  # fmt: skip
    return mx(x, y, axis, block, algorithm, top, low)


@kernel
def aclnnDynamicMxQuantWithDualAxisV2(
    x, rounding: str, dtype: Dtype, algorithm: int, top: float, y1: Out, scale1: Out, y2: Out,
    scale2: Out,
):  # fmt: skip
    return *mx(x, y1, -1, 32, algorithm, top), *mx(x, y2, -2, 32, algorithm, top)


@kernel
def aclnnDynamicBlockMxQuant(
    x, rounding: str, dtype: Dtype, algorithm: int, top: float, y: Out, scale1: Out, scale2: Out
):
    scales = _power(_peaks(x, 32, 32)[1], y, algorithm, top)
    return x / scales, _in_pairs(scales[..., ::32], -1), _in_pairs(scales[..., ::32, :], -2)


@kernel
def aclnnGroupedDynamicMxQuantV2(
    x, ends, rounding: str, dtype: Dtype, block: int, algorithm: int, top: float, y: Out, scale: Out
):
    """What lies between the scales of two groups is left as it was."""
    values, scales = x.copy(), scale.read()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            values[start:end], own = mx(x[start:end], y, 0, block, algorithm, top)
            scales[start // 64 + group :][: len(own)] = own
    return values, scales


def _normed(x, gamma, beta, epsilon, dtype="float32"):
    """The float16 kernel multiplies by gamma in float16."""
    inverse = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(epsilon))
    dtype = dtype if dtype == "float16" else "float32"
    y = rounded(rounded(x * inverse, dtype) * gamma, dtype)
    return y if beta is None else y + beta, inverse


@kernel
def aclnnAddRmsNormQuantV2(
    x1, x2, gamma, scales1, scales2, zero1, zero2, beta, axis: int, epsilon: float, divides: bool,
    y1: Out, y2: Out, x: Out, norm: Out,
):  # fmt: skip
    total = rounded(x1 + x2, x.dtype)
    y = _normed(total, gamma, beta, epsilon, x.dtype)[0]
    first, second = (
        None
        if scale is None
        else cast((y / scale if divides else y * scale) + _along(zero, y, -1), y1)
        for scale, zero in ((scales1, zero1), (scales2, zero2))
    )
    return first, second, total, None


@kernel
def aclnnAddRmsNormQuant(
    x1, x2, gamma, scales1, scales2, zero1, zero2, axis: int, epsilon: float, divides: bool,
    y1: Out, y2: Out, x: Out,
):  # fmt: skip
    given = x1, x2, gamma, scales1, scales2, zero1, zero2, None, axis, epsilon, divides
    return aclnnAddRmsNormQuantV2(*given, y1, y2, x, None)[:3]


@kernel
def aclnnAddRmsNormDynamicQuantV2(
    x1, x2, gamma, smooth1, smooth2, beta, epsilon: float, mask, y1: Out, y2: Out, x: Out,
    scale1: Out, scale2: Out,
):  # fmt: skip
    y = _normed(x1 + x2, gamma, beta, epsilon)[0]
    first, second = (
        by_token(y if smooth is None else y * smooth, out) if out.shape else (None, None)
        for smooth, out in ((smooth1, y1), (smooth2, y2))
    )
    return first[0], second[0], x1 + x2, first[1], second[1]


@kernel
def aclnnRmsNormDynamicMxQuant(
    x: Tensor, gamma, beta, epsilon: float, algorithm: int, rounding: str, dtype: Dtype,
    has_rstd: bool, y: Out, scale: Out, rstd: Out,
):  # fmt: skip
    norm, inverse = _normed(x.read(), gamma, beta, epsilon)
    return *mx(rounded(norm, x.dtype), y, algorithm=algorithm), inverse


@kernel
def aclnnAddRmsNormDynamicMxQuant(
    x1, x2, gamma, beta, epsilon: float, algorithm: int, rounding: str, dtype: Dtype,
    has_rstd: bool, y: Out, x: Out, scale: Out, rstd: Out,
):  # fmt: skip
    norm, inverse = _normed(x1 + x2, gamma, beta, epsilon)
    values, scales = mx(rounded(norm, x.dtype), y, algorithm=algorithm)
    return values, x1 + x2, scales, inverse


def swiglu(gate, linear, alpha=1):
    return gate / (1 + np.exp(-np.float32(alpha) * gate)) * linear


def after_rows(values, out):
    """The rows after the last group are left as they were."""
    whole = out.read()
    whole[: len(values)] = np.reshape(values, (len(values), *whole.shape[1:]))
    return whole


@kernel
def aclnnDequantSwigluQuantV2(
    x, weight_scale, token_scale, bias, quant_scale, quant_offset, sizes, left: bool, mode: str,
    dtype: Dtype, rounding: str, axis: int, variant: int, limit: float, alpha: float, shift: float,
    y: Out, scale: Out,
):  # fmt: skip
    sizes = [len(x)] if sizes is None else sizes
    x = x[: sum(sizes)]

    def by_row(values, absent):
        return absent if values is None else np.repeat(values.reshape(len(sizes), -1), sizes, 0)

    if x.dtype == np.int32:
        x = (x + by_row(bias, 0)).astype(np.float32) * by_row(weight_scale, 1)
        x = x if token_scale is None else x * token_scale.reshape(-1, 1)[: len(x)]
    gate, linear = np.split(x, 2, -1)[:: 1 if left else -1]
    gate, linear = (x[:, ::2], x[:, 1::2]) if variant == 1 else (gate, linear)
    if variant:
        gate, linear = np.minimum(gate, limit), np.clip(linear, -limit, limit) + np.float32(shift)
    activated = swiglu(gate, linear, alpha if variant else 1)
    if mode == "static":
        values = activated / by_row(quant_scale, 1) + by_row(quant_offset, 0)
        return after_rows(cast(values, y), y), None
    values, scales = by_token(activated * by_row(quant_scale, 1), y)
    return after_rows(values, y), after_rows(scales, scale)


@kernel
def aclnnDequantSwigluQuant(
    x, weight_scale, token_scale, bias, quant_scale, quant_offset, sizes, left: bool, mode: str,
    y: Out, scale: Out,
):  # fmt: skip
    given = x, weight_scale, token_scale, bias, quant_scale, quant_offset, sizes, left, mode
    return aclnnDequantSwigluQuantV2(*given, "int8", "rint", -1, 0, 0, 0, 0, y, scale)


@kernel
def aclnnFlatQuantV2(x: Tensor, p1, p2, clip: float, top: float, y: Out, scale: Out):
    flat = rounded(p1 @ rounded(x.read() @ p2, x.dtype), x.dtype).reshape(x.shape[0], -1)
    if y.dtype == "int32":
        return by_token(flat, y, np.float32(7 / clip))
    return mx(flat, y, algorithm=2 if top else 0, top=top)
