"""RMS, layer and group norms. Each backward uses the saved statistics as given."""

from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay.npu.activations import swish, swish_derivative
from probe_server.replay.rule import OperatorSpec, Rule, one_result, takes
from probe_server.replay.schemas import Arguments


def _mean(x: Tensor, axes: int) -> Tensor:
    return x.mean(tuple(range(-axes, 0)), keepdim=True)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = (_mean(x * x, gamma.dim()) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def _add_rms_norm(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    total = a.x1 + a.x2
    return *rms_norm(total, a.gamma, a.epsilon), total


def _rms_norm_backward(a: Arguments) -> tuple[Tensor, Tensor]:
    axes = a.gamma.dim()
    rstd = _per_row(a.rstd, a.self, axes)
    normal, grad = a.self * rstd, a.dy * a.gamma
    grad_x = (grad - normal * _mean(grad * normal, axes)) * rstd
    return grad_x, (a.dy * normal).sum_to_size(a.gamma.shape)


def _per_row(statistic: Tensor, x: Tensor, axes: int) -> Tensor:
    return statistic.reshape(*x.shape[: x.dim() - axes], *[1] * axes)


def _standardize(x: Tensor, axes: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` at mean 0 and variance 1, with the mean and the reciprocal deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    rstd = (_mean(centred * centred, axes) + epsilon).rsqrt()
    return centred * rstd, mean, rstd


def _standardize_backward(grad: Tensor, normal: Tensor, rstd: Tensor, axes: int) -> Tensor:
    return (grad - _mean(grad, axes) - normal * _mean(grad * normal, axes)) * rstd


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _layer_norm_backward(a: Arguments, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x`, gamma and beta."""
    axes, shape = a.gamma.dim(), a.gamma.shape
    rstd = _per_row(a.rstd, x, axes)
    normal = (x - _per_row(a.mean, x, axes)) * rstd
    grad_x = _standardize_backward(dy * a.gamma, normal, rstd, axes)
    return grad_x, (dy * normal).sum_to_size(shape), dy.sum_to_size(shape)


def _layer_norm_eval(a: Arguments) -> Tensor:
    shape = a.normalized_shape
    weight, bias = (None if t is None else t.reshape(shape) for t in (a.weight, a.bias))
    return _affine(_standardize(a.input, len(shape), a.eps)[0], weight, bias)


def _add_layer_norm(a: Arguments) -> tuple[Any, ...]:
    total, axes = a.x1 + a.x2, a.gamma.dim()
    normal, mean, rstd = _standardize(total, axes, a.epsilon)
    output = _affine(normal, a.gamma, a.beta)
    return output, mean.flatten(-axes), rstd.flatten(-axes), total if a.additional_output else None


def _add_layer_norm_backward(a: Arguments) -> tuple[Tensor, ...]:
    dy = torch.zeros_like(a.x1) if a.dy_opt is None else a.dy_opt
    grad_x, grad_gamma, grad_beta = _layer_norm_backward(a, dy, a.x1 + a.x2)
    if a.dsum_opt is not None:
        grad_x = grad_x + a.dsum_opt
    return grad_x, grad_x, grad_gamma, grad_beta


def _sum_dtype(a: Arguments) -> Any:
    return a.x1.dtype if a.x1.dtype == a.x2.dtype else float32


def _deep_norm(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    normal, mean, rstd = _standardize(a.x * a.alpha + a.gx, a.gamma.dim(), a.epsilon)
    return mean, rstd, _affine(normal, a.gamma, a.beta)


def _deep_norm_backward(a: Arguments) -> tuple[Tensor, ...]:
    grad, grad_gamma, grad_beta = _layer_norm_backward(a, a.dy, a.x * a.alpha + a.gx)
    return grad * a.alpha, grad, grad_beta, grad_gamma


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x), groups, -1)


def _per_channel(a: Arguments) -> list[Any]:
    """Return the weight and the bias, shaped to broadcast against the input."""
    shape = (-1, *[1] * (a.input.dim() - 2))
    return [None if t is None else t.reshape(shape) for t in (a.weight, a.bias)]


def _group_norm_swish(a: Arguments, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    epsilon = 1e-5 if a.eps is None else a.eps
    normal, mean, rstd = _standardize(_in_groups(a.input, groups), 1, epsilon)
    output = _affine(normal.reshape(a.input.shape), *_per_channel(a))
    return swish(output, _slope(a)), mean.squeeze(-1), rstd.squeeze(-1)


def _group_norm_swish_backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias = _per_channel(a)
    # These are saved in the weight's dtype. Multiplying by one stands for that rounding.
    mean, rstd = a.mean[..., None] * 1.0, a.rstd[..., None] * 1.0
    grouped = (_in_groups(a.input, a.num_groups) - mean) * rstd
    normal = grouped.reshape(a.input.shape)
    grad = a.grad * swish_derivative(_affine(normal, weight, bias), _slope(a))
    grad_x = _standardize_backward(_in_groups(grad * weight, a.num_groups), grouped, rstd, 1)
    return (
        grad_x.reshape(a.input.shape),
        (grad * normal).sum_to_size(weight.shape).flatten(),
        grad.sum_to_size(bias.shape).flatten(),
    )


def _slope(a: Arguments) -> float:
    return 1.0 if a.get("swish_scale") is None else float(a.swish_scale)


SPECS = {
    "npu.npu_rms_norm": OperatorSpec(
        takes("self gamma", epsilon=1e-6),
        ("self", float32),
        Rule(reference=lambda a: rms_norm(a.self, a.gamma, a.epsilon)),
    ),
    "npu.npu_gemma_rms_norm": OperatorSpec(
        takes("self gamma", epsilon=1e-6),
        ("self", float32),
        Rule(reference=lambda a: rms_norm(a.self, a.gamma + 1, a.epsilon)),
    ),
    "npu.npu_add_rms_norm": OperatorSpec(
        takes("x1 x2 gamma", epsilon=1e-6), ("x1", float32, "x1"), Rule(reference=_add_rms_norm)
    ),
    "npu.npu_rms_norm_backward": OperatorSpec(
        takes("dy self gamma rstd"), ("self", float32), Rule(reference=_rms_norm_backward)
    ),
    "npu.npu_layer_norm_eval": one_result(
        takes("input normalized_shape", weight=None, bias=None, eps=1e-5), "input", _layer_norm_eval
    ),
    "npu.npu_add_layer_norm": OperatorSpec(
        takes("x1 x2 gamma beta", epsilon=1e-5, additional_output=False),
        (_sum_dtype, float32, float32, _sum_dtype),
        Rule(reference=_add_layer_norm),
    ),
    "npu.npu_add_layer_norm_backward": OperatorSpec(
        takes("dy_opt x1 x2 rstd mean gamma dsum_opt"),
        ("x1", "x1", float32, float32),
        Rule(reference=_add_layer_norm_backward),
    ),
    "npu.npu_deep_norm": OperatorSpec(
        takes("x gx beta gamma", alpha=0.3, epsilon=1e-6),
        (float32, float32, "x"),
        Rule(reference=_deep_norm),
    ),
    "npu.npu_deep_norm_backward": OperatorSpec(
        takes("dy x gx gamma mean rstd", alpha=0.3),
        ("x", "gx", float32, float32),
        Rule(reference=_deep_norm_backward),
    ),
    # The dtype of its statistics depends on the chip.
    "npu.npu_group_norm_silu": OperatorSpec(
        takes("input weight bias group", eps=1e-5),
        ("input", None, None),
        Rule(reference=lambda a: _group_norm_swish(a, a.group)),
    ),
    "npu.npu_group_norm_swish": OperatorSpec(
        takes("input num_groups weight bias", eps=1e-5, swish_scale=1.0),
        ("input", "weight", "weight"),
        Rule(reference=lambda a: _group_norm_swish(a, a.num_groups)),
    ),
    "npu.npu_group_norm_swish_grad": OperatorSpec(
        takes("grad input num_groups weight bias mean rstd grad_input_mask", swish_scale=1.0),
        ("input", "weight", "bias"),
        Rule(reference=_group_norm_swish_backward),
    ),
}
