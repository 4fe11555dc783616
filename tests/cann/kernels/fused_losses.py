"""The fused cross entropies."""

import numpy as np

from tests.cann.registry import Out, kernel


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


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
