"""Ascend's grouped products of quantised matrices, as CANN's aclnnGroupedMatmulV5 states them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import codes
from probe_server.replay.npu import group_lists, quantised_products
from probe_server.replay.npu.group_lists import Group
from probe_server.replay.npu.quantised_products import THROUGH_FLOAT16, row
from probe_server.replay.rule import takes
from probe_server.replay.scaled import ascend, product
from probe_server.replay.scaled.product import Factors
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_NAMES = {"left": "x", "right": "weight", "left_scale": "per_token_scale", "right_scale": "scale"}
_DEQUANTISING = {"right_scale": "antiquant_scale", "right_offset": "antiquant_offset"}
_TILED_DIMENSIONS = 5


def is_quantised(a: Arguments) -> bool:
    if product.is_restated(a):
        return True
    narrow = any(t.element_size() == 1 or not t.is_floating_point() for t in (*a.x, *a.weight))
    return bool(narrow or a.scale or a.antiquant_scale or a.per_token_scale)


def _untiled(weight: Tensor) -> Tensor:
    """FRACTAL_NZ may be spelled out: [groups, column tiles, row tiles, a tile's rows, columns]."""
    if weight.dim() != _TILED_DIMENSIONS:
        return weight
    return weight.flatten(2, 3).transpose(1, 2).flatten(2)


def by_rows(
    a: Arguments, groups: list[Group] | None, output: Any, names: dict[str, str] | None = None
) -> Arguments:
    """Restate a product whose groups are rows of the one `x`, or with None each a whole `x`."""
    weights = [_untiled(weight) for weight in a.weight]
    stacked = len(weights) == 1 and weights[0].dim() == 3
    first, second = ascend.code_in(a.x[0], a.x_dtype), ascend.code_in(weights[0], a.weight_dtype)
    terms = a.x[0].shape[-1] * (first.per_element if first else 1)
    dim = ascend.packed_along(weights[0], second, terms)
    is_split = first is codes.INT8 and second is not None and second.bits == 4

    def factors(number: int, x: Tensor, tokens: Tensor | None) -> Factors:
        weight, scale, bias, weight_scale, weight_offset = (
            None if not given else given[0][number] if stacked else given[number]
            for given in (weights, a.scale, a.bias, a.antiquant_scale, a.antiquant_offset)
        )
        assert weight is not None
        x, weight = ascend.unpacked(x, first), ascend.unpacked(weight, second, dim)
        if weight_scale is not None and tokens is None:
            found = quantised_products.dequantising(x, weight, weight_scale, weight_offset)
            return replace(found, bias=row(bias))
        scale = weight_scale if scale is None else scale
        scales = (None, None) if output == torch.int32 else (tokens, scale)
        left_scale, right_scale = ascend.left_scale(scales[0]), ascend.right_scale(scales[1])
        found = product.scaled(x, weight, left_scale, right_scale, ascend.blocks(None, *scales))
        if is_split:
            return quantised_products.in_halves(found, bias)
        return quantised_products.with_bias(found, bias)

    joins = a.split_item in (2, 3)
    if groups is None:
        tokens = a.per_token_scale or [None] * len(a.x)
        found = [factors(number, x, tokens[number]) for number, x in enumerate(a.x)]
    else:
        found = [
            factors(number, a.x[0][start:end], _of_tokens(a, number, start, end))
            for number, start, end in (group_lists.filled(groups) if joins else groups)
        ]
    accumulation = None
    if a.antiquant_scale and not a.per_token_scale:
        accumulation = quantised_products.weight_only(a.x[0])
    elif is_split or (a.per_token_scale and a.scale and ascend.has_parameters(a.scale[0])):
        accumulation = THROUGH_FLOAT16
    return product.restated(
        found,
        output,
        {**_NAMES, **(_DEQUANTISING if a.antiquant_scale else {}), **(names or {})},
        "rows" if joins else "list",
        sum(len(x) for x in a.x),
        ascend.packing(left=(-1, first), right=(dim, second)),
        accumulation,
    )


def _of_tokens(a: Arguments, number: int, start: int, end: int) -> Tensor | None:
    """Return a group's part of the scales of `x`, which are one for each row or for each group."""
    if not a.per_token_scale:
        return None
    scale: Tensor = a.per_token_scale[0]
    return scale[start:end] if len(scale) == len(a.x[0]) else scale[number].reshape(1)


def _by_terms(a: Arguments, groups: list[Group], bias: Tensor | None = None) -> list[Factors]:
    """Each group has scales of its own. Those of blocks begin at a place that its start tells."""
    x, weight = a.x[0], a.weight[0]
    first, second = ascend.code_in(x, a.x_dtype), ascend.code_in(weight, a.weight_dtype)
    if weight.dim() != 2 or not a.scale or ascend.packing(left=(0, first), right=(0, second)):
        raise NotJudged("the reference covers groups along K only for one 8-bit weight with scales")
    left, right = a.per_token_scale[0] if a.per_token_scale else None, a.scale[0]
    in_blocks = ascend.is_mx(right) or len(right) != len(groups)
    span = 2 * product.MX_BLOCK if ascend.is_mx(right) else ascend.BLOCK

    def factors(number: int, start: int, end: int) -> Factors:
        scales = None if left is None else left[number], right[number]
        if in_blocks and left is not None:
            own = slice(start // span + number, start // span + number - (start - end) // span)
            scales = left[:, own], right[own]
        scales = scales if end > start else (None, None)
        return product.scaled(
            ascend.unpacked(x[:, start:end], first),
            ascend.unpacked(weight[start:end], second),
            ascend.left_scale(scales[0]),
            ascend.right_scale(scales[1]),
            ascend.blocks(None, *scales),
            bias=None if bias is None else bias[number],
        )

    return [factors(*group) for group in groups]


def restated(a: Arguments, along_terms: bool) -> Arguments:
    """Restate `npu_grouped_matmul`, whose arguments have its `groups`."""
    output = ascend.output_of(a.output_dtype, a.x[0].dtype)
    if not along_terms:
        return by_rows(a, a.groups, output)
    if a.bias or a.split_item not in (2, 3):
        raise NotJudged("the reference covers quantised groups along K in one result with no bias")
    return product.restated(_by_terms(a, a.groups), output, _NAMES, "stack")


def _accumulating(a: Arguments, observed: list[Any]) -> Arguments:
    groups = group_lists.groups(a.group_list.tolist(), a.group_list_type, a.x1.shape[-1])
    lists = Arguments(x=[a.x1], weight=[a.x2], x_dtype=a.x1_dtype, weight_dtype=a.x2_dtype)
    lists.update(scale=[a.x2_scale], per_token_scale=None if a.x1_scale is None else [a.x1_scale])
    names = {**quantised_products.NAMES, "bias": "self"}
    return product.restated(_by_terms(lists, groups, a.self), a.self.dtype, names, "stack")


SPECS = {
    "npu.npu_add_quant_gmm_": product.spec(
        takes(
            "self x1 x2 x2_scale group_list",
            x1_scale=None,
            group_list_type=0,
            **dict.fromkeys(("group_sizes", "x1_dtype", "x2_dtype")),
            **dict.fromkeys(("x1_scale_dtype", "x2_scale_dtype")),
        ),
        _accumulating,
    ),
}
