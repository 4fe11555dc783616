"""The fused optimizers."""

import math

import torch

from torch_npu.fused.registry import kernel

_STATE = "*, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"


def _moments(grad, m, v, beta1, beta2):
    return m.float().lerp(grad, 1 - beta1), v.float().lerp(grad * grad, 1 - beta2)


@kernel(
    "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay,"
    " Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm,"
    f" bool? amsgrad, bool? maximize, {_STATE}"
)
def adam_w(
    beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon, grad, max_grad_norm,
    amsgrad, maximize, var, m, v,
):  # fmt: skip
    first, second = _moments(-grad.float() if maximize else grad.float(), m, v, beta1, beta2)
    largest = torch.maximum(second, max_grad_norm.float()) if amsgrad else second
    spread = largest.sqrt() / math.sqrt(1 - beta2_power * beta2) + epsilon
    decayed = var.float() * (1 - lr * weight_decay)
    var.copy_(decayed.addcdiv(first, spread, value=-lr / (1 - beta1_power * beta1)))
    return var, m.copy_(first), v.copy_(second)


@kernel(
    "npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1,"
    f" Scalar beta2, Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov, {_STATE}"
)
def adam(beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, use_nesterov, var, m, v):
    first, second = _moments(grad.float(), m, v, beta1, beta2)
    direction = first.lerp(grad.float(), 1 - beta1) if use_nesterov else first
    rate = lr * math.sqrt(1 - beta2_power) / (1 - beta1_power)
    var.copy_(var.float().addcdiv(direction, second.sqrt() + epsilon, value=-rate))
    return var, m.copy_(first), v.copy_(second)
