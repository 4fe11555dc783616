"""Inference's way to the experts and back: rows sorted by expert, and their weighted sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, float16, float32, int32, int64

from probe_server.replay import codes
from probe_server.replay.codes import Quantised
from probe_server.replay.npu.routing import by_features
from probe_server.replay.rule import Accumulation, OperatorSpec, Rule, always, one_result, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Tiling

_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1  # Values of `quant_mode`.
_ENDS, _COUNTS, _NUMBERED_COUNTS = range(3)  # Values of `expert_tokens_num_type`.
_BY_ROWS = 2  # From this `drop_pad_mode` on, a token's choices lie together.


def _for_older_kernel(a: Arguments) -> Arguments:
    """On a 310P torch_npu runs a kernel that always gives the experts' ends, in int32."""
    is_whole = list(a.active_expert_range or (0, a.expert_num)) == [0, a.expert_num]
    if not is_whole or a.drop_pad_mode or a.row_idx_type or a.quant_mode != _UNQUANTISED:
        raise NotJudged("torch_npu runs an older kernel on this chip, which lacks this form")
    return a.replaced(scale=None, expert_tokens_num_type=_ENDS, expert_tokens_num_flag=True)


def _with_order(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `order`, the active experts' choices once sorted, and the `rows` that they get."""
    if a.quant_mode not in (_UNQUANTISED, _STATIC, _DYNAMIC):
        raise NotJudged(f"the reference does not cover `quant_mode={a.quant_mode}`")
    if a.scale is not None and a.scale.dim() > 1 and a.quant_mode == _UNQUANTISED:
        raise NotJudged("the reference does not cover scales for blocks of a row")
    if getattr(observed[2], "dtype", None) == int32:
        a = _for_older_kernel(a)
    start, end = a.active_expert_range or (0, a.expert_num)
    experts = a.expert_idx.flatten().long() - start
    order = experts.argsort(stable=True)
    order = order[((experts >= 0) & (experts < end - start))[order]]
    experts, rows = experts[order], torch.arange(len(order))
    counts, shape = experts.bincount(minlength=end - start), [a.expert_idx.numel()]
    if a.drop_pad_mode:
        ranks, size = rows - (counts.cumsum(0) - counts)[experts], a.expert_capacity
        order, experts, rows = (x[ranks < size] for x in (order, experts, experts * size + ranks))
        shape = [a.expert_num, size]
    elif a.active_num > 0:
        shape = [min(a.active_num, *shape)]
    return a.replaced(order=order, experts=experts, rows=rows, counts=counts, shape=shape)


def _placed(a: Arguments, values: Tensor) -> Tensor:
    """Put a value for each of `order` in its row. The other rows are zero."""
    size = torch.Size(a.shape).numel()
    inside = a.rows < size
    return values.new_zeros(size, *values.shape[1:]).index_put((a.rows[inside],), values[inside])


def _tokens_and_scales(a: Arguments) -> tuple[Tensor, Tensor | None]:
    tokens = a.order // a.expert_idx.shape[-1]
    x = a.x[tokens]
    if a.quant_mode == _UNQUANTISED:
        return x, None if a.scale is None else a.scale[tokens]
    if a.quant_mode == _STATIC:
        return x * a.scale + a.offset, None
    if a.scale is not None:
        x = x * a.scale[a.experts % len(a.scale)]
    scales = (a.maxima[tokens] if "maxima" in a else x.abs().amax(-1)) / codes.INT8.largest
    return x / scales[:, None], scales


def _counted(a: Arguments) -> Tensor:
    counts: Tensor = a.counts
    if a.drop_pad_mode or a.expert_tokens_num_type == _COUNTS:
        return counts
    if a.expert_tokens_num_type == _ENDS:
        return counts.cumsum(0)
    used = counts.nonzero()[:, 0]
    pairs = torch.stack([used + (a.active_expert_range or [0])[0], counts[used]], 1)
    return torch.cat([pairs, pairs.new_zeros(a.expert_num - len(pairs), 2)])


def _expand(a: Arguments) -> tuple[Any, ...]:
    x, scales = _tokens_and_scales(a)
    sources, targets = (a.rows, a.order) if a.row_idx_type else (a.order, a.rows)
    indices = torch.full((a.expert_idx.numel(),), -1).index_put((sources,), targets)
    return (
        _placed(a, x).view(*a.shape, -1),
        indices.to(int32),
        _counted(a) if a.expert_tokens_num_flag else None,
        None if scales is None else _placed(a, scales),
    )


def _written(a: Arguments, outputs: list[Any]) -> list[Any]:
    """What lies beyond the active experts' rows is not written, unless it pads an expert's."""

    def first(x: Any, count: int) -> Any:
        return x if x is None else torch.cat([x[:count], torch.zeros_like(x[count:])])

    (x, indices, counts, scales), used = outputs, len(a.order)
    if a.drop_pad_mode:
        is_whole = scales is not None and len(scales) == a.expert_num * a.expert_capacity
        return [x, indices, counts, _placed(a, scales[a.rows]) if is_whole else scales]
    if a.expert_tokens_num_type == _NUMBERED_COUNTS:  # A pair of zeros ends the list.
        counts = first(counts, int(a.counts.count_nonzero()) + 1)
    indices = first(indices, used) if a.row_idx_type else indices
    return [first(x, used), indices, counts, first(scales, used)]


def _expanded_by_features(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """A block of a dynamic quantiser is told the `maxima` of the whole rows."""
    tilings = by_features("x")(a, observed)
    if a.quant_mode != _DYNAMIC:
        return tilings
    if a.scale is not None:
        return ()
    return [
        replace(own, shared_arguments=lambda: {"maxima": a.x.abs().amax(-1)}) for own in tilings
    ]


def _expand_by_row_numbers(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The first version. Its `active_num` counts tokens, and `row_idx` numbers their choices."""
    experts, order = a.expert_idx.flatten().sort(stable=True)
    sources = a.row_idx.flatten().long()[order]
    active = sources[: a.active_num * a.expert_idx.shape[1]]
    return a.x[active % len(a.x)], sources.argsort().to(int32), experts.to(int32)


def _ends(a: Arguments) -> Tensor:
    experts = a.sorted_expert_for_source_row
    if (experts.diff() < 0).any():
        raise NotJudged("its experts are not sorted, so no value is specified")
    return torch.searchsorted(experts, torch.arange(a.num_expert), right=True, out_int32=True)


def _finalize(a: Arguments) -> Tensor:
    choices = (a.k or 1) if a.scales is None else a.scales.shape[1]
    places, rows = a.expanded_src_to_dst_row.long(), a.expanded_permuted_rows.flatten(0, -2)
    by_rows = (a.drop_pad_mode or 0) >= _BY_ROWS
    places = places.view(-1, choices) if by_rows else places.view(choices, -1).T
    if a.bias is not None and (places < 0).any():
        raise NotJudged("the manuals disagree on whether a dropped token gets its expert's bias")
    terms: Tensor = rows[places].masked_fill(places[..., None] < 0, 0)
    if a.bias is not None:
        terms = terms + a.bias[a.export_for_source_row.long()]
    total = (terms if a.scales is None else terms * a.scales[..., None]).sum(1)
    return sum((skip for skip in (a.skip1, a.skip2) if skip is not None), total)


SPECS = {
    "npu.npu_moe_init_routing_v2": OperatorSpec(
        takes(
            "x expert_idx", scale=None, offset=None, active_num=-1, expert_capacity=-1,
            expert_num=-1, drop_pad_mode=0, expert_tokens_num_type=0, expert_tokens_num_flag=False,
            quant_mode=_UNQUANTISED, active_expert_range=(), row_idx_type=0, x_dtype=None,
        ),
        ("x", int32, int64, None),
        Rule(
            prepare=_with_order,
            reference=_expand,
            invariant=_written,
            exact=lambda a: bool(a.quant_mode == _UNQUANTISED),
            quantised=lambda a: {} if a.quant_mode == _UNQUANTISED else {0: Quantised(codes.INT8)},
            accumulation=lambda a: Accumulation(float32 if a.quant_mode == _DYNAMIC else float16),
            tilings=_expanded_by_features,
        ),
        unsupported=("x_dtype",),
    ),
    "npu.npu_moe_init_routing": OperatorSpec(
        takes("x row_idx expert_idx active_num"),
        ("x", int32, int32),
        Rule(reference=_expand_by_row_numbers, exact=always, tilings=by_features("x")),
    ),
    "npu.npu_moe_compute_expert_tokens": one_result(
        takes("sorted_expert_for_source_row num_expert"), int32, _ends, exact=always
    ),
    "npu.npu_moe_finalize_routing": one_result(
        takes(
            "expanded_permuted_rows skip1 skip2 bias scales expanded_src_to_dst_row"
            " export_for_source_row",
            drop_pad_mode=0,
            k=1,
        ),
        "expanded_permuted_rows",
        _finalize,
        tilings=by_features("expanded_permuted_rows skip1 skip2 bias"),
    ),
}  # fmt: skip
