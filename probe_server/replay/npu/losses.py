"""Cross entropy, and the backward kernels that torch_npu has for PyTorch's own losses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.npu.activations import sigmoid
from probe_server.replay.rule import OperatorSpec, Rule, one_result, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling

_MEAN = 1  # ATen's code for that reduction.
_BY_ROW = ("input", "labels", "counted")
_STRIP = 1 << 20


def _log_softmax(logits: Tensor) -> Tensor:
    """As the manual has it, which loses more to rounding than subtracting the peak first."""
    peak = logits.amax(-1, keepdim=True)
    return logits - (peak + (logits - peak).exp().sum(-1, keepdim=True).log())


def _with_labels(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `counted`, which marks the rows not ignored, and `labels`, which all index a class."""
    if "labels" in a:  # A block of a call that was prepared whole.
        return a
    if a.reduction not in ("mean", "sum", "none"):
        raise NotJudged(f"the reference does not know the reduction {a.reduction!r}")
    counted = a.target != a.ignore_index
    labels = a.target.long().masked_fill(~counted, 0)
    classes = (a.input if "input" in a else a.log_prob).shape[-1]
    if ((labels < 0) | (labels >= classes)).any():
        raise NotJudged("a target is not a class, so no value is specified")
    if a.reduction == "mean" and not counted.any():
        raise NotJudged("every target is ignored, so no mean is specified")
    return a.replaced(counted=counted, labels=labels)


def _weights(a: Arguments, log_prob: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight of each class, and of each row."""
    classes = log_prob.new_ones(log_prob.shape[-1]) if a.weight is None else a.weight
    return classes, classes[a.labels].masked_fill(~a.counted, 0)


def _row_losses(a: Arguments) -> tuple[Tensor, Tensor]:
    log_prob, smoothing = _log_softmax(a.input), a.label_smoothing
    classes, rows = _weights(a, log_prob)
    loss = -log_prob.gather(-1, a.labels[:, None])[:, 0] * rows
    if smoothing:
        loss = loss * (1 - smoothing) - (log_prob * classes).mean(-1) * smoothing
    return loss.masked_fill(~a.counted, 0), log_prob


def _cross_entropy(a: Arguments) -> tuple[Any, ...]:
    if a.get("tiled_by") == "log_prob":
        return None, _log_softmax(a.input), None, None
    if a.get("tiled_by") == "loss":  # It needs every row, but only a few of them at a time.
        step = max(_STRIP // a.input.shape[-1], 1)
        strips = zip(*(a[name].split(step) for name in _BY_ROW), strict=True)
        parts = (a.replaced(**dict(zip(_BY_ROW, strip, strict=True))) for strip in strips)
        loss, log_prob = torch.cat([_row_losses(part)[0] for part in parts]), None
    else:
        loss, log_prob = _row_losses(a)
    rows = _weights(a, a.input)[1]
    if a.reduction != "none":
        loss = loss.sum(0, keepdim=True)
    return loss / rows.sum() if a.reduction == "mean" else loss, log_prob, None, None


def _cross_entropy_backward(a: Arguments) -> Any:
    classes, rows = _weights(a, a.log_prob)
    total = _weights(a.replaced(**a.get("batch", {})), a.log_prob)[1].sum()
    grad = a.grad_loss / total if a.reduction == "mean" else a.grad_loss
    wanted = torch.zeros_like(a.log_prob).scatter(-1, a.labels[:, None], rows[:, None])
    mass = rows[:, None]
    if smoothing := a.label_smoothing:
        wanted = wanted * (1 - smoothing) + classes * (smoothing / len(classes))
        mass = wanted.sum(-1, keepdim=True)
    grad_input = (a.log_prob.exp() * mass - wanted) * grad.reshape(-1, 1)
    return grad_input.masked_fill(~a.counted[:, None], 0)


def _by_row(a: Arguments, observed: list[Any], output: int, **extra: Any) -> Tiling:
    names = dict.fromkeys((*_BY_ROW, "log_prob", "grad_loss"), 0)
    axis = Axis(len(a.target), names, {output: 0})
    return Tiling([axis], (output,), shared_arguments=lambda: _with_labels(a, observed) | extra)


def _forward_tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    loss = _by_row(a, observed, 0, tiled_by="loss")
    loss = loss if a.reduction == "none" else replace(loss, axes=())
    return [loss, _by_row(a, observed, 1, tiled_by="log_prob")]


def _backward_tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """A mean's divisor comes from the labels of the whole batch."""
    whole = _with_labels(a, observed)
    return [_by_row(a, observed, 0, batch={"labels": whole.labels, "counted": whole.counted})]


def _per_element(a: Arguments) -> Any:
    """Return the gradient that reaches each element of a loss before its reduction."""
    shape = torch.broadcast_shapes(a.self.shape, a.target.shape)
    grad = a.grad_output / shape.numel() if a.reduction == _MEAN else a.grad_output
    return grad.expand(torch.broadcast_shapes(grad.shape, shape))


def _kl_div_backward(a: Arguments) -> Any:
    target = a.target.exp() if a.log_target else a.target
    return (-target * _per_element(a)).sum_to_size(a.self.shape)


def _kl_div_target_backward(a: Arguments) -> Any:
    if a.log_target:
        slope = (a.target - a.self + 1) * a.target.exp()
    else:
        slope = (a.target.log() - a.self + 1).masked_fill(a.target == 0, 0)
    return (slope * _per_element(a)).sum_to_size(a.target.shape)


def _without_zero_targets(a: Arguments, outputs: list[Any]) -> list[Any]:
    """There is no derivative at 0. CANN's kernels divide 0 by 0 there, as PyTorch does."""
    return outputs if a.log_target else [outputs[0].masked_fill(a.target == 0, 0)]


def _l1_loss_backward(a: Arguments) -> Any:
    grad = _per_element(a)
    below, above = a.self < a.target, a.self > a.target  # A NaN is neither.
    return torch.where(below, -grad, grad).masked_fill(~(below | above), 0)


def _binary_cross_entropy_backward(a: Arguments) -> Any:
    positive = a.target if a.pos_weight_opt is None else a.target * a.pos_weight_opt
    grad = ((positive + 1 - a.target) * sigmoid(a.self) - positive) * _per_element(a)
    return grad if a.weight_opt is None else grad * a.weight_opt


_OPTIONS = {
    "reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0,
    "lse_square_scale_for_zloss": 0.0,
}  # fmt: skip
_KL_DIV = takes("grad_output self target", reduction=_MEAN, log_target=False)

SPECS = {
    # The manual says that z-loss is not supported.
    "npu.npu_cross_entropy_loss": OperatorSpec(
        takes("input target", weight=None, **_OPTIONS, return_zloss=False),
        ("input", "input", None, None),
        Rule(prepare=_with_labels, reference=_cross_entropy, tilings=_forward_tilings),
        unsupported=("lse_square_scale_for_zloss", "return_zloss"),
        working_dtype=torch.float32,  # ops-nn's loss/cross_entropy_loss casts only its outputs.
    ),
    "npu.npu_cross_entropy_loss_backward": OperatorSpec(
        takes(
            "grad_loss log_prob target",
            weight=None,
            grad_zloss=None,
            lse_for_zloss=None,
            **_OPTIONS,
        ),
        ("grad_loss",),
        Rule(prepare=_with_labels, reference=_cross_entropy_backward, tilings=_backward_tilings),
        unsupported=("lse_square_scale_for_zloss",),
    ),
    "npu.npu_softmax_cross_entropy_with_logits": one_result(
        takes("self labels"), "self", lambda a: -(_log_softmax(a.self) * a.labels).sum(-1)
    ),
    # As in TensorFlow's kernel of this name, each row of labels is taken to add up to 1.
    "npu.npu_softmax_cross_entropy_with_logits_backward": one_result(
        takes("grad self labels"),
        "self",
        lambda a: (a.self.softmax(-1) - a.labels) * a.grad[..., None],
    ),
    "npu.kl_div_backward": one_result(_KL_DIV, "self", _kl_div_backward),
    "npu.kl_div_target_backward": one_result(
        _KL_DIV, "target", _kl_div_target_backward, invariant=_without_zero_targets
    ),
    # Its dtype is the input's or the promoted one, by the kernel that the release chooses.
    "npu.l1_loss_backward": one_result(
        takes("grad_output self target reduction"), None, _l1_loss_backward
    ),
    "npu.npu_binary_cross_entropy_with_logits_backward": one_result(
        takes("grad_output self target weight_opt pos_weight_opt reduction"),
        "target",
        _binary_cross_entropy_backward,
    ),
}
