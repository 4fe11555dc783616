"""Activations, softmax and norms. Statistics kept for backward differ by device: none is judged."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.products import CHANNELS_FIRST
from probe_server.replay.mindspore.spec import (
    ALL,
    Entries,
    Only,
    also_in_place,
    api,
    by_name,
    converted,
    in_order,
)
from probe_server.replay.npu.activations import FAST_GELU_SLOPE, swiglu, swish
from probe_server.replay.rule import REQUIRED, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_BOTH = "MintFunctional|Functional"
_ONE = takes("input")
_MAY_WRITE = takes("input", inplace=False)
_AFFINE = {"weight": None, "bias": None, "eps": 1e-5}
_RUNNING = ("running_mean", "running_var")


def _at(*corners: float) -> Any:
    return lambda a: torch.isin(a.input, torch.tensor(corners, dtype=a.input.dtype))


def _axis(a: Arguments) -> int:
    """`Softmax` holds its axis in a tuple."""
    if a.dim is None and a.input.dim() > 2:
        raise NotJudged("it gives no `dim`, for which releases of MindSpore choose different axes")
    if a.dim is None:
        return -1
    return int(a.dim[0] if isinstance(a.dim, tuple | list) else a.dim)


def _prelu(a: Arguments) -> Any:
    return functional.prelu(a.input, a.weight.flatten())


def _softmax(function: Callable[..., Any], names: str, dim: int | None) -> Entries:
    return api(
        names,
        takes("input", dim=dim, dtype=None),
        lambda a: function(converted(a), _axis(a)),
        applies=lambda a: not isinstance(a.dim, tuple | list) or len(a.dim) == 1,
    )


def _layer_norm(a: Arguments) -> Any:
    shape = a.input.shape[a.begin_norm_axis :]
    if a.gamma.shape == shape:
        return functional.layer_norm(a.input, shape, a.gamma, a.beta, a.epsilon), None, None
    return functional.layer_norm(a.input, shape, eps=a.epsilon) * a.gamma + a.beta, None, None


def _batch_norm(a: Arguments) -> Any:
    return functional.batch_norm(
        a.input, a.running_mean, a.running_var, a.weight, a.bias, a.training, a.momentum, a.eps
    )


def _batch_norm_primitive(a: Arguments) -> Any:
    return _batch_norm(a.replaced(training=a.is_training, eps=a.epsilon)), *[None] * 4


def _rms_norm(a: Arguments) -> Any:
    axes = tuple(range(-a.gamma.dim(), 0))
    inverse = (a.input.square().mean(axes, keepdim=True) + a.epsilon).rsqrt()
    return a.input * inverse * a.gamma, inverse


def _unit_length(a: Arguments) -> Any:
    return a.input / a.input.square().sum(a.dim, keepdim=True).clamp(min=a.epsilon).sqrt()


SPECS = [
    *_softmax(torch.softmax, "Mint|MintFunctional|Tensor.softmax", None),
    *_softmax(torch.softmax, "Functional.softmax", -1),
    *_softmax(torch.softmax, "Primitive.Softmax", REQUIRED),
    *_softmax(torch.log_softmax, "MintFunctional.log_softmax Primitive.LogSoftmaxExt", None),
    *_softmax(torch.log_softmax, "Functional.log_softmax", -1),
    *_softmax(torch.log_softmax, "Primitive.LogSoftmax", REQUIRED),
    *api(f"{ALL}|MintFunctional.tanh Primitive.Tanh", _ONE, in_order(torch.tanh)),
    *api(f"{ALL}|MintFunctional.sigmoid Primitive.Sigmoid", _ONE, in_order(torch.sigmoid)),
    *also_in_place(
        "MintFunctional.relu_",
        api(f"{_BOTH}.relu Primitive.ReLU", _MAY_WRITE, lambda a: a.input.relu()),
    ),
    *api(
        f"{_BOTH}.relu6 Primitive.ReLU6",
        _MAY_WRITE,
        lambda a: functional.relu6(a.input),
        corners=_at(0, 6),
    ),
    *api(f"{_BOTH}.silu Primitive.SiLU", _MAY_WRITE, lambda a: functional.silu(a.input)),
    *api(f"{_BOTH}.gelu", takes("input", approximate="none"), by_name(functional.gelu)),
    *api("Primitive.GeLU", _ONE, lambda a: functional.gelu(a.input, approximate="tanh")),
    *api(
        "Functional.fast_gelu Primitive.FastGeLU", _ONE, lambda a: swish(a.input, FAST_GELU_SLOPE)
    ),
    *api(
        "MintFunctional.leaky_relu",
        takes("input", negative_slope=0.01),
        in_order(functional.leaky_relu),
        corners=_at(0),
    ),
    *api(
        "Functional.leaky_relu",
        takes("input", alpha=0.2),
        in_order(functional.leaky_relu),
        corners=_at(0),
    ),
    *api(
        f"{_BOTH}.elu",
        takes("input", alpha=1.0, inplace=False),
        lambda a: functional.elu(a.input, a.alpha),
        corners=_at(0),
    ),
    *api("Primitive.Elu", takes("input", alpha=Only(1.0)), in_order(functional.elu)),
    *api("Functional.celu", takes("input", alpha=1.0), in_order(functional.celu)),
    *api("Primitive.CeLU", takes("input alpha"), in_order(functional.celu)),
    *api(f"{_BOTH}.selu Primitive.SeLU", _ONE, in_order(functional.selu), corners=_at(0)),
    *api(f"{_BOTH}.prelu Primitive.PReLU", takes("input weight"), _prelu),
    *api(f"{_BOTH}.mish Primitive.Mish", _ONE, in_order(functional.mish)),
    *api(
        f"{_BOTH}.softplus Primitive.Softplus",
        takes("input", beta=1, threshold=20),
        in_order(functional.softplus),
    ),
    *api("Functional.softsign Primitive.Softsign", _ONE, in_order(functional.softsign)),
    *api("MintFunctional.logsigmoid", _ONE, in_order(functional.logsigmoid)),
    # Its manual gives this formula, which keeps no relative accuracy for large inputs.
    *api("Functional.logsigmoid", _ONE, lambda a: a.input.sigmoid().log()),
    *api(
        f"{_BOTH}.hardswish Primitive.HSwish",
        _ONE,
        in_order(functional.hardswish),
        corners=_at(-3, 3),
    ),
    *api(
        f"{_BOTH}.hardsigmoid Primitive.HSigmoid",
        _ONE,
        lambda a: ((a.input + 3) / 6).clamp(0, 1),
        corners=_at(-3, 3),
    ),
    *api(
        f"{_BOTH}.hardtanh",
        takes("input", min_val=-1.0, max_val=1.0, inplace=False),
        lambda a: functional.hardtanh(a.input, a.min_val, a.max_val),
        corners=lambda a: _at(a.min_val, a.max_val)(a),
    ),
    *api(
        f"{_BOTH}.hardshrink Primitive.HShrink",
        takes("input", lambd=0.5),
        in_order(functional.hardshrink),
    ),
    *api(
        f"{_BOTH}.softshrink Primitive.SoftShrink",
        takes("input", lambd=0.5),
        in_order(functional.softshrink),
    ),
    *api("Functional.tanhshrink", _ONE, lambda a: a.input - a.input.tanh()),
    *api("Functional.threshold", takes("input thr value"), in_order(functional.threshold)),
    *api(f"{_BOTH}.glu", takes("input", dim=-1), in_order(functional.glu)),
    *api("Functional.swiglu Primitive.Swiglu", takes("input", dim=-1), in_order(swiglu)),
    *api(
        "MintFunctional|Functional.layer_norm",
        takes("input normalized_shape", **_AFFINE),
        lambda a: functional.layer_norm(
            a.input, torch.Size(a.input.shape[-len(a.normalized_shape) :]), a.weight, a.bias, a.eps
        ),
        applies=lambda a: isinstance(a.normalized_shape, tuple | list),
    ),
    *api(
        "Primitive.LayerNorm",
        takes("input gamma beta begin_norm_axis begin_params_axis epsilon"),
        _layer_norm,
    ),
    *api(
        "MintFunctional|Functional.group_norm",
        takes("input num_groups", **_AFFINE),
        in_order(functional.group_norm),
    ),
    *api(
        "MintFunctional|Functional.batch_norm",
        takes(
            "input running_mean running_var",
            weight=None,
            bias=None,
            training=False,
            momentum=0.1,
            eps=1e-5,
        ),
        _batch_norm,
        constants=_RUNNING,
    ),
    *api(
        "Primitive.BatchNorm",
        takes(
            "input weight bias running_mean running_var is_training epsilon momentum",
            data_format=Only(*CHANNELS_FIRST),
        ),
        _batch_norm_primitive,
        constants=_RUNNING,
    ),
    *api("Functional.rms_norm", takes("input gamma", epsilon=1e-6), _rms_norm),
    *api("Primitive.RmsNorm", takes("input gamma epsilon"), _rms_norm),
    *api(
        "MintFunctional.normalize",
        takes("input", p=2.0, dim=1, eps=1e-12),
        by_name(functional.normalize),
    ),
    *api("Primitive.L2Normalize", takes("input dim epsilon"), _unit_length),
]
