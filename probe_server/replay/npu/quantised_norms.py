"""RMS norms whose result is quantised in the same kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay import formats
from probe_server.replay.codes import Code, Quantised
from probe_server.replay.npu.mx_quantisers import mx_of
from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.scaled import ascend, quantising
from probe_server.replay.scaled.product import MX_BLOCK
from probe_server.replay.schemas import Arguments

# ops-nn's add_rms_norm_quant.h computes in float32, but rounds the sum to the input's dtype, which
# also moves the root. In float16 it rounds the normal value and its product with gamma too.
_ROUNDINGS = {torch.bfloat16: 2, torch.float16: 4}
_FLOAT32_ROUNDINGS = 64


def _norm(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """Return the norm, what it is the norm of, and the reciprocal root."""
    x = a.x if "x" in a else a.x1 + a.x2
    rstd = ((x * x).mean(tuple(range(-a.gamma.dim(), 0)), keepdim=True) + a.epsilon).rsqrt()
    y = x * rstd * a.gamma
    return y if a.beta is None else y + a.beta, x, rstd


def _static(a: Arguments) -> tuple[Tensor | None, ...]:
    y, total, _ = _norm(a)

    def under(scale: Tensor | None, zero: Tensor | None) -> Tensor | None:
        if scale is None:
            return None
        values = y / scale if a.div_mode else y * scale
        return values if zero is None else values + zero

    return under(a.scales1, a.zero_points1), under(a.scales2, a.zero_points2), total


def _dynamic(a: Arguments) -> tuple[Tensor | None, ...]:
    (y, total, _), largest = _norm(a), ascend.code_of(a.y_dtype).largest
    first, second = (
        quantising.by_rows(a, y if scale is None else y * scale, largest, place)
        if a.output_mask[place]
        else (None, None)
        for place, scale in enumerate((a.smooth_scale1, a.smooth_scale2))
    )
    return first[0], second[0], total, first[1], second[1]


def _with_mask(a: Arguments, observed: list[Any]) -> Arguments:
    has_both = a.smooth_scale1 is not None and a.smooth_scale2 is not None
    mask = a.output_mask or [True, has_both]
    return quantising.with_returned(3, 4)(a, observed).replaced(output_mask=mask)


def _two_outputs(reference: Callable[[Arguments], Any], code: Code, a: Arguments) -> dict[int, Any]:
    """Each value may be off by the roundings of its normal part, and of that with beta."""
    unit = formats.number_format(a.x1.dtype).unit
    share = unit * _ROUNDINGS.get(a.x1.dtype, _FLOAT32_ROUNDINGS)

    def slack(output: int) -> Tensor:
        wide = a.mapped(formats.converted)
        bare = wide.replaced(zero_points1=None, zero_points2=None)
        normal, shifted = (reference(b)[output].abs() for b in (bare.replaced(beta=None), bare))
        return torch.maximum(normal, shifted) * share + code.largest * 8 * formats.SINGLE_UNIT

    return {at: Quantised(code, slack=partial(slack, at)) for at in (0, 1)}


def _mx(a: Arguments) -> tuple[Tensor | None, ...]:
    y, total, rstd = _norm(a)
    values, scales = mx_of(a).along(a, y, quantising.block_maxima(y, -1, MX_BLOCK), -1, MX_BLOCK)
    return values, *([] if "x" in a else [total]), scales, rstd if a.has_rstd else None


def _mx_spec(inputs: str, *total: str) -> OperatorSpec:
    scales = 1 + len(total)

    def prepare(a: Arguments, observed: list[Any]) -> Arguments:
        """The reciprocal root is left empty unless a gradient is required."""
        has_rstd = observed[-1] is not None and observed[-1].numel() > 0
        return quantising.with_returned(scales)(a, observed).replaced(has_rstd=has_rstd)

    return OperatorSpec(
        takes(
            f"{inputs} gamma", beta=None, epsilon=1e-6, scale_alg=0, round_mode="rint", dst_type=296
        ),
        (None, *total, None, float32),
        Rule(
            prepare=prepare,
            reference=_mx,
            follows_ties=True,
            quantised=lambda a: {0: mx_of(a).values, scales: mx_of(a).scales},
            tilings=quantising.in_rows(inputs),
        ),
    )


_IN_ROWS = quantising.in_rows("x1 x2", lambda a: a.gamma.dim() < a.x1.dim())

SPECS = {
    "npu.npu_add_rms_norm_quant": OperatorSpec(
        takes(
            "x1 x2 gamma scales1 zero_points1",
            **dict.fromkeys(("beta", "scales2", "zero_points2")),
            axis=-1,
            epsilon=1e-6,
            div_mode=True,
            dst_type=None,
        ),
        (None, None, "x1"),
        Rule(
            reference=_static,
            quantised=lambda a: _two_outputs(_static, ascend.code_of(a.dst_type), a),
            tilings=_IN_ROWS,
        ),
    ),
    "npu.npu_add_rms_norm_dynamic_quant": OperatorSpec(
        takes(
            "x1 x2 gamma",
            **dict.fromkeys(("smooth_scale1", "smooth_scale2", "beta")),
            epsilon=1e-6,
            output_mask=None,
            y_dtype=None,
        ),
        (None, None, "x1", float32, float32),
        Rule(
            prepare=_with_mask,
            reference=_dynamic,
            follows_ties=True,
            quantised=lambda a: _two_outputs(_dynamic, ascend.code_of(a.y_dtype), a),
            tilings=_IN_ROWS,
        ),
    ),
    "npu.npu_rms_norm_dynamic_mx_quant": _mx_spec("x"),
    "npu.npu_add_rms_norm_dynamic_mx_quant": _mx_spec("x1 x2", "x1"),
}
