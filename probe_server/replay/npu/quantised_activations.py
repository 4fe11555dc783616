"""Kernels that quantise what they have just computed: a SwiGLU, or a Kronecker transform."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay import codes
from probe_server.replay.codes import Quantised
from probe_server.replay.npu import group_lists, quantised_groups
from probe_server.replay.npu.activations import swish
from probe_server.replay.npu.quantised_products import THROUGH_FLOAT16
from probe_server.replay.npu.quantisers import by_group
from probe_server.replay.rule import Accumulation, OperatorSpec, Rule, takes
from probe_server.replay.scaled import ascend, product, quantising
from probe_server.replay.scaled.product import MX_BLOCK
from probe_server.replay.scaled.quantising import Mx, with_returned
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_PLAIN, _INTERLEAVED, _CLAMPED = range(3)  # Values of `swiglu_mode`.
_ROUNDINGS = ("rint", "round", "floor", "ceil", "trunc")
_BY_TOKEN, _MX = 0, 2  # Values of a grouped product's `quant_mode`.


def _activated(a: Arguments, x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)[:: 1 if a.activate_left else -1]
    if a.swiglu_mode == _PLAIN:
        return swish(gate) * linear
    if a.swiglu_mode == _INTERLEAVED:
        gate, linear = x[..., ::2], x[..., 1::2]
    gate, linear = gate.clamp(max=a.clamp_limit), linear.clamp(-a.clamp_limit, a.clamp_limit)
    return torch.mul(gate * (gate * a.glu_alpha).sigmoid(), linear + a.glu_bias)


def _dequantised_swiglu(a: Arguments) -> tuple[Tensor, Tensor | None]:
    x = a.x.flatten(0, -2)
    sizes = torch.tensor([len(x)]) if a.group_index is None else a.group_index

    def by_row(values: Tensor) -> Tensor:
        return by_group(values.reshape(len(sizes), -1), sizes, len(x))

    if not x.is_floating_point():
        x = x.to(torch.get_default_dtype())
        x = x if a.bias is None or a.bias.is_floating_point() else x + a.bias
        x = x if a.weight_scale is None else x * by_row(a.weight_scale)
        x = x if a.activation_scale is None else x * a.activation_scale.reshape(-1, 1)
        x = x + a.bias if a.bias is not None and a.bias.is_floating_point() else x
    y = _activated(a, x) * by_row(x.new_ones(len(sizes)))
    shape = *a.x.shape[:-1], -1
    if a.quant_mode:
        y = y if a.quant_scale is None else y * by_row(a.quant_scale)
        return quantising.by_rows(a, y.view(shape), ascend.code_of(a.dst_type).largest)
    y = y if a.quant_scale is None else y / by_row(a.quant_scale)
    return (y if a.quant_offset is None else y + by_row(a.quant_offset)).view(shape), None


def _with_rows(a: Arguments, observed: list[Any]) -> Arguments:
    if a.swiglu_mode not in (_PLAIN, _INTERLEAVED, _CLAMPED):
        raise NotJudged("the reference does not know its `swiglu_mode`")
    if a.activate_dim not in (None, -1, a.x.dim() - 1):
        raise NotJudged("the reference covers only an activation along the last dimension")
    if a.group_index is not None and (a.bias is not None or a.group_index.dim() != 1):
        raise NotJudged("the reference covers groups only as a list of sizes, and with no bias")
    if a.x.is_floating_point() and a.weight_scale is not None:
        raise NotJudged("the manual does not say whether it applies `weight_scale` to floats")
    rows = a.x.shape[:-1].numel() if a.group_index is None else int(a.group_index.sum())
    return with_returned(1)(a, observed).replaced(rows=rows)


def _within_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    """The scales of rows beyond the last group are left unset. MX's are NaN in the reference."""
    values, scales, *others = outputs
    if scales is not None and not a.get("mx"):
        unset = torch.arange(scales.numel()).view(scales.shape) >= a.rows
        scales = scales.masked_fill(unset, 0)
    return [values, scales, *others]


def _with_products(a: Arguments, observed: list[Any]) -> Arguments:
    """Restate the grouped product, and add what the steps after it need."""
    if a.quant_mode not in (None, _BY_TOKEN, _MX):
        raise NotJudged("the reference does not know its `quant_mode`")
    groups = group_lists.groups(a.group_list.tolist(), a.group_list_type, len(a.x))
    lists = a.replaced(x=[a.x], scale=a.weight_scale, per_token_scale=[a.x_scale], split_item=2)
    lists.update(bias=a.weight_assist_matrix, antiquant_scale=None, antiquant_offset=None)
    names = {"left_scale": "x_scale", "right_scale": "weight_scale"}
    found = quantised_groups.by_rows(lists, groups, float32, names)
    code, smooth = ascend.code_of(a.quant_dtype), a.smooth_scale
    mx = Mx(code) if a.quant_mode == _MX else None
    working = ascend.output_of(a.dequant_dtype or None, float32)
    if mx or not isinstance(working, torch.dtype):  # It quantises the activation from bfloat16.
        working = torch.bfloat16
    elif found.accumulation is THROUGH_FLOAT16:
        working = torch.float16
    return with_returned(1)(found, observed).replaced(
        smooth_scale=[
            None if smooth is None else smooth[n] for n, *_ in group_lists.filled(groups)
        ],
        forms={0: mx.values, 1: mx.scales} if mx else {0: Quantised(code)},
        mx=mx,
        rows=groups[-1][2],
        accumulation=Accumulation(working),
    )


def _grouped_swiglu(a: Arguments) -> tuple[Tensor, Tensor]:
    parts = []
    for total, smooth in zip(product.products(a), a.smooth_scale, strict=True):
        gate, linear = total.chunk(2, -1)
        parts.append(swish(gate) * linear if smooth is None else swish(gate) * linear * smooth)
    y = product.joined(a, parts, filling=torch.nan)
    mx: Mx | None = a.mx
    if mx:
        return mx.along(a, y, quantising.block_maxima(y, -1, MX_BLOCK), -1, MX_BLOCK)
    return quantising.by_rows(a, y, a.forms[0].code.largest)


_V2_OPTIONS = takes(
    "",
    **dict.fromkeys(("smooth_scale", "weight_assist_matrix", "bias")),
    dequant_mode=0,
    dequant_dtype=6,
    quant_mode=0,
    quant_dtype=1,
    group_list_type=0,
    **dict.fromkeys(("tuning_config", "x_dtype", "weight_dtype")),
    **dict.fromkeys(("weight_scale_dtype", "x_scale_dtype")),
)


def _as_v2(a: Arguments, observed: list[Any]) -> Arguments:
    """The first version's `bias` is what the second calls `weight_assist_matrix`."""
    lists = {"weight": [a.weight], "weight_scale": [a.weight_scale]}
    assist = None if a.bias is None else [a.bias]
    return _with_products(
        a.replaced(**{**_V2_OPTIONS, **lists, "weight_assist_matrix": assist}), observed
    )


def _grouped_rule(prepare: Callable[..., Arguments], reference: Callable[..., Any]) -> Rule:
    return Rule(
        prepare=prepare,
        reference=reference,
        follows_ties=True,
        invariant=_within_rows,
        quantised=lambda a: a.forms,
        accumulation=lambda a: a.accumulation,
    )


def _kronecker_mx(a: Arguments) -> Mx | None:
    if a.dst_dtype in (None, *ascend.INT32) or ascend.code_of(a.dst_dtype) is codes.INT4:
        return None
    return Mx(ascend.code_of(a.dst_dtype), 2 if a.dst_type_max else 0, a.dst_type_max)


def _kronecker(a: Arguments) -> tuple[Tensor, Tensor]:
    """The scale is as in the manual and the kernel. op-plugin's test divides by `clip_ratio`."""
    y = (a.kronecker_p1 @ (a.x @ a.kronecker_p2)).flatten(1)
    if mx := _kronecker_mx(a):
        return mx.along(a, y, quantising.block_maxima(y, -1, MX_BLOCK), -1, MX_BLOCK)
    values, scales = quantising.by_rows(a, y, codes.INT4.largest / (a.clip_ratio or 1))
    return values.view_as(a.x), scales


def _kronecker_outputs(a: Arguments) -> dict[int, Quantised]:
    mx = _kronecker_mx(a)
    return {0: mx.values, 1: mx.scales} if mx else {0: Quantised(codes.INT4)}


SPECS = {
    "npu.npu_dequant_swiglu_quant": OperatorSpec(
        takes(
            "x",
            **dict.fromkeys(("weight_scale", "activation_scale", "bias", "quant_scale")),
            **dict.fromkeys(("quant_offset", "group_index")),
            activate_left=False,
            quant_mode=0,
            **dict.fromkeys(("dst_type", "round_mode", "activate_dim")),
            swiglu_mode=_PLAIN,
            clamp_limit=7.0,
            glu_alpha=1.702,
            glu_bias=1.0,
        ),
        (None, float32),
        Rule(
            prepare=_with_rows,
            reference=_dequantised_swiglu,
            follows_ties=True,
            invariant=_within_rows,
            quantised=lambda a: {
                0: Quantised(ascend.code_of(a.dst_type), _ROUNDINGS[a.round_mode or 0])
            },
        ),
        working_dtype=float32,
    ),
    "npu.npu_grouped_matmul_swiglu_quant": OperatorSpec(
        takes("x weight group_list weight_scale x_scale", bias=None, offset=None),
        (None, float32, None),
        _grouped_rule(_as_v2, lambda a: (*_grouped_swiglu(a), None)),
        unsupported=("offset",),
        scratch=ascend.splits_in_place("x", "weight"),
    ),
    "npu.npu_grouped_matmul_swiglu_quant_v2": OperatorSpec(
        takes("x weight weight_scale x_scale group_list", **_V2_OPTIONS),
        (None, float32),
        _grouped_rule(_with_products, _grouped_swiglu),
        unsupported=("bias",),
        scratch=ascend.splits_in_place("x", "weight"),
    ),
    "npu.npu_kronecker_quant": OperatorSpec(
        takes("x kronecker_p1 kronecker_p2", clip_ratio=None, dst_dtype=None, dst_type_max=None),
        (None, float32),
        Rule(
            prepare=with_returned(1),
            reference=_kronecker,
            follows_ties=True,
            quantised=_kronecker_outputs,
            tilings=quantising.in_rows("x"),
        ),
    ),
}
