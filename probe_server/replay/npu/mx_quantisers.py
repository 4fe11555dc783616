"""Ascend's MX quantisers, in which a block of numbers shares a scale that is a power of two."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.codes import Quantised
from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.scaled import ascend, product, quantising
from probe_server.replay.scaled.product import MX_BLOCK
from probe_server.replay.scaled.quantising import Mx, block_maxima
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling, Tilings


def mx_of(a: Arguments) -> Mx:
    return Mx(ascend.code_of(a.dst_type), a.scale_alg, a.get("dst_type_max"), a.round_mode)


def _along_axis(a: Arguments) -> tuple[Tensor, Tensor]:
    maxima = block_maxima(a.input, a.axis, a.block_size)
    if a.scale_alg == 1 and a.max_low_bound:
        maxima = maxima.clamp(min=a.max_low_bound)
    return mx_of(a).along(a, a.input, maxima, a.axis, a.block_size)


def _along_both_axes(a: Arguments) -> tuple[Tensor, ...]:
    rows, columns = (
        mx_of(a).along(a, a.input, block_maxima(a.input, dim, MX_BLOCK), dim, MX_BLOCK, place)
        for place, dim in enumerate((-1, -2))
    )
    return *rows, *columns


def _by_squares(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The scale of a square is given twice: for each of its rows, and for each of its columns."""
    x, mx = a.input, mx_of(a)
    maxima = block_maxima(block_maxima(x, -1, MX_BLOCK), -2, MX_BLOCK)

    def repeated(dim: int) -> Tensor:
        return maxima.repeat_interleave(MX_BLOCK, dim).narrow(dim, 0, x.shape[dim])

    values, by_row = mx.along(a, x, repeated(-2), -1, MX_BLOCK)
    return values, by_row, quantising.paired(mx.unrounded(repeated(-1)), x.dim() - 2)


def _by_groups(a: Arguments) -> tuple[Tensor, Tensor]:
    """Each group of rows begins a block. Its scales begin at a pair of their own."""
    x, mx, block, ends = a.x, mx_of(a), a.blocksize, a.group_index.tolist()
    spans = list(pairwise([0, *ends]))
    if not all(start <= end <= len(x) for start, end in spans):
        raise NotJudged("its groups do not fit its rows, so no value is specified")
    firsts = [2 * (start // (2 * block) + number) for number, (start, _) in enumerate(spans)]
    scales = x.new_full((2 * (len(x) // (2 * block) + len(ends)), x.shape[1]), torch.nan)
    for first, (start, end) in zip(firsts, spans, strict=True):
        if end > start:
            maxima = block_maxima(x[start:end], 0, block)
            scales[first : first + len(maxima)] = mx.unrounded(maxima)
    scales, values = quantising.paired(scales, 0), torch.full_like(x, torch.nan)
    used = mx.rounded(a, 0, scales).mT.flatten(0, 1)
    for first, (start, end) in zip(firsts, spans, strict=True):
        own = used[first : first - (start - end) // block]
        values[start:end] = x[start:end] / product.spread(own, 0, end - start, block)
    return values, scales


def _in_columns(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """Two columns may share a byte."""
    pairs, odd = divmod(a.x.shape[1], 2)
    return () if odd else [Tiling([Axis(pairs, {"x": 1}, {0: 1, 1: 1}, grouped=True)])]


def _spec(
    parameters: Mapping[str, Any],
    reference: Callable[[Arguments], Any],
    scales: tuple[int, ...],
    tilings: Tilings | None = None,
) -> OperatorSpec:
    """`scales` are the positions of those results. The last result is one of them."""

    def quantised(a: Arguments) -> dict[int, Quantised]:
        mx = mx_of(a)
        return {at: mx.scales if at in scales else mx.values for at in range(scales[-1] + 1)}

    rule = Rule(
        prepare=quantising.with_returned(*scales),
        reference=reference,
        follows_ties=True,
        quantised=quantised,
        tilings=tilings,
    )
    return OperatorSpec(parameters, (None,) * (scales[-1] + 1), rule, working_dtype=torch.float32)


_OF_MATRICES = takes("input", round_mode="rint", dst_type=296, scale_alg=0, dst_type_max=0.0)
_IN_PAIRS_OF_BLOCKS = quantising.in_rows(
    "input", lambda a: 1 if a.input.dim() > 2 else 2 * MX_BLOCK
)

SPECS = {
    "npu.npu_dynamic_mx_quant": _spec(
        takes(
            "input",
            axis=-1,
            round_mode="rint",
            dst_type=296,
            block_size=MX_BLOCK,
            scale_alg=0,
            dst_type_max=0.0,
            max_low_bound=0.0,
        ),
        _along_axis,
        (1,),
        quantising.in_rows("input", lambda a: 1 if a.axis % a.input.dim() else 2 * a.block_size),
    ),
    "npu.npu_dynamic_mx_quant_with_dual_axis": _spec(
        _OF_MATRICES, _along_both_axes, (1, 3), _IN_PAIRS_OF_BLOCKS
    ),
    "npu.npu_dynamic_block_mx_quant": _spec(_OF_MATRICES, _by_squares, (1, 2), _IN_PAIRS_OF_BLOCKS),
    "npu.npu_grouped_dynamic_mx_quant": _spec(
        takes(
            "x group_index",
            round_mode="rint",
            dst_type=23,
            blocksize=MX_BLOCK,
            scale_alg=0,
            dst_type_max=0.0,
        ),
        _by_groups,
        (1,),
        _in_columns,
    ),
}
