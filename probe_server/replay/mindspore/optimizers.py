"""Clipping of gradients, and updates. What an update returns is not specified, or judged."""

from typing import Any

import torch

from probe_proto.call import leaves
from probe_server.replay.mindspore.spec import Only, api, as_tensor
from probe_server.replay.rule import takes
from probe_server.replay.rules.optimizers import bias_correction
from probe_server.replay.schemas import Arguments

_LOCKING = {"use_locking": Only(False, True)}


def _moments(a: Arguments) -> None:
    """As tensors, the betas are rounded to the working precision, as a kernel may round them."""
    a.m.copy_(a.m + (a.gradient - a.m) * (1 - as_tensor(a.beta1)))
    a.v.copy_(a.v + (a.gradient * a.gradient - a.v) * (1 - as_tensor(a.beta2)))


def _adam(a: Arguments) -> Any:
    _moments(a)
    rate = a.lr * (1 - a.beta2_power) ** 0.5 / (1 - a.beta1_power)
    direction = a.m * a.beta1 + a.gradient * (1 - a.beta1) if a.use_nesterov else a.m
    a.var.copy_(a.var - rate * direction / (a.v.sqrt() + a.epsilon))
    return None, None, None


def _adam_with_decay(a: Arguments) -> Any:
    _moments(a)
    a.var.copy_(a.var - a.lr * (a.m / (a.v.sqrt() + a.epsilon) + a.decay * a.var))
    return None, None, None


def _adamw(a: Arguments) -> Any:
    """`step` counts the updates before this one."""
    _moments(a.replaced(gradient=-a.gradient) if a.maximize else a)
    first, second = (bias_correction(beta, a.step.item() + 1) for beta in (a.beta1, a.beta2))
    spread = a.v.sqrt() / second**0.5 + a.eps
    a.var.copy_(a.var * (1 - a.lr * a.decay) - a.m / spread * (a.lr / first))
    return None, None, None


def _clipped(a: Arguments, limit: float, margin: float) -> Any:
    total = torch.stack([tensor.square().sum() for tensor in leaves(a.input)]).sum().sqrt()
    return [tensor * (limit / (total + margin)).clamp(max=1) for tensor in leaves(a.input)]


def _momentum(a: Arguments) -> None:
    a.accumulation.copy_(a.accumulation * a.momentum + a.gradient)
    step = a.gradient + a.accumulation * a.momentum if a.use_nesterov else a.accumulation
    a.variable.copy_(a.variable - a.learning_rate * step)


def _sgd(a: Arguments) -> None:
    """`stat` is positive until an element's first update."""
    step = a.gradient + a.parameters * a.weight_decay if a.weight_decay else a.gradient
    if a.momentum > 0:
        later = a.accum * a.momentum + step * (1 - a.dampening)
        a.accum.copy_(torch.where(a.stat > 0, step, later))
        a.stat.copy_(a.stat.clamp(max=0))
        step = step + a.accum * a.momentum if a.nesterov else a.accum
    a.parameters.copy_(a.parameters - a.learning_rate * step)


def _assigning(change: Any) -> Any:
    def compute(a: Arguments) -> None:
        a.variable.copy_(change(a.variable, a.value))

    return compute


_ASSIGNMENT = takes("variable value")

SPECS = [
    *api(
        "Primitive.Adam",
        takes(
            "var m v beta1_power beta2_power lr beta1 beta2 epsilon gradient use_nesterov",
            **_LOCKING,
        ),
        _adam,
    ),
    *api(
        "Primitive.AdamWeightDecay",
        takes("var m v lr beta1 beta2 epsilon decay gradient", **_LOCKING),
        _adam_with_decay,
    ),
    *api(
        "Primitive.AdamW",
        takes(
            "var m v max_v gradient step lr beta1 beta2 decay eps",
            amsgrad=Only(False),
            maximize=False,
        ),
        _adamw,
    ),
    *api(
        "Functional.clip_by_global_norm",
        takes("input", clip_norm=1.0, use_norm=Only(None)),
        lambda a: _clipped(a, a.clip_norm, 0.0),
    ),
    *api(
        "Functional.clip_by_norm",
        takes("input max_norm", norm_type=Only(2.0), error_if_nonfinite=False),
        lambda a: _clipped(a, a.max_norm, 1e-6),
    ),
    *api(
        "Primitive.ApplyMomentum",
        takes(
            "variable accumulation learning_rate gradient momentum use_nesterov",
            gradient_scale=Only(1.0),
            **_LOCKING,
        ),
        _momentum,
    ),
    *api(
        "Primitive.SGD",
        takes(
            "parameters gradient learning_rate accum momentum stat dampening weight_decay nesterov"
        ),
        _sgd,
    ),
    *api("Functional.assign Primitive.Assign", _ASSIGNMENT, _assigning(lambda _, new: new)),
    *api("Functional.assign_add Primitive.AssignAdd", _ASSIGNMENT, _assigning(torch.add)),
    *api("Functional.assign_sub Primitive.AssignSub", _ASSIGNMENT, _assigning(torch.sub)),
]
