"""Cross entropy."""

import torch

from torch_npu.fused.registry import kernel

_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0,"
    " float lse_square_scale_for_zloss=0.0"
)


def _shares(shape, target, weight, reduction, ignore_index, label_smoothing):
    """Return how much each log-probability counts in the loss."""
    rows, classes = shape
    weight = torch.ones(classes) if weight is None else weight.float()
    counted = target != ignore_index
    chosen = target * counted
    shares = torch.full((rows, classes), label_smoothing / classes)
    shares[torch.arange(rows), chosen] += 1 - label_smoothing
    shares *= weight * counted[:, None]
    return shares / weight[chosen][counted].sum() if reduction == "mean" else shares


@kernel(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS},"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def cross_entropy(input, target, weight, reduction, ignore_index, label_smoothing):
    log_prob = input.float().log_softmax(-1)
    shares = _shares(input.shape, target, weight, reduction, ignore_index, label_smoothing)
    loss = -(shares * log_prob).sum(-1)
    loss = loss if reduction == "none" else loss.sum(0, keepdim=True)
    return loss.to(input.dtype), log_prob.to(input.dtype), input.new_empty(0), input.new_empty(0)


@kernel(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,"
    f" Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS})"
    " -> Tensor"
)
def cross_entropy_backward(
    grad_loss, log_prob, target, weight, reduction, ignore_index, label_smoothing
):
    shares = _shares(log_prob.shape, target, weight, reduction, ignore_index, label_smoothing)
    slope = log_prob.float().exp() * shares.sum(-1, keepdim=True) - shares
    return (slope * grad_loss.float().reshape(-1, 1)).to(log_prob.dtype)
