"""The one form of a quantised product: exact numbers, their scales, and a float64 reference.

An operator's entry reads its arguments into `Factors`, one for each group. The replay's arguments
then have a list for each field of those, with a place for each group.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from probe_server.replay import codes
from probe_server.replay.codes import Code, Quantised
from probe_server.replay.rule import Accumulation, OperatorSpec, Rule, Sum
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.grid import LARGE
from probe_server.replay.tiling.plan import Axis, Tiling

# How the groups' products make the results. "heads" is one batch, whose rows come first.
Join = Literal["one", "list", "stack", "rows", "columns", "heads"]
# Reads an operator's arguments, given the outputs observed, into what `restated` returns.
Restate = Callable[[Arguments, list[Any]], Arguments]
MX_BLOCK = 32  # The scales of such blocks may come in pairs, and so with one to spare.
_MOST_PER_ELEMENT = 8
_CORNER = 64


@dataclass(frozen=True)
class Factors:
    """One product. Each scale has a value for every row or column or one for all, and likewise
    for each `block` of the terms. An offset is shaped like its factor's scale."""

    left: Tensor
    right: Tensor
    left_scale: Tensor | None = None
    right_scale: Tensor | None = None
    block: int = 1
    left_offset: Tensor | None = None  # These two are added before the scale,
    right_offset: Tensor | None = None
    right_zero: Tensor | None = None  # and this one after it.
    sum_bias: Tensor | None = None  # It is added before both scales,
    token_bias: Tensor | None = None  # this one before the left scale,
    bias: Tensor | None = None  # and this one after both.
    output_scale: Tensor | None = None
    output_offset: Tensor | None = None


_FIELDS = [field.name for field in fields(Factors)]
_BY_ROW = ("left", "left_scale", "bias")
_BY_COLUMN = [name for name in _FIELDS if name != "block" and not name.startswith("left")]


def numbers(tensor: Tensor) -> Tensor:
    """Return a tensor of one of torch's own dtypes as exact floating numbers."""
    if tensor.element_size() == 1:
        return tensor.bfloat16()
    return tensor if tensor.is_floating_point() else tensor.double()


def uncovered(what: str) -> NotJudged:
    return NotJudged(f"the reference does not cover the shape of its {what}")


def block_size(size: int, count: int, usual: int = 0) -> int:
    """Return how many of `size` positions share each of `count` scales."""
    blocks = -(-size // usual) if usual else 0
    if count != size and blocks and count in (blocks, blocks + blocks % 2 * (usual == MX_BLOCK)):
        return usual
    if not count or size % count:
        raise uncovered("scales")
    return size // count


def spread(scale: Tensor, dim: int, size: int, block: int) -> Tensor:
    """Give each of `size` positions along `dim` the scale of its block, unless there is one."""
    if scale.shape[dim] == 1:
        return scale
    return scale.repeat_interleave(block, dim).narrow(dim, 0, size)


def scaled(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor | None,
    right_scale: Tensor | None,
    blocks: Sequence[int] = (0, 0, 0),
    **others: Tensor | None,
) -> Factors:
    """Return the factors of matrices whose scales are matrices too.

    `blocks` are the usual sizes of a block of rows, of columns, and of terms, or 0 if none is.
    """
    rows, columns, terms = left.shape[-2], right.shape[-1], left.shape[-1]
    if terms != right.shape[-2]:
        raise uncovered("factors")
    counts = {1}
    if left_scale is not None:
        block = block_size(rows, left_scale.shape[-2], blocks[0])
        left_scale = spread(left_scale, -2, rows, block)
        counts.add(left_scale.shape[-1])
    if right_scale is not None:
        block = block_size(columns, right_scale.shape[-1], blocks[1])
        right_scale = spread(right_scale, -1, columns, block)
        counts.add(right_scale.shape[-2])
    sizes = {block_size(terms, count, blocks[2]) for count in counts if count > 1}
    if len(sizes) > 1:
        raise uncovered("scales")
    return Factors(left, right, left_scale, right_scale, min(sizes, default=1), **others)


def value(f: Factors) -> Tensor:
    terms = f.left.shape[-1]

    def dequantised(x: Tensor, dim: int, offset: Any, scale: Any, zero: Any = None) -> Tensor:
        x = x if offset is None else x + spread(offset, dim, terms, f.block)
        x = x if scale is None else x * spread(scale, dim, terms, f.block)
        return x if zero is None else x + spread(zero, dim, terms, f.block)

    def times(x: Tensor, scale: Tensor | None) -> Tensor:
        return x if scale is None else x * scale

    total = dequantised(f.left, -1, f.left_offset, f.left_scale) @ dequantised(
        f.right, -2, f.right_offset, f.right_scale, f.right_zero
    )
    if f.sum_bias is not None:
        total = total + times(times(f.sum_bias, f.right_scale), f.left_scale)
    if f.token_bias is not None:
        total = total + times(f.token_bias, f.left_scale)
    total = times(total if f.bias is None else total + f.bias, f.output_scale)
    return total if f.output_offset is None else total + f.output_offset


def best_fitting(readings: Sequence[Factors], observed: Any) -> Factors:
    """Return that of several right ways to read a call which a corner of its output follows."""
    first = readings[0]
    shape = first.left.shape[-2], first.right.shape[-1]
    if len(readings) == 1 or not torch.is_tensor(observed) or observed.shape[-2:] != shape:
        return first

    def miss(factors: Factors) -> float:
        corner: dict[str, Any] = {}
        for name, tensor in vars(factors).items():
            if torch.is_tensor(tensor):
                tensor = tensor[..., :_CORNER, :] if name in _BY_ROW else tensor
                corner[name] = (tensor[..., :_CORNER] if name in _BY_COLUMN else tensor).double()
        gap = value(replace(factors, **corner)) - observed[..., :_CORNER, :_CORNER].double()
        return float(gap.nan_to_num(0, 0, 0).norm())

    return min(readings, key=miss)


def restated(
    groups: Sequence[Factors],
    output: torch.dtype | Code,
    names: Mapping[str, str],
    join: Join = "one",
    extent: int = 0,
    packed: Mapping[str, tuple[int, Code]] | None = None,
    accumulation: Accumulation | None = None,
) -> Arguments:
    """Return a replay's arguments.

    `names` are the operator's own for the fields, and `packed` says along which dimension a factor
    was packed. `extent` is the result's size where groups are joined, which they may not fill.
    """
    code = output if isinstance(output, Code) else codes.of_dtype(output)
    dtype = output.dtype if isinstance(output, Code) else output
    if accumulation is None:
        # A kernel may round the product to its output's dtype before it adds a bias.
        has_bias = groups[0].bias is not None and not code and dtype.is_floating_point
        accumulation = rounding(dtype, 0.25) if has_bias else rounding(torch.float32, 1)
    lists = {name: [getattr(group, name) for group in groups] for name in _FIELDS}
    about = {"names": names, "packed": packed or {}, "accumulation": accumulation}
    return Arguments(**lists, **about, dtype=dtype, code=code, join=join, extent=extent)


def terms_of(a: Arguments) -> int:
    return int(max(left.shape[-1] for left in a.left)) + 1


def rounding(dtype: torch.dtype, times: float) -> Accumulation:
    """Each term may be rounded to `dtype` so many times. The sum is kept in float32 or better."""
    return Accumulation(dtype, Sum(terms_of, "matmul", times), {"matmul_fp32": "ieee"})


def is_restated(a: Arguments) -> bool:
    return "join" in a


def products(a: Arguments) -> list[Tensor]:
    return [value(Factors(*group)) for group in zip(*a.only(_FIELDS).values(), strict=True)]


def joined(a: Arguments, parts: list[Tensor], dim: int = -2, filling: float = 0) -> Tensor:
    """Put the groups' parts end to end, and fill what lies beyond them."""
    shape = list(parts[0].shape)
    shape[dim] = a.extent - sum(part.shape[dim] for part in parts)
    return torch.cat([*parts, parts[0].new_full(shape, filling)], dim)


def reference(a: Arguments) -> Any:
    parts = products(a)
    if a.dtype == torch.int32:
        parts = [part.long().int() for part in parts]
    if a.join in ("rows", "columns"):
        return joined(a, parts, -2 if a.join == "rows" else -1)
    if a.join == "stack":
        return torch.stack(parts)
    return parts if a.join == "list" else parts[0].movedim(0, 1) if a.join == "heads" else parts[0]


def within_groups(a: Arguments, outputs: list[Any]) -> list[Any]:
    """What lies beyond the last group, and the product of a group with no terms, may be unset."""
    if a.join == "stack":
        unset = [not x.shape[-1] and bias is None for x, bias in zip(a.left, a.bias, strict=True)]
        return [outputs[0].masked_fill(torch.tensor(unset)[:, None, None], 0)]
    if a.join not in ("rows", "columns"):
        return outputs
    dim, factors = (-2, a.left) if a.join == "rows" else (-1, a.right)
    beyond = torch.arange(sum(factor.shape[dim] for factor in factors), a.extent)
    return [outputs[0].index_fill(dim, beyond, 0)]


def quantised(a: Arguments) -> dict[int, Quantised]:
    count = len(a.left) if a.join == "list" else 1
    return dict.fromkeys(range(count), Quantised(a.code)) if a.code else {}


def prepare(restate: Restate, a: Arguments, observed: list[Any]) -> Arguments:
    """The blocks of a large call are restated already."""
    return a if is_restated(a) else restate(a, observed)


def tilings(restate: Restate, a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    held = sum(t.numel() for t in (*a.tensors(), *observed) if t is not None)
    if held * _MOST_PER_ELEMENT <= LARGE or (whole := restate(a, observed)).join == "list":
        return ()
    first = 0 if whole.join == "heads" else -2
    rows = Axis(whole.left[0].shape[-2], dict.fromkeys(_BY_ROW, -2), {0: first})
    columns = Axis(whole.right[0].shape[-1], dict.fromkeys(_BY_COLUMN, -1), {0: -1})
    split = {"rows": [(columns, "right")], "columns": [(rows, "left")]}
    axes = split.get(whole.join, [(rows, "left"), (columns, "right")])
    sizes = [sum(f.numel() for f in whole[name]) // max(axis.size, 1) for axis, name in axes]
    return [
        Tiling(
            [axis for axis, _ in axes],
            inner=lambda extents: sum(n * size for n, size in zip(extents, sizes, strict=True)),
            share=1 / 2,
            shared_arguments=lambda: {**dict.fromkeys(a), **whole},
        )
    ]


def spec(
    parameters: Mapping[str, Any],
    restate: Restate,
    unsupported: tuple[str, ...] = (),
    grouped: bool = False,
) -> OperatorSpec:
    """Return the entry for an operator whose one result is a quantised product."""
    rule = Rule(
        prepare=partial(prepare, restate),
        reference=reference,
        invariant=within_groups if grouped else None,
        quantised=quantised,
        accumulation=lambda a: a.accumulation,
        tilings=partial(tilings, restate),
    )
    return OperatorSpec(parameters, (lambda a: a.dtype,), rule, unsupported)
