"""The fused cross entropies, and the losses whose gradients are operators of torch_npu's own."""

import numpy as np

from tests.cann.kernels.fused_activations import log_softmax, sigmoid
from tests.cann.registry import Out, aclop, kernel

NONE, MEAN, SUM, BATCH_MEAN = range(4)


def _targets(target, weight, classes, ignored):
    """Return which rows count, their classes, each class's weight and each row's."""
    counted = target != ignored
    target = np.where(counted, target, 0)
    weight = np.ones(classes, np.float32) if weight is None else weight
    return counted, target, weight, weight[target] * counted


@kernel
def aclnnCrossEntropyLoss(
    x, target, weight, reduction: str, ignored: int, smoothing: float, zloss_scale: float,
    returns_zloss: bool, loss: Out, log_prob: Out, zloss: Out, lse: Out,
):  # fmt: skip
    """The manual says that the z-loss arguments have no effect, so its outputs stay unwritten."""
    rows, classes = x.shape
    counted, target, weight, row_weight = _targets(target, weight, classes, ignored)
    logs = log_softmax(x)
    losses = -logs[np.arange(rows), target] * row_weight * (1 - smoothing)
    if smoothing:
        losses -= (logs * weight).sum(-1) * (smoothing / classes)
    losses = np.where(counted, losses, 0)
    if reduction != "none":
        losses = losses.sum() / (row_weight.sum() if reduction == "mean" else 1)
    return losses, logs, None, None


@kernel
def aclnnCrossEntropyLossGrad(
    grad, log_prob, target, weight, grad_zloss, lse, reduction: str, ignored: int,
    smoothing: float, zloss_scale: float, out: Out,
):  # fmt: skip
    rows, classes = log_prob.shape
    counted, target, weight, row_weight = _targets(target, weight, classes, ignored)
    grad = grad.ravel() / (row_weight.sum() if reduction == "mean" else 1) * counted
    picked, probability = grad * (1 - smoothing) * row_weight, np.exp(log_prob)
    gradient = probability * picked[:, None]
    gradient[np.arange(rows), target] -= picked
    if smoothing:
        spread = grad[:, None] * (smoothing / classes) * weight
        gradient += probability * spread.sum(-1, keepdims=True) - spread
    return gradient


@aclop
def SoftmaxCrossEntropyWithLogits(x, labels):
    """The second output is the gradient, provided that each row of labels sums to 1."""
    logs = log_softmax(x)
    return -(labels * logs).sum(-1), np.exp(logs) - labels


def _divisor(terms, reduction):
    return {MEAN: terms.size, BATCH_MEAN: len(np.atleast_1d(terms))}.get(reduction, 1)


def _reduced(terms, reduction):
    return terms if reduction == NONE else terms.sum() / _divisor(terms, reduction)


@kernel
def aclnnL1Loss(x, target, reduction: int, out: Out):
    return _reduced(np.abs(x - target), reduction)


@kernel
def aclnnL1LossBackward(grad, x, target, reduction: int, out: Out):
    signs = np.float32(x > target) - np.float32(x < target)
    return signs * grad / _divisor(signs, reduction)


@kernel
def aclnnKlDiv(x, target, reduction: int, is_log: bool, out: Out):
    if is_log:
        return _reduced(np.exp(target) * (target - x), reduction)
    return _reduced(np.where(target == 0, 0, target * (np.log(target) - x)), reduction)


@kernel
def aclnnKlDivBackward(grad, x, target, reduction: int, is_log: bool, out: Out):
    return -(np.exp(target) if is_log else target) * grad / _divisor(x, reduction)


@kernel
def aclnnKlDivTargetBackward(grad, x, target, reduction: int, is_log: bool, out: Out):
    """A target of 0 gives NaN."""
    if x.shape != target.shape:
        raise NotImplementedError("a target that is broadcast")
    grad = grad / _divisor(x, reduction)
    if is_log:
        return grad * (target - x) * np.exp(target) + grad * np.exp(target)
    return grad * np.log(target) - grad * x + grad * target / target


def _positive_share(target, positive_weight):
    return target if positive_weight is None else target * positive_weight


@kernel
def aclnnBinaryCrossEntropyWithLogits(x, target, weight, positive_weight, reduction: int, out: Out):
    positive = _positive_share(target, positive_weight)
    terms = positive * np.logaddexp(-x, 0) + (1 - target) * np.logaddexp(x, 0)
    return _reduced(terms if weight is None else terms * weight, reduction)


@kernel
def aclnnBinaryCrossEntropyWithLogitsBackward(
    grad, x, target, weight, positive_weight, reduction: int, out: Out
):
    positive = _positive_share(target, positive_weight)
    slope = (positive + 1 - target) * sigmoid(x) - positive
    return (slope if weight is None else slope * weight) * grad / _divisor(x, reduction)
