"""Adam and AdamW. Their scalars are float32, or have the weights' dtype where they are tensors."""

import numpy as np

from tests.cann.registry import Float32, Ref, aclop, kernel


def _moments(m, v, grad, beta1, beta2):
    return m + (grad - m) * (1 - beta1), v * beta2 + grad * grad * (1 - beta2)


@kernel
def aclnnApplyAdamWV2(
    var: Ref, m: Ref, v: Ref, largest_v: Ref, grad, step, lr: Float32, beta1: Float32,
    beta2: Float32, decay: Float32, epsilon: Float32, amsgrad: bool, maximize: bool,
):  # fmt: skip
    """`step` counts the updates before this one."""
    lr, beta1, beta2, decay, step = np.float32([lr, beta1, beta2, decay, step.item() + 1])
    m, v = _moments(m, v, -grad if maximize else grad, beta1, beta2)
    largest_v = np.maximum(largest_v, v) if amsgrad else None
    root = np.sqrt(largest_v if amsgrad else v) * (1 / np.sqrt(1 - beta2**step)) + epsilon
    return var * (1 - lr * decay) - m / root * (lr / (1 - beta1**step)), m, v, largest_v


@kernel
def aclnnApplyAdamW(
    var: Ref, m: Ref, v: Ref, power1, power2, lr, decay, beta1, beta2, epsilon, grad, largest_v,
    amsgrad: bool, maximize: bool,
):  # fmt: skip
    """The powers are those of the step before. `largest_v` is only read."""
    m, v = _moments(m, v, -grad if maximize else grad, beta1, beta2)
    used = np.maximum(largest_v, v) if amsgrad else v
    root = np.sqrt(used / (1 - power2 * beta2)) + epsilon
    return var * (1 - lr * decay) - lr / (1 - power1 * beta1) * m / root, m, v


@aclop
def ApplyAdamW(*inputs, amsgrad=False, maximize=False):
    return aclnnApplyAdamW(*(*inputs, None)[:12], amsgrad, maximize)


@kernel
def aclnnApplyAdam(
    var: Ref, m: Ref, v: Ref, power1, power2, lr, beta1, beta2, epsilon, grad, locks: bool,
    nesterov: bool,
):  # fmt: skip
    """The powers are those of this step, and epsilon is added before the correction."""
    m, v = _moments(m, v, grad, beta1, beta2)
    direction = m * beta1 + grad * (1 - beta1) if nesterov else m
    return var - lr * np.sqrt(1 - power2) / (1 - power1) * direction / (np.sqrt(v) + epsilon), m, v


@aclop
def ApplyAdamD(*inputs, use_locking=False, use_nesterov=False):
    return aclnnApplyAdam(*inputs, use_locking, use_nesterov)
