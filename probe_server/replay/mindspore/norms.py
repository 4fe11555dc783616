"""Normalisation. Statistics that are kept for backward differ by device, and are not judged."""

from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.meaning import Only, by_name, in_order, means
from probe_server.replay.mindspore.products import CHANNELS_FIRST
from probe_server.replay.reference import takes
from probe_server.replay.schemas import Arguments

_AFFINE = {"weight": None, "bias": None, "eps": 1e-5}
_RUNNING = ("running_mean", "running_var")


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


MEANINGS = [
    *means(
        "MintFunctional|Functional.layer_norm",
        takes("input normalized_shape", **_AFFINE),
        lambda a: functional.layer_norm(
            a.input, torch.Size(a.input.shape[-len(a.normalized_shape) :]), a.weight, a.bias, a.eps
        ),
        applies=lambda a: isinstance(a.normalized_shape, tuple | list),
    ),
    *means(
        "Primitive.LayerNorm",
        takes("input gamma beta begin_norm_axis begin_params_axis epsilon"),
        _layer_norm,
    ),
    *means(
        "MintFunctional|Functional.group_norm",
        takes("input num_groups", **_AFFINE),
        in_order(functional.group_norm),
    ),
    *means(
        "MintFunctional|Functional.batch_norm",
        takes(
            "input running_mean running_var",
            weight=None, bias=None, training=False, momentum=0.1, eps=1e-5,
        ),
        _batch_norm,
        constants=_RUNNING,
    ),
    *means(
        "Primitive.BatchNorm",
        takes(
            "input weight bias running_mean running_var is_training epsilon momentum",
            data_format=Only(*CHANNELS_FIRST),
        ),
        _batch_norm_primitive,
        constants=_RUNNING,
    ),
    *means("Functional.rms_norm", takes("input gamma", epsilon=1e-6), _rms_norm),
    *means("Primitive.RmsNorm", takes("input gamma epsilon"), _rms_norm),
    *means(
        "MintFunctional.normalize",
        takes("input", p=2.0, dim=1, eps=1e-12),
        by_name(functional.normalize),
    ),
    *means("Primitive.L2Normalize", takes("input dim epsilon"), _unit_length),
]  # fmt: skip
