"""Layer, group and batch normalisation."""

import numpy as np

from tests.cann.registry import Out, Ref, kernel
from tests.cann.tensors import chip


def _affine(values, weight, bias):
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def _statistics(values, axes):
    mean = values.mean(axes, keepdims=True)
    return mean, np.square(values - mean).mean(axes, keepdims=True)


def _input_gradient(scaled_grad, normalised, rstd, axes):
    centred = scaled_grad - scaled_grad.mean(axes, keepdims=True)
    return rstd * (centred - normalised * (scaled_grad * normalised).mean(axes, keepdims=True))


def _wanted(mask, *gradients):
    return [value if wanted else None for wanted, value in zip(mask, gradients, strict=True)]


def _by_channel(values, rank):
    return None if values is None else values.reshape(-1, *[1] * (rank - 2))


@kernel
def aclnnLayerNorm(x, shape, weight, bias, eps: float, out: Out, mean_out: Out, rstd_out: Out):
    mean, variance = _statistics(x, tuple(range(-len(shape), 0)))
    rstd = 1 / np.sqrt(variance + eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@kernel
def aclnnLayerNormBackward(
    grad, x, shape, mean, rstd, weight, bias, mask, dx: Out, dweight: Out, dbias: Out
):
    x, grad = x.reshape(mean.size, -1), grad.reshape(mean.size, -1)
    rstd = rstd.reshape(-1, 1)
    normalised = (x - mean.reshape(-1, 1)) * rstd
    scaled = grad if weight is None else grad * weight.ravel()
    of_input = _input_gradient(scaled, normalised, rstd, 1)
    return _wanted(mask, of_input, (grad * normalised).sum(0), grad.sum(0))


@kernel
def aclnnGroupNorm(
    x, gamma, beta, n: int, c: int, area: int, groups: int, eps: float,
    out: Out, mean_out: Out, rstd_out: Out,
):  # fmt: skip
    x = x.reshape(n, groups, -1)
    mean, variance = _statistics(x, 2)
    rstd = 1 / np.sqrt(variance + eps)
    normalised = ((x - mean) * rstd).reshape(n, c, area)
    return _affine(normalised, _by_channel(gamma, 3), _by_channel(beta, 3)), mean, rstd


@kernel
def aclnnGroupNormBackward(
    grad, x, mean, rstd, gamma, n: int, c: int, area: int, groups: int, mask,
    dx: Out, dgamma: Out, dbeta: Out,
):  # fmt: skip
    grad, rstd = grad.reshape(n, c, area), rstd.reshape(n, groups, 1)
    normalised = (x.reshape(n, groups, -1) - mean.reshape(n, groups, 1)) * rstd
    scaled = _affine(grad, _by_channel(gamma, 3), None).reshape(normalised.shape)
    of_gamma = (grad * normalised.reshape(grad.shape)).sum((0, 2))
    return _wanted(mask, _input_gradient(scaled, normalised, rstd, 2), of_gamma, grad.sum((0, 2)))


@kernel
def aclnnBatchNorm(
    x, weight, bias, running_mean: Ref, running_var: Ref, training: bool, momentum: float,
    eps: float, out: Out, save_mean: Out, save_invstd: Out,
):  # fmt: skip
    """Before the 950, `save_invstd` is the variance."""
    weight, bias = _by_channel(weight, x.ndim), _by_channel(bias, x.ndim)
    if not training:
        mean, variance = _by_channel(running_mean, x.ndim), _by_channel(running_var, x.ndim)
        return None, None, _affine((x - mean) / np.sqrt(variance + eps), weight, bias), None, None
    mean, variance = _statistics(x, (0, *range(2, x.ndim)))
    rstd, count = 1 / np.sqrt(variance + eps), x.size // mean.size
    if running_mean is not None:
        unbiased = variance.ravel() * (count / max(count - 1, 1))
        running_mean = running_mean * (1 - momentum) + mean.ravel() * momentum
        running_var = running_var * (1 - momentum) + unbiased * momentum
    result = _affine((x - mean) * rstd, weight, bias)
    return running_mean, running_var, result, mean, rstd if chip.is_950 else variance


@kernel
def aclnnBatchNormBackward(
    grad, x, weight, running_mean, running_var, save_mean, save_invstd, training: bool, eps: float,
    mask, dx: Out, dweight: Out, dbias: Out,
):  # fmt: skip
    axes = (0, *range(2, x.ndim))
    mean, spread = (save_mean, save_invstd) if training else (running_mean, running_var)
    rstd = _by_channel(spread if training and chip.is_950 else 1 / np.sqrt(spread + eps), x.ndim)
    normalised = (x - _by_channel(mean, x.ndim)) * rstd
    scaled = _affine(grad, _by_channel(weight, x.ndim), None)
    of_input = _input_gradient(scaled, normalised, rstd, axes) if training else scaled * rstd
    return _wanted(mask, of_input, (grad * normalised).sum(axes), grad.sum(axes))
