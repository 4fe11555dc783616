"""Sums, extremes, sorting, softmax and losses."""

import numpy as np

from tests.cann.registry import Dtype, Out, kernel
from tests.cann.tensors import rounded

_MEAN, _SUM = 1, 2


def _axes(values, dims):
    return tuple(dims) if dims and values.ndim else None


def _as(values, dtype):
    return rounded(values, dtype) if dtype and "float" in dtype else values


def norm(values, order, axes=None):
    sizes = np.abs(values)
    if order == 0:
        return np.count_nonzero(sizes, axes)
    if np.isinf(order):
        return sizes.max(axes) if order > 0 else sizes.min(axes)
    return (sizes**order).sum(axes) ** (1 / order)


@kernel
def aclnnReduceSum(self, dims, keep: bool, dtype: Dtype, out: Out):
    return _as(self, dtype).sum(_axes(self, dims))


@kernel
def aclnnMean(self, dims, keep: bool, dtype: Dtype, out: Out):
    return _as(self, dtype).mean(_axes(self, dims))


@kernel
def aclnnAmax(self, dims, keep: bool, out: Out):
    return self.max(_axes(self, dims))


@kernel
def aclnnAmin(self, dims, keep: bool, out: Out):
    return self.min(_axes(self, dims))


@kernel
def aclnnMax(self, out: Out):
    return self.max()


@kernel
def aclnnMin(self, out: Out):
    return self.min()


@kernel
def aclnnMaxDim(self, dim: int, keep: bool, out: Out, indices: Out):
    return self.max(dim), self.argmax(dim)


@kernel
def aclnnMinDim(self, dim: int, keep: bool, out: Out, indices: Out):
    return self.min(dim), self.argmin(dim)


@kernel
def aclnnArgMax(self, dim: int, keep: bool, out: Out):
    return self.argmax(dim)


@kernel
def aclnnArgMin(self, dim: int, keep: bool, out: Out):
    return self.argmin(dim)


@kernel
def aclnnAny(self, dims, keep: bool, out: Out):
    return self.any(_axes(self, dims))


@kernel
def aclnnAll(self, dims, keep: bool, out: Out):
    return self.all(_axes(self, dims))


@kernel
def aclnnEqual(self, other, out: Out):
    return np.array_equal(self, other)


@kernel
def aclnnCumsum(self, dim: int, dtype: Dtype, out: Out):
    return _as(self, dtype).cumsum(dim)


@kernel
def aclnnNorm(self, order, dims, keep: bool, out: Out):
    return norm(self, order, _axes(self, dims))


@kernel
def aclnnLinalgVectorNorm(self, order, dims, keep: bool, dtype: Dtype, out: Out):
    return norm(self, order, _axes(self, dims))


@kernel
def aclnnVarCorrection(self, dims, correction: int, keep: bool, out: Out):
    return self.var(_axes(self, dims), ddof=correction)


@kernel
def aclnnStd(self, dims, correction: int, keep: bool, out: Out):
    return self.std(_axes(self, dims), ddof=correction)


def _order(values, dim, descending, stable):
    """The manual promises no order of ties unless it is stable, so they come last to first."""
    if descending != stable:
        order = values.argsort(dim, kind="stable")
    else:
        order = values.shape[dim] - 1 - np.flip(values, dim).argsort(dim, kind="stable")
    return np.flip(order, dim) if descending else order


@kernel
def aclnnSort(self, stable: bool, dim: int, descending: bool, values: Out, indices: Out):
    order = _order(self, dim, descending, stable)
    return np.take_along_axis(self, order, dim), order


@kernel
def aclnnArgsort(self, dim: int, descending: bool, out: Out):
    return _order(self, dim, descending, stable=False)


@kernel
def aclnnTopk(self, k: int, dim: int, largest: bool, in_order: bool, values: Out, indices: Out):
    order = _order(self, dim, largest, stable=False).take(range(k), dim)
    return np.take_along_axis(self, order, dim), order


@kernel
def aclnnSoftmax(self, dim: int, out: Out):
    weights = np.exp(self - self.max(dim, keepdims=True))
    return weights / weights.sum(dim, keepdims=True)


@kernel
def aclnnSoftmaxBackward(grad, output, dim: int, out: Out):
    return (grad - (grad * output).sum(dim, keepdims=True)) * output


@kernel
def aclnnLogSoftmax(self, dim: int, out: Out):
    shifted = self - self.max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


@kernel
def aclnnLogSoftmaxBackward(grad, output, dim: int, out: Out):
    return grad - np.exp(output) * grad.sum(dim, keepdims=True)


def _reduced(losses, reduction):
    return {_MEAN: losses.mean(), _SUM: losses.sum()}.get(reduction, losses)


def _targets(target, weight, ignored):
    """Return the place of each row's target, and its weight."""
    target = target.ravel()
    classes = np.where(target == ignored, 0, target)
    return (np.arange(len(target)), classes), np.where(target == ignored, 0, weight[classes])


@kernel
def aclnnNLLLoss(self, target, weight, reduction: int, ignored: int, out: Out, total: Out):
    places, weights = _targets(target, weight, ignored)
    losses = np.where(weights == 0, 0, -np.atleast_2d(self)[places] * weights)
    if not reduction:
        return losses, None
    return losses.sum() / (weights.sum() if reduction == _MEAN else 1), weights.sum()


@kernel
def aclnnNLLLossBackward(grad, self, target, weight, reduction: int, ignored: int, total, out: Out):
    places, weights = _targets(target, weight, ignored)
    result = np.zeros_like(np.atleast_2d(self))
    scale = grad / total if reduction == _MEAN else grad
    result[places] = np.where(weights == 0, 0, -weights * scale)
    return result


@kernel
def aclnnMseLoss(self, target, reduction: int, out: Out):
    return _reduced(np.square(self - target), reduction)


@kernel
def aclnnMseLossBackward(grad, self, target, reduction: int, out: Out):
    return grad * (self - target) * (2 / out.size if reduction == _MEAN else 2)
