"""PyTorch's quantised products, which the server's own kernels cannot run in float64.

They are bound by the job's schema. What a scale or a packed weight means depends on the job's
device, so `replays` adds `device` and `cpu_capability` to the arguments.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from probe_proto.call import Call
from probe_server.replay import codes, non_aten
from probe_server.replay.replay import Replay
from probe_server.replay.rule import Accumulation, OperatorSpec, Sum, always, one_result, takes
from probe_server.replay.scaled import ascend, int4_layouts, product
from probe_server.replay.scaled.product import MX_BLOCK, Factors, numbers
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_RECIPES = range(6)  # Values of `ScalingType`. The shapes of the scales tell the others apart.
_1X128, _128X128 = _RECIPES[4:]
_SWIZZLES = {0, 1}  # Values of `SwizzleType`: none, and NVIDIA's.
_NAMES = {"left": "self", "right": "mat2", "left_scale": "scale_a", "right_scale": "scale_b"}
_INT4_MIDDLE = 8
_TERMS_IN_STEP = 32


def replays(call: Call, spec: OperatorSpec) -> Iterator[Replay]:
    device = call.inputs[0].device.partition(":")[0] if call.inputs else ""
    job = {"device": device, "cpu_capability": call.precision.get("cpu_capability", "")}
    for replay in non_aten.replays(call, spec):
        yield replace(replay, arguments=replay.arguments.replaced(**job))


def _accumulation(a: Arguments) -> Accumulation | None:
    """NVIDIA's units for 8-bit floats keep 14 bits of a sum, and add 32 terms in a step.

    After four steps the sum moves to float32, unless `use_fast_accum` keeps it there.
    """
    if a.device != "cuda":
        return None
    steps = max(a.self.shape[-1] // _TERMS_IN_STEP, 4) if a.use_fast_accum else 4
    return Accumulation(
        torch.float16, Sum(lambda a: steps, "matmul"), {"float16_accumulation": "true"}
    )


def _factor(x: Tensor, dim: int) -> Tensor:
    return codes.E2M1.decode(x, dim) if x.dtype == torch.uint8 else numbers(x)


def _packing(a: Arguments) -> dict[str, Any]:
    factors = ("left", -1, a.self), ("right", -2, a.mat2)
    return {name: (dim, codes.E2M1) for name, dim, x in factors if x.dtype == torch.uint8}


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple


def _block_scales(scale: Tensor, rows: int, count: int, swizzled: bool) -> Tensor:
    """Return [rows, count]. NVIDIA's order has tiles of 128 by 4, each as 32 by 4 by 4."""
    values, padded = numbers(scale).flatten(), (_padded(rows, 128), _padded(count, 4))
    if not swizzled and len(values) == rows * count:
        return values.view(rows, count)
    if len(values) != padded[0] * padded[1]:
        raise product.uncovered("scales")
    if swizzled:
        values = values.view(-1, padded[1] // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return values.reshape(padded)[:rows, :count]


def _scaled(
    a: Arguments, left: Tensor, right: Tensor, scales: list[Tensor], swizzled: bool
) -> Factors:
    """The scales are those of blocks of 16 or 32 if they have 8 bits, and else matrices."""
    if not ascend.is_mx(scales[0]) or (a.device == "npu" and scales[0].dim() == 3):
        matrices = ascend.left_scale(scales[0]), ascend.right_scale(scales[1])
        return product.scaled(left, right, *matrices, ascend.blocks(None, *scales))
    block = 16 if scales[0].dtype == torch.float8_e4m3fn else MX_BLOCK
    count = -(-len(right) // block)
    first = _block_scales(scales[0], len(left), count, swizzled)
    second = _block_scales(scales[1], right.shape[1], count, swizzled)
    return product.scaled(left, right, first, second.T, (0, 0, block))


def _restated(a: Arguments, readings: list[Factors], observed: list[Any]) -> Arguments:
    bias = None if a.bias is None else a.bias.reshape(1, -1)
    factors = product.best_fitting([replace(each, bias=bias) for each in readings], observed[0])
    factors = ascend.as_multiplied(factors, observed[0]) if a.device == "npu" else factors
    dtype = a.self.dtype if a.out_dtype is None else a.out_dtype
    if a.out_dtype is None and a.device != "cpu":
        dtype = getattr(observed[0], "dtype", dtype)  # Each backend has its own default.
    return product.restated(
        [factors], dtype, _NAMES, packed=_packing(a), accumulation=_accumulation(a)
    )


def _scaled_mm(a: Arguments, observed: list[Any]) -> Arguments:
    scales = [torch.ones(()) if scale is None else scale for scale in (a.scale_a, a.scale_b)]
    left, right = _factor(a.self, -1), _factor(a.mat2, -2)
    output_scale = None
    if a.scale_result is not None and getattr(observed[0], "itemsize", 0) == 1:
        # NVIDIA's kernel multiplies by it, and the CPU's divides.
        output_scale = a.scale_result.double().reshape(1, 1) ** (-1 if a.device == "cpu" else 1)
    # ROCm's GPUs are called "cuda" too, and take the scales of blocks in plain order.
    orders = (True, False) if a.device == "cuda" and ascend.is_mx(scales[0]) else (False,)
    readings = [
        replace(_scaled(a, left, right, scales, swizzled), output_scale=output_scale)
        for swizzled in orders
    ]
    return _restated(a, readings, observed)


def _as_matrices(a: Arguments, terms: int) -> list[Tensor]:
    """Return the first scales of a `_v2` call, shaped as the first version takes them."""
    first, second = a.scale_a[0], a.scale_b[0]
    if a.device == "npu" or a.recipe_a[0] not in (_1X128, _128X128):
        return [first, second]
    count = -(-terms // ascend.BLOCK)
    first = first[:count].T if a.recipe_a[0] == _128X128 else first
    return [first, second[:count] if a.recipe_b[0] == _128X128 else second.T]


def _require_plain_product(a: Arguments) -> None:
    if [dim % 2 for dim in a.contraction_dim] not in ([], [1, 0]):
        raise NotJudged("the reference does not cover its argument `contraction_dim`")
    if not {*a.swizzle_a, *a.swizzle_b} <= _SWIZZLES:
        raise NotJudged("the reference does not know the order of its scales")
    if not {*a.recipe_a, *a.recipe_b} <= set(_RECIPES):
        raise NotJudged("the reference does not know its recipe for scales")


def _scaled_mm_v2(a: Arguments, observed: list[Any]) -> Arguments:
    _require_plain_product(a)
    left, right = _factor(a.self, -1), _factor(a.mat2, -2)
    factors = _scaled(a, left, right, _as_matrices(a, len(right)), swizzled=any(a.swizzle_a))
    for whole in (*a.scale_a[1:], *a.scale_b[1:]):  # NVFP4's second level.
        assert factors.left_scale is not None
        factors = replace(factors, left_scale=factors.left_scale.double() * whole.reshape(1, 1))
    return _restated(a, [factors], observed)


def _groups(a: Arguments) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
    """Yield each group's factors and their scales.

    The offsets cut whichever factors have no dimension for the groups. Each group's scales follow
    the last one's, and those of blocks are padded and swizzled group by group.
    """
    left, right, rest = a.self, a.mat2, [a.scale_a.flatten(), a.scale_b.flatten()]
    ends = [0] * len(left) if a.offs is None else a.offs.tolist()
    for number, (start, end) in enumerate(pairwise([0, *ends])):
        if left.dim() == right.dim() == 2:
            first, second = left[:, start:end], right[start:end]
        else:
            first = left[start:end] if left.dim() == 2 else left[number]
            second = right[:, start:end] if right.dim() == 2 else right[number]
        counts = [len(first), second.shape[1]]
        if ascend.is_mx(a.scale_a):
            counts = [_padded(n, 128) * _padded(-(-len(second) // MX_BLOCK), 4) for n in counts]
        yield first, second, [scale[:n] for scale, n in zip(rest, counts, strict=True)]
        rest = [scale[n:] for scale, n in zip(rest, counts, strict=True)]


def _scaled_grouped_mm(a: Arguments, observed: list[Any]) -> Arguments:
    left, right = a.self, a.mat2
    if left.dtype == torch.uint8 or (ascend.is_mx(a.scale_a) and a.device != "cuda"):
        raise NotJudged("the reference covers grouped scales of blocks only for MXFP8 on CUDA")
    found = [
        _scaled(a, numbers(first), numbers(second), scales, swizzled=True)
        if first.numel() and second.numel()
        else Factors(numbers(first), numbers(second))
        for first, second, scales in _groups(a)
    ]
    join: product.Join = "rows" if left.dim() == 2 else "columns"
    return product.restated(
        found,
        a.out_dtype or torch.bfloat16,
        _NAMES,
        "stack" if left.dim() == right.dim() else join,
        left.shape[-2] if join == "rows" else right.shape[-1],
        accumulation=_accumulation(a),
    )


def _scaled_grouped_mm_v2(a: Arguments, observed: list[Any]) -> Arguments:
    _require_plain_product(a)
    return _scaled_grouped_mm(a.replaced(scale_a=a.scale_a[0], scale_b=a.scale_b[0]), observed)


def _int_mm(a: Arguments, observed: list[Any]) -> Arguments:
    return product.restated([Factors(numbers(a.self), numbers(a.mat2))], torch.int32, _NAMES)


def _int8_weights(a: Arguments, observed: list[Any]) -> Arguments:
    factors = Factors(a.self, numbers(a.mat2).T, right_scale=a.scales.reshape(1, -1))
    names = {"right": "mat2", "right_scale": "scales"}
    accumulation = product.rounding(a.self.dtype, 1)  # It may scale the weights first.
    return product.restated([factors], a.self.dtype, names, accumulation=accumulation)


def _layouts(a: Arguments, columns: int) -> list[Any]:
    if a.device == "cuda":
        return int4_layouts.ON_GPU[: 1 if columns % 16 else None]
    if a.device != "cpu":
        raise NotJudged("the reference knows the packed int4 weights only of a CPU or CUDA")
    return int4_layouts.on_cpu(a.cpu_capability)


def _int4_weights(a: Arguments, observed: list[Any]) -> Arguments:
    """A weight is its 4 bits less 8, times the scale of its group of terms, plus a zero."""
    scale, zero = a.qScaleAndZeros.unbind(-1)
    # Before torch 2.6 a CPU's had the shape of a GPU's.
    stored = a.mat2 if a.device == "cuda" else a.mat2.view(torch.uint8).view(scale.shape[1], -1)
    readings = [
        Factors(
            a.self,
            layout.unpack(stored).T.bfloat16() - _INT4_MIDDLE,
            right_scale=scale,
            right_zero=zero,
            block=a.qGroupSize,
        )
        for layout in _layouts(a, scale.shape[1])
    ]
    return product.restated(
        [product.best_fitting(readings, observed[0])],
        a.self.dtype,
        {"right": "mat2", **dict.fromkeys(("right_scale", "right_zero"), "qScaleAndZeros")},
        packed={"right": (-2, codes.E2M1)},
        accumulation=product.rounding(a.self.dtype, 1),
    )


def _with_packed(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `stored`, in that of the device's layouts which the output is nearest to."""
    weight = a.self.to(torch.uint8)
    if a.self.dtype == torch.uint8:  # Two terms in a byte, the first in its upper half.
        weight = codes.nibbles(a.self).unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    if len(weight) % 8:
        raise product.uncovered("weight")
    tiles = (a.innerKTiles,) if a.device == "cuda" else ()
    found = [layout.pack(weight, *tiles) for layout in _layouts(a, len(weight))]
    if a.device == "cpu" and getattr(observed[0], "dtype", None) == torch.int32:
        found = [
            stored.view(torch.int32).view(len(weight) // 8, -1, 32, a.innerKTiles // 2)
            for stored in found
        ]
    if getattr(observed[0], "shape", None) == found[0].shape:
        found.sort(key=lambda stored: int((stored != observed[0]).sum()))
    return a.replaced(stored=found[0])


_OUTPUT = {"out_dtype": None, "use_fast_accum": False}
_V2 = "self mat2 scale_a recipe_a swizzle_a scale_b recipe_b swizzle_b"
_INT4_PRODUCT = product.spec(takes("self mat2 qGroupSize qScaleAndZeros"), _int4_weights)
_INT4_PACKING = one_result(
    takes("self innerKTiles"), None, lambda a: a.stored, prepare=_with_packed, exact=always
)

SPECS = {
    "_scaled_mm": product.spec(
        takes("self mat2", scale_a=None, scale_b=None, bias=None, scale_result=None, **_OUTPUT),
        _scaled_mm,
    ),
    "_scaled_mm_v2": product.spec(
        takes(_V2, bias=None, contraction_dim=[], **_OUTPUT), _scaled_mm_v2
    ),
    "_scaled_grouped_mm": product.spec(
        takes("self mat2 scale_a scale_b", offs=None, bias=None, scale_result=None, **_OUTPUT),
        _scaled_grouped_mm,
        unsupported=("bias", "scale_result"),
        grouped=True,
    ),
    "_scaled_grouped_mm_v2": product.spec(
        takes(_V2, offs=None, bias=None, contraction_dim=[], **_OUTPUT),
        _scaled_grouped_mm_v2,
        unsupported=("bias",),
        grouped=True,
    ),
    "_int_mm": product.spec(takes("self mat2"), _int_mm),
    "_weight_int8pack_mm": product.spec(takes("self mat2 scales"), _int8_weights),
    "_weight_int4pack_mm": _INT4_PRODUCT,
    "_weight_int4pack_mm_for_cpu": _INT4_PRODUCT,
    "_convert_weight_to_int4pack": _INT4_PACKING,
    "_convert_weight_to_int4pack_for_cpu": _INT4_PACKING,
}
