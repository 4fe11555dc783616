"""Activations and softmax."""

from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.meaning import (
    ALL,
    Only,
    also_in_place,
    by_name,
    converted,
    in_order,
    means,
)
from probe_server.replay.npu.activations import swish
from probe_server.replay.reference import REQUIRED, takes
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

_BOTH = "MintFunctional|Functional"
_ONE = takes("input")
_MAY_WRITE = takes("input", inplace=False)
_FAST_GELU_SLOPE = 1.702


def _at(*corners: float) -> Any:
    return lambda a: torch.isin(a.input, torch.tensor(corners, dtype=a.input.dtype))


def _axis(a: Arguments) -> int:
    """`Softmax` holds its axis in a tuple."""
    if a.dim is None and a.input.dim() > 2:
        raise NotJudged("it gives no `dim`, for which releases of MindSpore choose different axes")
    if a.dim is None:
        return -1
    return int(a.dim[0] if isinstance(a.dim, tuple | list) else a.dim)


def _has_one_axis(a: Arguments) -> bool:
    return not isinstance(a.dim, tuple | list) or len(a.dim) == 1


def _swiglu(a: Arguments) -> Any:
    gate, value = a.input.chunk(2, a.dim)
    return swish(gate) * value


def _prelu(a: Arguments) -> Any:
    return functional.prelu(a.input, a.weight.flatten())


_SOFTMAXES = [
    (torch.softmax, "Mint|MintFunctional|Tensor.softmax", None),
    (torch.softmax, "Functional.softmax", -1),
    (torch.softmax, "Primitive.Softmax", REQUIRED),
    (torch.log_softmax, "MintFunctional.log_softmax Primitive.LogSoftmaxExt", None),
    (torch.log_softmax, "Functional.log_softmax", -1),
    (torch.log_softmax, "Primitive.LogSoftmax", REQUIRED),
]

MEANINGS = [
    *(
        entry
        for function, names, default in _SOFTMAXES
        for entry in means(
            names,
            takes("input", dim=default, dtype=None),
            lambda a, function=function: function(converted(a), _axis(a)),  # type: ignore[misc]
            applies=_has_one_axis,
        )
    ),
    *means(f"{ALL}|MintFunctional.tanh Primitive.Tanh", _ONE, in_order(torch.tanh)),
    *means(f"{ALL}|MintFunctional.sigmoid Primitive.Sigmoid", _ONE, in_order(torch.sigmoid)),
    *also_in_place(
        "MintFunctional.relu_",
        means(f"{_BOTH}.relu Primitive.ReLU", _MAY_WRITE, lambda a: a.input.relu()),
    ),
    *means(
        f"{_BOTH}.relu6 Primitive.ReLU6",
        _MAY_WRITE,
        lambda a: functional.relu6(a.input),
        corners=_at(0, 6),
    ),
    *means(f"{_BOTH}.silu Primitive.SiLU", _MAY_WRITE, lambda a: functional.silu(a.input)),
    *means(f"{_BOTH}.gelu", takes("input", approximate="none"), by_name(functional.gelu)),
    *means("Primitive.GeLU", _ONE, lambda a: functional.gelu(a.input, approximate="tanh")),
    *means(
        "Functional.fast_gelu Primitive.FastGeLU", _ONE, lambda a: swish(a.input, _FAST_GELU_SLOPE)
    ),
    *means(
        "MintFunctional.leaky_relu",
        takes("input", negative_slope=0.01),
        in_order(functional.leaky_relu),
        corners=_at(0),
    ),
    *means(
        "Functional.leaky_relu",
        takes("input", alpha=0.2),
        in_order(functional.leaky_relu),
        corners=_at(0),
    ),
    *means(
        f"{_BOTH}.elu",
        takes("input", alpha=1.0, inplace=False),
        lambda a: functional.elu(a.input, a.alpha),
        corners=_at(0),
    ),
    *means("Primitive.Elu", takes("input", alpha=Only(1.0)), in_order(functional.elu)),
    *means("Functional.celu", takes("input", alpha=1.0), in_order(functional.celu)),
    *means("Primitive.CeLU", takes("input alpha"), in_order(functional.celu)),
    *means(f"{_BOTH}.selu Primitive.SeLU", _ONE, in_order(functional.selu), corners=_at(0)),
    *means(f"{_BOTH}.prelu Primitive.PReLU", takes("input weight"), _prelu),
    *means(f"{_BOTH}.mish Primitive.Mish", _ONE, in_order(functional.mish)),
    *means(
        f"{_BOTH}.softplus Primitive.Softplus",
        takes("input", beta=1, threshold=20),
        in_order(functional.softplus),
    ),
    *means("Functional.softsign Primitive.Softsign", _ONE, in_order(functional.softsign)),
    *means("MintFunctional.logsigmoid", _ONE, in_order(functional.logsigmoid)),
    # Its manual gives this formula, which keeps no relative accuracy for large inputs.
    *means("Functional.logsigmoid", _ONE, lambda a: a.input.sigmoid().log()),
    *means(
        f"{_BOTH}.hardswish Primitive.HSwish",
        _ONE,
        in_order(functional.hardswish),
        corners=_at(-3, 3),
    ),
    *means(
        f"{_BOTH}.hardsigmoid Primitive.HSigmoid",
        _ONE,
        lambda a: ((a.input + 3) / 6).clamp(0, 1),
        corners=_at(-3, 3),
    ),
    *means(
        f"{_BOTH}.hardtanh",
        takes("input", min_val=-1.0, max_val=1.0, inplace=False),
        lambda a: functional.hardtanh(a.input, a.min_val, a.max_val),
        corners=lambda a: _at(a.min_val, a.max_val)(a),
    ),
    *means(
        f"{_BOTH}.hardshrink Primitive.HShrink",
        takes("input", lambd=0.5),
        in_order(functional.hardshrink),
    ),
    *means(
        f"{_BOTH}.softshrink Primitive.SoftShrink",
        takes("input", lambd=0.5),
        in_order(functional.softshrink),
    ),
    *means("Functional.tanhshrink", _ONE, lambda a: a.input - a.input.tanh()),
    *means("Functional.threshold", takes("input thr value"), in_order(functional.threshold)),
    *means(f"{_BOTH}.glu", takes("input", dim=-1), in_order(functional.glu)),
    *means("Functional.swiglu Primitive.Swiglu", takes("input", dim=-1), _swiglu),
]
