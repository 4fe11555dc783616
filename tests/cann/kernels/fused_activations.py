"""Gated activations, and those that only torch_npu's own operators reach."""

import numpy as np

from tests.cann.registry import Out, kernel


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@kernel
def aclnnSwiGlu(x, dim: int, out: Out):
    gate, linear = np.split(x, 2, dim)
    return gate / (1 + np.exp(-gate)) * linear


@kernel
def aclnnSwiGluGrad(dy, x, dim: int, out: Out):
    gate, linear = np.split(x, 2, dim)
    share = sigmoid(gate)
    slope = share + gate * share * (1 - share)
    return np.concatenate([dy * linear * slope, dy * gate * share], dim)
