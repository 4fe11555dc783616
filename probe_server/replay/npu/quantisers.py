"""Ascend's quantisers with a float scale, given or found, and the way back to floats."""

from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay import codes
from probe_server.replay.codes import Code, Quantised
from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.scaled import ascend, product, quantising
from probe_server.replay.scaled.quantising import followed, with_returned
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_REDUCED = {"pertoken": [-1], "perchannel": [-2]}


def by_group(values: Tensor, sizes: Tensor, rows: int) -> Tensor:
    """Give each row its group's row of `values`. Those beyond the last group get NaN."""
    if len(values) != len(sizes) or (sizes < 0).any() or sizes.sum() > rows:
        raise NotJudged("its groups do not fit its rows, so no value is specified")
    repeated = values.reshape(len(sizes), -1).repeat_interleave(sizes.long(), 0)
    return torch.nn.functional.pad(repeated, (0, 0, 0, rows - len(repeated)), value=torch.nan)


def _smoothed(a: Arguments) -> tuple[Tensor, list[int]]:
    """Return the input of a dynamic quantiser, and the dimensions that share a scale."""
    x, smooth = a.input, a.smooth_scales
    if a.quant_mode not in (*_REDUCED, "pertensor"):
        raise NotJudged("the reference does not know its `quant_mode`")
    if smooth is not None and a.group_index is not None:
        sizes = a.group_index.diff(prepend=a.group_index.new_zeros(1))
        if sizes.sum() != x.shape[:-1].numel():
            raise NotJudged("its groups do not fit its rows, so no value is specified")
        smooth = by_group(smooth, sizes, x.shape[:-1].numel()).view_as(x)
    elif smooth is not None and a.quant_mode == "perchannel":
        smooth = smooth[:, None]
    return x if smooth is None else x * smooth, _REDUCED.get(a.quant_mode, list(range(x.dim())))


def _largest(a: Arguments) -> float:
    code = ascend.code_of(a.dst_type)
    return (code is codes.HIFLOAT8 and a.dst_type_max) or code.largest


def _reported(scale: Tensor, dims: list[int]) -> Tensor:
    return scale.squeeze(dims[0]) if len(dims) == 1 else scale.reshape(1)


def _dynamic(a: Arguments) -> tuple[Tensor, Tensor]:
    x, dims = _smoothed(a)
    scale = x.abs().amax(dims, keepdim=True) / _largest(a)
    return x / followed(a, 0, scale), _reported(scale, dims)


def _asymmetric(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    (x, dims), largest = _smoothed(a), _largest(a)
    span = 2 * largest + ("int" in ascend.code_of(a.dst_type).name)
    top = x.amax(dims, keepdim=True)
    scale = (top - x.amin(dims, keepdim=True)) / span
    offset = largest - top / scale
    values = x / followed(a, 0, scale) + followed(a, 1, offset)
    return values, _reported(scale, dims), _reported(offset, dims)


def _dynamic_spec(reference: Any, *scales: int) -> OperatorSpec:
    return OperatorSpec(
        takes(
            "input",
            **dict.fromkeys(("smooth_scales", "group_index", "dst_type")),
            quant_mode="pertoken",
            dst_type_max=0.0,
        ),
        (None, *[float32] * len(scales)),
        Rule(
            prepare=with_returned(*scales),
            reference=reference,
            follows_ties=True,
            quantised=lambda a: {0: Quantised(ascend.code_of(a.dst_type))},
            tilings=quantising.in_rows(
                "input", lambda a: a.quant_mode == "pertoken" and a.group_index is None
            ),
        ),
        working_dtype=float32,
    )


def _by_blocks(a: Arguments) -> tuple[Tensor, Tensor]:
    rows, columns = a.row_block_size, a.col_block_size
    scale = quantising.block_maxima(quantising.block_maxima(a.x, -1, columns), -2, rows)
    scale = scale / _largest(a)
    scale = scale.clamp(max=1 / a.min_scale) if a.min_scale else scale
    used = product.spread(followed(a, 0, scale), -2, a.x.shape[-2], rows)
    return a.x / product.spread(used, -1, a.x.shape[-1], columns), scale


def _with_finite_blocks(a: Arguments, observed: list[Any]) -> Arguments:
    if not a.x.isfinite().all():
        raise NotJudged("the manual does not say what scale a block with a NaN or infinity gets")
    return with_returned(1)(a, observed)


def _static_code(a: Arguments) -> Code:
    is_int32 = ascend.numbered(a.dtype) in ascend.INT32
    if is_int32 and a.div_mode:
        raise NotJudged("the reference does not cover quantising to int32")
    return codes.INT4 if is_int32 else ascend.code_of(a.dtype)


def _static(a: Arguments) -> Tensor:
    axis = a.axis if a.div_mode else min(a.axis, -1)

    def along(values: Tensor) -> Tensor:
        following = a.input.dim() - 1 - axis % max(a.input.dim(), 1)
        if values.numel() == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * following) if values.dim() == 1 else values

    x: Tensor = a.input / along(a.scales) if a.div_mode else a.input * along(a.scales)
    return x if a.zero_points is None else x + along(a.zero_points)


def _with_numbers(a: Arguments, observed: list[Any]) -> Arguments:
    code = codes.HIFLOAT8 if a.x.dtype == torch.uint8 else ascend.code_in(a.x, None)
    dtype, packed = ascend.output_of(a.dst_dtype, torch.float16), ascend.packing(x=(-1, code))
    return a.replaced(x=ascend.unpacked(a.x, code), dst_dtype=dtype, packed=packed)


SPECS = {
    "npu.npu_dynamic_quant": _dynamic_spec(_dynamic, 1),
    "npu.npu_dynamic_quant_asymmetric": _dynamic_spec(_asymmetric, 1, 2),
    "npu.npu_dynamic_block_quant": OperatorSpec(
        takes(
            "x",
            min_scale=0.0,
            round_mode="rint",
            dst_type=1,
            row_block_size=1,
            col_block_size=128,
            dst_type_max=0.0,
        ),
        (None, float32),
        Rule(
            prepare=_with_finite_blocks,
            reference=_by_blocks,
            follows_ties=True,
            quantised=lambda a: {0: Quantised(ascend.code_of(a.dst_type), a.round_mode)},
            tilings=quantising.in_rows("x", lambda a: a.row_block_size if a.x.dim() == 2 else 1),
        ),
        working_dtype=float32,
    ),
    "npu.npu_quantize": OperatorSpec(
        takes("input scales zero_points dtype", axis=1, div_mode=True),
        (None,),
        Rule(
            reference=_static,
            quantised=lambda a: {0: Quantised(_static_code(a))},
            tilings=quantising.in_rows(
                "input", lambda a: a.scales.dim() == 1 and a.axis % a.input.dim() > 0
            ),
        ),
        working_dtype=float32,
    ),
    "npu.npu_anti_quant": OperatorSpec(
        takes("x scale", offset=None, dst_dtype=None, src_dtype=None),
        (lambda a: a.dst_dtype,),
        Rule(
            prepare=_with_numbers,
            reference=lambda a: (a.x if a.offset is None else a.x + a.offset) * a.scale,
            quantised=lambda a: {},
            tilings=quantising.in_rows("x"),
        ),
    ),
}
