"""Fused optimizers, from their definitions, so that the allowance follows each step inside them.

A reference sees one parameter at a time, in lists of one, and returns every written argument.
"""

from functools import partial
from typing import Any

import torch

from probe_server.replay.rule import Rule, scalar_rounding
from probe_server.replay.schemas import Arguments


def _gradient(a: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient as it is stored back, and as the update uses it."""
    stored = a.grads[0] if a.grad_scale is None else a.grads[0] / a.grad_scale.item()
    return stored, -stored if a.maximize else stored


def _skipped(a: Arguments) -> bool:
    return a.found_inf is not None and a.found_inf.item() == 1


def bias_correction(beta: Any, step: float) -> Any:
    """Return Adam's `1 - beta**step`, which in the first steps magnifies the power's rounding."""
    return 1 - scalar_rounding.get()(beta**step)


def _adam(a: Arguments, decoupled: bool) -> list[Any]:
    if _skipped(a):
        return [a.self, a.grads, a.exp_avgs, a.exp_avg_sqs, a.max_exp_avg_sqs]
    weight, rate, step = a.self[0], float(a.lr), a.state_steps[0].item()
    stored, grad = _gradient(a)
    if a.weight_decay and decoupled:
        weight = weight * (1 - rate * a.weight_decay)
    elif a.weight_decay:
        grad = grad + weight * a.weight_decay
    mean = a.exp_avgs[0] + (grad - a.exp_avgs[0]) * (1 - a.beta1)
    square = a.exp_avg_sqs[0] * a.beta2 + grad * grad * (1 - a.beta2)
    peak = [torch.maximum(a.max_exp_avg_sqs[0], square)] if a.amsgrad else a.max_exp_avg_sqs
    first, second = bias_correction(a.beta1, step), bias_correction(a.beta2, step)
    spread = (peak[0] if a.amsgrad else square).sqrt() / second**0.5 + a.eps
    return [weight - mean / spread * (rate / first), stored, mean, square, peak]


def _sgd(a: Arguments) -> list[Any]:
    if _skipped(a):
        return [a.self, a.grads, a.momentum_buffer_list]
    stored, grad = _gradient(a)
    if a.weight_decay:
        grad = grad + a.self[0] * a.weight_decay
    velocity = a.momentum_buffer_list
    if velocity:
        velocity = [
            grad if a.is_first_step else velocity[0] * a.momentum + grad * (1 - a.dampening)
        ]
        grad = grad + velocity[0] * a.momentum if a.nesterov else velocity[0]
    return [a.self[0] - grad * float(a.lr), stored, velocity]


def _with_written_steps(a: Arguments, observed: list[Any]) -> Arguments:
    """One overload of Adagrad declares the step counts written, though it only reads them."""
    return a.replaced(writes_steps=len(observed) == 4)


def _adagrad(a: Arguments) -> list[Any]:
    steps = a.state_steps if a.writes_steps else []
    if _skipped(a):
        return [a.self, a.grads, a.state_sums, steps]
    stored, grad = _gradient(a)
    if a.weight_decay:
        grad = grad + a.self[0] * a.weight_decay
    total = a.state_sums[0] + grad * grad
    rate = float(a.lr) / (1 + (a.state_steps[0].item() - 1) * a.lr_decay)
    return [a.self[0] - grad / (total.sqrt() + a.eps) * rate, stored, total, steps]


def _unscale(a: Arguments) -> list[Any]:
    overflowed = not all(grad.isfinite().all() for grad in a.self)
    found = torch.ones_like(a.found_inf) if overflowed else a.found_inf
    return [[grad * a.inv_scale.item() for grad in a.self], found]


def _update_scale(a: Arguments) -> list[Any]:
    scale, streak = a.self, a.growth_tracker
    if a.found_inf.item():
        return [scale * a.scale_backoff_factor, streak * 0]
    if streak.item() + 1 != a.growth_interval:
        return [scale, streak + 1]
    grown = scale * a.scale_growth_factor
    return [grown if grown.float().isfinite().all() else scale, streak * 0]


_update = partial(Rule, elementwise=True, per_slot=True)

RULES = [
    # The gradient scaler's kernels take only float32.
    ("_amp_foreach_non_finite_check_and_unscale", Rule(reference=_unscale)),
    ("_amp_update_scale", Rule(reference=_update_scale)),
    ("_fused_adam", _update(reference=lambda a: _adam(a, decoupled=False))),
    ("_fused_adamw", _update(reference=lambda a: _adam(a, decoupled=True))),
    ("_fused_sgd", _update(reference=_sgd)),
    ("_fused_adagrad", _update(reference=_adagrad, prepare=_with_written_steps)),
]
