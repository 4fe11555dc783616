"""RMS norm and the other fused normalisations."""

import numpy as np

from tests.cann.kernels.fused_activations import sigmoid, swish_slope
from tests.cann.registry import Out, aclop, kernel
from tests.cann.tensors import chip, rounded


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


@kernel
def aclnnGemmaRmsNorm(x, gamma, epsilon: float, y: Out, rstd: Out):
    return aclnnRmsNorm(x, gamma + 1, epsilon, y, rstd)


@kernel
def aclnnAddRmsNorm(x1, x2, gamma, epsilon: float, y: Out, rstd: Out, total: Out):
    """Before the 950 it rounds the normalised values, and in float16 also the sum."""
    x = x1 + x2
    if chip.is_950:
        return *aclnnRmsNorm(x, gamma, epsilon, y, rstd), x
    x = rounded(x, "float16") if y.dtype == "float16" else x
    normal, inverse = aclnnRmsNorm(x, np.ones_like(gamma), epsilon, y, rstd)
    return rounded(normal, y.dtype) * gamma, inverse, x


def _standardised(x, axes, epsilon):
    mean = x.mean(axes, keepdims=True)
    rstd = 1 / np.sqrt(np.square(x - mean).mean(axes, keepdims=True) + epsilon)
    return (x - mean) * rstd, mean, rstd


def _standardised_gradient(dnormal, normal, rstd, axes):
    along = (dnormal * normal).mean(axes, keepdims=True)
    return (dnormal - dnormal.mean(axes, keepdims=True) - normal * along) * rstd


def _layer_norm(x, gamma, beta, epsilon):
    normal, mean, rstd = _standardised(x, trailing_axes(gamma), epsilon)
    return normal * gamma + beta, mean, rstd


def _layer_norm_gradients(dy, x, gamma, mean, rstd):
    shape = x.shape[: x.ndim - gamma.ndim] + (1,) * gamma.ndim
    mean, rstd = mean.reshape(shape), rstd.reshape(shape)
    normal = (x - mean) * rstd
    dx = _standardised_gradient(dy * gamma, normal, rstd, trailing_axes(gamma))
    return dx, summed_to(dy * normal, gamma), summed_to(dy, gamma)


@aclop
def LayerNormV3(x, gamma, beta, *, begin_norm_axis, begin_params_axis, epsilon):
    return _layer_norm(x, gamma, beta, epsilon)


@kernel
def aclnnAddLayerNorm(
    x1, x2, gamma, beta, bias, epsilon: float, returns_total: bool, y: Out, mean: Out, rstd: Out,
    total: Out,
):  # fmt: skip
    x = x1 + x2 if bias is None else x1 + x2 + bias
    return *_layer_norm(x, gamma, beta, epsilon), x if returns_total else None


@kernel
def aclnnAddLayerNormGrad(dy, x1, x2, rstd, mean, gamma, dtotal, dx: Out, dgamma: Out, dbeta: Out):
    gradient, *others = _layer_norm_gradients(dy, x1 + x2, gamma, mean, rstd)
    return gradient if dtotal is None else gradient + dtotal, *others


@kernel
def aclnnDeepNorm(x, gx, beta, gamma, alpha: float, epsilon: float, mean: Out, rstd: Out, y: Out):
    result, *statistics = _layer_norm(x * alpha + gx, gamma, beta, epsilon)
    return *statistics, result


@kernel
def aclnnDeepNormGrad(
    dy, x, gx, gamma, mean, rstd, alpha: float, dx: Out, dgx: Out, dbeta: Out, dgamma: Out
):
    gradient, of_gamma, of_beta = _layer_norm_gradients(dy, x * alpha + gx, gamma, mean, rstd)
    return gradient * alpha, gradient, of_beta, of_gamma


def _by_channel(x):
    return x.reshape(*x.shape[:2], -1)


@kernel
def aclnnGroupNormSwish(
    x, gamma, beta, groups: int, layout: str, epsilon: float, activates: bool, scale: float,
    y: Out, mean: Out, rstd: Out,
):  # fmt: skip
    normal, *statistics = _standardised(x.reshape(len(x), groups, -1), -1, epsilon)
    result = normal.reshape(_by_channel(x).shape)
    result = result if gamma is None else result * gamma[:, None]
    result = result if beta is None else result + beta[:, None]
    return result * sigmoid(result * scale) if activates else result, *statistics


@kernel
def aclnnGroupNormSilu(x, gamma, beta, groups: int, epsilon: float, y: Out, mean: Out, rstd: Out):
    return aclnnGroupNormSwish(x, gamma, beta, groups, "NCHW", epsilon, True, 1, y, mean, rstd)


@kernel
def aclnnGroupNormSwishGrad(
    dy, mean, rstd, x, gamma, beta, groups: int, layout: str, scale: float, wants_gamma: bool,
    wants_beta: bool, dx: Out, dgamma: Out, dbeta: Out,
):  # fmt: skip
    grouped, rstd = (len(x), groups, -1), rstd[..., None]
    normal = ((x.reshape(grouped) - mean[..., None]) * rstd).reshape(_by_channel(x).shape)
    dy = _by_channel(dy) * swish_slope((normal * gamma[:, None] + beta[:, None]) * scale)
    dnormal = (dy * gamma[:, None]).reshape(grouped)
    return (
        _standardised_gradient(dnormal, normal.reshape(grouped), rstd, -1),
        (dy * normal).sum((0, 2)) if wants_gamma else None,
        dy.sum((0, 2)) if wants_beta else None,
    )
