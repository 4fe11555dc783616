"""RMS norm and the other fused normalisations."""

import numpy as np

from tests.cann.registry import Out, kernel


def trailing_axes(weight):
    return tuple(range(-weight.ndim, 0))


def summed_to(values, weight):
    """Sum over the rows that share `weight`."""
    return values.reshape(-1, *weight.shape).sum(0)


@kernel
def aclnnRmsNorm(x, gamma, epsilon: float, y: Out, rstd: Out):
    inverse = 1 / np.sqrt((x * x).mean(trailing_axes(gamma), keepdims=True) + epsilon)
    return x * inverse * gamma, inverse


@kernel
def aclnnRmsNormGrad(dy, x, rstd, gamma, dx: Out, dgamma: Out):
    rstd = rstd.reshape(x.shape[: x.ndim - gamma.ndim] + (1,) * gamma.ndim)
    normal, weighted = x * rstd, dy * gamma
    along = (weighted * normal).mean(trailing_axes(gamma), keepdims=True)
    return (weighted - normal * along) * rstd, summed_to(dy * normal, gamma)
