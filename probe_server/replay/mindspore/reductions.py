"""Sums, extremes, statistics and rankings."""

from collections.abc import Callable
from typing import Any

import torch

from probe_server.replay.mindspore.spec import (
    ALL,
    Entries,
    Only,
    Reference,
    api,
    by_name,
    converted,
    in_order,
    plain,
)
from probe_server.replay.operands import Operand
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments

_OVER = takes("input", dim=None, keepdim=False)
_TYPED = takes("input", dim=None, keepdim=False, dtype=None)
# A primitive takes its axes as an input, and `keep_dims` as an attribute.
_PRIMITIVE = {**takes("input", dim=None), **takes("keepdim"), "skip_mode": Only(False)}
_UNCONDITIONAL = {"initial": Only(None), "where": Only(None, True)}
_NUMPY = takes("input", axis=None, keepdims=False, **_UNCONDITIONAL)


def _axes(a: Arguments) -> tuple[int, ...]:
    """No axis, or an empty list of them, means all."""
    axes = plain(a.get("dim", a.get("axis")))
    if isinstance(axes, int):
        return (axes,)
    return tuple(axes or range(a.input.dim()))


def _keeps(a: Arguments) -> bool:
    return bool(a.get("keepdim", a.get("keepdims")))


def _over(function: Callable[..., Any]) -> Reference:
    return lambda a: function(converted(a), _axes(a), keepdim=_keeps(a))


def _product(value: torch.Tensor, axes: tuple[int, ...], keepdim: bool) -> torch.Tensor:
    for axis in axes:
        value = value.prod(axis, keepdim=True)
    return value if keepdim else value.squeeze(axes)


def _spread(function: Callable[..., Any]) -> Reference:
    """NumPy's form divides by N, and PyTorch's by N - 1."""

    def compute(a: Arguments) -> Any:
        correction = int(a.ddof if "ddof" in a else a.correction)
        return function(a.input, _axes(a), correction=correction, keepdim=_keeps(a))

    return compute


def _spreads(name: str) -> Entries:
    compute, method = _spread(getattr(torch, name)), "" if "mean" in name else "|Tensor"
    numpy = takes("input", axis=None, ddof=0, keepdims=False)
    usual = takes("input", dim=None, correction=1, keepdim=False)
    return api(f"Functional{method}.{name}", numpy, compute) + api(
        f"Mint{method}.{name}", usual, compute
    )


def _tied(function: Callable[..., Any]) -> Reference:
    """Equal extremes may share the gradient in any way."""

    def corners(a: Arguments) -> Any:
        extreme = a.input == function(a.input, _axes(a), keepdim=True)
        return extreme & (extreme.sum(_axes(a), keepdim=True) > 1)

    return corners


def _extremes(name: str) -> Entries:
    """`name` is `max` or `min`, each of which has a different result in each family."""
    ranked, value, pairwise = (getattr(torch, f) for f in (name, f"a{name}", f"{name}imum"))
    position, title = getattr(torch, f"arg{name}"), name.title()
    values: dict[str, Any] = {"reference": _over(value), "corners": _tied(value)}
    return [
        *api(f"Mint.a{name}", _OVER, **values),
        *api(f"Functional|Tensor.a{name}", _NUMPY, **values),
        *api(f"Primitive.Reduce{title}", _PRIMITIVE, **values),
        *api(f"Mint|Tensor.{name}", takes("input"), **values),
        *api(
            f"Mint.{name}",
            takes("input other"),
            in_order(pairwise),
            applies=lambda a: isinstance(a.other, Operand),
            corners=lambda a: a.input == a.other,
        ),
        *api(
            f"Mint|Tensor.{name}",
            takes("input dim", keepdim=False),
            in_order(ranked),
            applies=lambda a: isinstance(a.dim, int),
        ),
        *api(f"Tensor.{name}", {**_NUMPY, "return_indices": Only(False)}, **values),
        *api(
            f"Functional.{name}",
            _NUMPY,
            in_order(ranked),
            applies=lambda a: a.axis is not None,
        ),
        # Over all axes its index is a placeholder.
        *api(f"Functional.{name}", _NUMPY, lambda a: (ranked(a.input), None)),
        *api(
            f"Primitive.Arg{title}WithValue",
            takes("input dim keepdim"),
            lambda a: tuple(ranked(*a.values()))[::-1],
        ),
        *api(
            f"{ALL}.arg{name}",
            _OVER,
            in_order(position),
            applies=lambda a: a.dim is not None or not a.keepdim,
        ),
        *api(
            f"Primitive.Arg{name}",
            takes("input dim", output_type=Only(torch.int32, torch.int64)),
            in_order(position),
        ),
    ]


def _top(a: Arguments) -> Any:
    dim = -1 if a.get("dim") is None else a.dim
    return a.input.topk(plain(a.k), dim, a.get("largest", True), a.sorted)


def _cumulated(a: Arguments) -> Any:
    value = converted(a)
    return value.flatten().cumsum(0) if a.dim is None else value.cumsum(plain(a.dim))


_ORDER = takes("input", dim=-1, descending=False, stable=False)

SPECS = [
    *api(f"{ALL}.sum", _TYPED, _over(torch.sum)),
    *api(
        "Tensor.sum",
        takes("input", axis=None, dtype=None, keepdims=False, initial=Only(None)),
        _over(torch.sum),
    ),
    *api(f"{ALL}.mean", _TYPED, _over(torch.mean)),
    *api(f"{ALL}.prod", _TYPED, _over(_product)),
    *api(f"{ALL}.all", _OVER, _over(torch.all)),
    *api(f"{ALL}.any", _OVER, _over(torch.any)),
    *api(f"{ALL}.logsumexp", takes("input dim", keepdim=False), _over(torch.logsumexp)),
    *api("Primitive.ReduceSum", _PRIMITIVE, _over(torch.sum)),
    *api("Primitive.ReduceMean", _PRIMITIVE, _over(torch.mean)),
    *api("Primitive.ReduceProd", _PRIMITIVE, _over(_product)),
    *api("Primitive.ReduceAll", _PRIMITIVE, _over(torch.all)),
    *api("Primitive.ReduceAny", _PRIMITIVE, _over(torch.any)),
    *(entry for name in ("var", "std", "var_mean", "std_mean") for entry in _spreads(name)),
    *_extremes("max"),
    *_extremes("min"),
    *api(f"{ALL}.cumsum", takes("input", dim=None, dtype=None), _cumulated),
    *api(
        "Primitive.CumSum",
        takes("input dim exclusive reverse"),
        _cumulated,
        applies=lambda a: not a.exclusive and not a.reverse,
    ),
    *api(f"{ALL}.cumprod", takes("input dim", dtype=None), by_name(torch.cumprod)),
    *api(f"{ALL}.topk", takes("input k", dim=None, largest=True, sorted=True), _top),
    *api("Primitive.TopK", takes("input k sorted"), _top),
    *api(f"{ALL}.sort", _ORDER, by_name(torch.sort)),
    *api(f"{ALL}.argsort", _ORDER, lambda a: by_name(torch.sort)(a)[1]),
    *api(
        "Mint.norm",
        takes("input", p="fro", dim=None, keepdim=False, dtype=None),
        by_name(torch.norm),
    ),
    *api(
        "Functional|Tensor.norm",
        takes("input", ord=None, dim=None, keepdim=False, dtype=None),
        lambda a: torch.linalg.norm(converted(a), a.ord, a.dim, a.keepdim),
    ),
]
