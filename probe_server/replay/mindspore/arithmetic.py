"""Arithmetic, elementary functions, comparisons and casts."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from probe_proto.call import map_leaves
from probe_server.replay.formats import holds_fractions
from probe_server.replay.mindspore.meaning import (
    ALL,
    Entries,
    Only,
    also_in_place,
    as_tensor,
    by_name,
    in_order,
    means,
)
from probe_server.replay.reference import takes
from probe_server.replay.schemas import Arguments

_ONE, _TWO = takes("input"), takes("input other")
# Each is PyTorch's name too. The second word is that of the primitive, where there is one.
_FUNCTIONS = """
    abs:Abs acos:ACos acosh:Acosh asin:Asin asinh:Asinh atan:Atan atanh:Atanh ceil:Ceil cos:Cos
    cosh:Cosh erf:Erf erfc:Erfc erfinv:Erfinv exp:Exp expm1:Expm1 floor:Floor frac: log:Log
    log10: log1p:Log1p log2: neg:Neg negative: reciprocal:Reciprocal rsqrt:Rsqrt sign:Sign
    sin:Sin sinc: sinh:Sinh sqrt:Sqrt square:Square tan:Tan trunc:Trunc isfinite:IsFinite
    isinf:IsInf isnan:IsNan isneginf: logical_not:LogicalNot
"""
_PAIRWISE = """
    atan2:Atan2 logaddexp: logical_and:LogicalAnd logical_or:LogicalOr logical_xor:LogicalXor
    bitwise_and:BitwiseAnd bitwise_or:BitwiseOr bitwise_xor:BitwiseXor xlogy:
"""
_COMPARISONS = {
    f"{ALL}.eq Functional|Tensor.equal Tensor.__eq__ Primitive.Equal": operator.eq,
    f"{ALL}.ne|not_equal Tensor.__ne__ Primitive.NotEqual": operator.ne,
    f"{ALL}.gt|greater Tensor.__gt__ Primitive.Greater": operator.gt,
    f"{ALL}.ge|greater_equal Tensor.__ge__ Primitive.GreaterEqual": operator.ge,
    f"{ALL}.lt|less Tensor.__lt__ Primitive.Less": operator.lt,
    f"{ALL}.le|less_equal Tensor.__le__ Primitive.LessEqual": operator.le,
}
_CASTS = {
    "float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16,
    "double": torch.float64, "int": torch.int32, "long": torch.int64, "bool": torch.bool,
}  # fmt: skip


def _of_tensors(function: Callable[..., Any]) -> Callable[[Arguments], Any]:
    return lambda a: function(*map(as_tensor, a.values()))


def _namesakes(table: str, parameters: dict[str, Any]) -> Entries:
    return [
        entry
        for name, _, primitive in (word.partition(":") for word in table.split())
        for entry in means(
            f"{ALL}.{name} {primitive and f'Primitive.{primitive}'}",
            parameters,
            _of_tensors(getattr(torch, name)),
        )
    ]


def _as_numbers(*values: Any) -> list[Any]:
    """PyTorch refuses to subtract a mask."""
    return [v.long() if torch.is_tensor(v) and v.dtype == torch.bool else v for v in values]


def _clamp(a: Arguments) -> Any:
    value, *bounds = a.values()
    for bound, limited in zip(bounds, (torch.maximum, torch.minimum), strict=True):
        value = value if bound is None else limited(value, as_tensor(bound))
    return value


def _at_a_bound(a: Arguments) -> Any:
    """A bound that is a number is rounded to the input's dtype first, whichever that was."""
    value, *bounds = map(
        as_tensor, (v for k, v in a.items() if v is not None and not k.startswith("#"))
    )
    marks = torch.zeros((), dtype=torch.bool)
    for bound in bounds:
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            if dtype == torch.float64 or not bound.dim():
                marks = marks | (value == bound.to(dtype).double())
    return marks


def _cast(dtype: torch.dtype) -> Callable[[Arguments], Any]:
    return lambda a: a.input.to(dtype)


_DIVISION = takes("input other", rounding_mode=None)
_SCALED = takes("input other", alpha=1)
_BOUNDS = takes("input", min=None, max=None)
_THREE = takes("input tensor1 tensor2", value=1)

MEANINGS = [
    *_namesakes(_FUNCTIONS, _ONE),
    *_namesakes(_PAIRWISE, _TWO),
    *(e for names, test in _COMPARISONS.items() for e in means(names, _TWO, in_order(test))),
    *means("Tensor.__abs__ Functional|Tensor.absolute", _ONE, in_order(torch.abs)),
    *means("Tensor.__neg__", _ONE, in_order(torch.neg)),
    *means("Tensor.__invert__", _ONE, in_order(torch.logical_not)),
    *means("Mint|Tensor.bitwise_not", _ONE, in_order(torch.bitwise_not)),
    *means("Mint|Functional.exp2", _ONE, in_order(torch.exp2)),
    *means("Tensor.__and__", _TWO, in_order(operator.and_)),
    *means("Tensor.__or__", _TWO, in_order(operator.or_)),
    *means("Tensor.__xor__", _TWO, in_order(operator.xor)),
    *means(f"{ALL}.round Primitive.Round", takes("input", decimals=0), by_name(torch.round)),
    *also_in_place(
        "Tensor.add_ Tensor.__iadd__",
        means(f"{ALL}.add Tensor.__add__|__radd__ Primitive.Add", _SCALED, by_name(torch.add)),
    ),
    *also_in_place(
        "Tensor.sub_ Tensor.__isub__",
        means(
            f"{ALL}.sub Functional|Tensor.subtract Tensor.__sub__ Primitive.Sub",
            _SCALED,
            lambda a: torch.sub(*_as_numbers(a.input, a.other), alpha=a.alpha),
        ),
    ),
    *means("Tensor.__rsub__", _TWO, lambda a: operator.sub(*_as_numbers(a.other, a.input))),
    *also_in_place(
        "Tensor.mul_ Tensor.__imul__",
        means(
            f"{ALL}.mul Functional|Tensor.multiply Tensor.__mul__|__rmul__ Primitive.Mul",
            _TWO,
            in_order(operator.mul),
        ),
    ),
    *also_in_place(
        "Tensor.div_ Tensor.__itruediv__",
        means(
            f"{ALL}.div|divide Functional|Tensor.true_divide Tensor.__truediv__"
            " Primitive.Div|RealDiv",
            _DIVISION,
            by_name(torch.div),
        ),
    ),
    *means("Tensor.__rtruediv__", _TWO, lambda a: a.other / a.input),
    *means(
        "Mint|Tensor.floor_divide Functional.floor_div Tensor.__floordiv__ Primitive.FloorDiv",
        _TWO,
        in_order(torch.floor_divide),
        constants=("input", "other"),
    ),
    *means(
        f"{ALL}.remainder Functional.floor_mod Tensor.__mod__ Primitive.FloorMod",
        _TWO,
        in_order(torch.remainder),
    ),
    *means(f"{ALL}.fmod", _TWO, in_order(torch.fmod)),
    *means(
        f"{ALL}.pow Tensor.__pow__ Primitive.Pow", takes("input exponent"), in_order(operator.pow)
    ),
    *means("Tensor.__rpow__", _TWO, lambda a: a.other**a.input),
    *means(f"{ALL}.addcmul", _THREE, by_name(torch.addcmul)),
    *means(f"{ALL}.addcdiv", _THREE, by_name(torch.addcdiv)),
    *means(f"{ALL}.lerp", takes("input end weight"), in_order(torch.lerp)),
    *means("Functional.addn Primitive.AddN", _ONE, lambda a: sum(a.input[1:], a.input[0])),
    *means(
        f"{ALL}.maximum Primitive.Maximum", _TWO, _of_tensors(torch.maximum), corners=_at_a_bound
    ),
    *means(
        f"{ALL}.minimum Primitive.Minimum", _TWO, _of_tensors(torch.minimum), corners=_at_a_bound
    ),
    *also_in_place(
        "Tensor.clamp_", means(f"{ALL}.clamp|clip", _BOUNDS, _clamp, corners=_at_a_bound)
    ),
    *means(
        "Functional.clip_by_value",
        takes("input", clip_value_min=None, clip_value_max=None),
        _clamp,
        corners=_at_a_bound,
    ),
    *means(
        "Functional.cast Primitive.Cast Tensor.astype|to|type",
        takes("input dtype", copy=Only(True, False), non_blocking=Only(False, True)),
        lambda a: as_tensor(a.input).to(a.dtype),
        applies=lambda a: a.dtype is not None,
    ),
    *means(
        "Primitive.MixedPrecisionCast",
        takes("dtype input"),
        lambda a: map_leaves(lambda v: v.to(a.dtype) if holds_fractions(v) else v, a.input),
    ),
    *means("Tensor.type_as", _TWO, lambda a: a.input.to(a.other.dtype), constants=("other",)),
    *(e for name, dtype in _CASTS.items() for e in means(f"Tensor.{name}", _ONE, _cast(dtype))),
]
