"""Arithmetic, elementary functions, comparisons and casts."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from probe_proto.call import map_leaves
from probe_server.replay.formats import holds_fractions
from probe_server.replay.mindspore.spec import (
    ALL,
    Entries,
    Only,
    also_in_place,
    api,
    as_tensor,
    by_name,
    in_order,
)
from probe_server.replay.rule import takes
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
        for entry in api(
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

SPECS = [
    *_namesakes(_FUNCTIONS, _ONE),
    *_namesakes(_PAIRWISE, _TWO),
    *(e for names, test in _COMPARISONS.items() for e in api(names, _TWO, in_order(test))),
    *api("Tensor.__abs__ Functional|Tensor.absolute", _ONE, in_order(torch.abs)),
    *api("Tensor.__neg__", _ONE, in_order(torch.neg)),
    *api("Tensor.__invert__", _ONE, in_order(torch.logical_not)),
    *api("Mint|Tensor.bitwise_not", _ONE, in_order(torch.bitwise_not)),
    *api("Mint|Functional.exp2", _ONE, in_order(torch.exp2)),
    *api("Tensor.__and__", _TWO, in_order(operator.and_)),
    *api("Tensor.__or__", _TWO, in_order(operator.or_)),
    *api("Tensor.__xor__", _TWO, in_order(operator.xor)),
    *api(f"{ALL}.round Primitive.Round", takes("input", decimals=0), by_name(torch.round)),
    *also_in_place(
        "Tensor.add_ Tensor.__iadd__",
        api(f"{ALL}.add Tensor.__add__|__radd__ Primitive.Add", _SCALED, by_name(torch.add)),
    ),
    *also_in_place(
        "Tensor.sub_ Tensor.__isub__",
        api(
            f"{ALL}.sub Functional|Tensor.subtract Tensor.__sub__ Primitive.Sub",
            _SCALED,
            lambda a: torch.sub(*_as_numbers(a.input, a.other), alpha=a.alpha),
        ),
    ),
    *api("Tensor.__rsub__", _TWO, lambda a: operator.sub(*_as_numbers(a.other, a.input))),
    *also_in_place(
        "Tensor.mul_ Tensor.__imul__",
        api(
            f"{ALL}.mul Functional|Tensor.multiply Tensor.__mul__|__rmul__ Primitive.Mul",
            _TWO,
            in_order(operator.mul),
        ),
    ),
    *also_in_place(
        "Tensor.div_ Tensor.__itruediv__",
        api(
            f"{ALL}.div|divide Functional|Tensor.true_divide Tensor.__truediv__"
            " Primitive.Div|RealDiv",
            _DIVISION,
            by_name(torch.div),
        ),
    ),
    *api("Tensor.__rtruediv__", _TWO, lambda a: a.other / a.input),
    *api(
        "Mint|Tensor.floor_divide Functional.floor_div Tensor.__floordiv__ Primitive.FloorDiv",
        _TWO,
        in_order(torch.floor_divide),
        constants=("input", "other"),
    ),
    *api(
        f"{ALL}.remainder Functional.floor_mod Tensor.__mod__ Primitive.FloorMod",
        _TWO,
        in_order(torch.remainder),
    ),
    *api(f"{ALL}.fmod", _TWO, in_order(torch.fmod)),
    *api(
        f"{ALL}.pow Tensor.__pow__ Primitive.Pow", takes("input exponent"), in_order(operator.pow)
    ),
    *api("Tensor.__rpow__", _TWO, lambda a: a.other**a.input),
    *api(f"{ALL}.addcmul", _THREE, by_name(torch.addcmul)),
    *api(f"{ALL}.addcdiv", _THREE, by_name(torch.addcdiv)),
    *api(f"{ALL}.lerp", takes("input end weight"), in_order(torch.lerp)),
    *api("Functional.addn Primitive.AddN", _ONE, lambda a: sum(a.input[1:], a.input[0])),
    *api(f"{ALL}.maximum Primitive.Maximum", _TWO, _of_tensors(torch.maximum), corners=_at_a_bound),
    *api(f"{ALL}.minimum Primitive.Minimum", _TWO, _of_tensors(torch.minimum), corners=_at_a_bound),
    *also_in_place("Tensor.clamp_", api(f"{ALL}.clamp|clip", _BOUNDS, _clamp, corners=_at_a_bound)),
    *api(
        "Functional.clip_by_value",
        takes("input", clip_value_min=None, clip_value_max=None),
        _clamp,
        corners=_at_a_bound,
    ),
    *api(
        "Functional.cast Primitive.Cast Tensor.astype|to|type",
        takes("input dtype", copy=Only(True, False), non_blocking=Only(False, True)),
        lambda a: as_tensor(a.input).to(a.dtype),
        applies=lambda a: a.dtype is not None,
    ),
    *api(
        "Primitive.MixedPrecisionCast",
        takes("dtype input"),
        lambda a: map_leaves(lambda v: v.to(a.dtype) if holds_fractions(v) else v, a.input),
    ),
    *api("Tensor.type_as", _TWO, lambda a: a.input.to(a.other.dtype), constants=("other",)),
    *(e for name, dtype in _CASTS.items() for e in api(f"Tensor.{name}", _ONE, _cast(dtype))),
]
