"""RMS, layer and group norms."""

import torch
from torch.nn import functional

from torch_npu.fused.registry import kernel

aten = torch.ops.aten


def _wide(tensor):
    return None if tensor is None else tensor.float().contiguous()


def _axes(gamma):
    return list(range(-gamma.dim(), 0))


@kernel("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(self, gamma, epsilon):
    x = self.float()
    rstd = 1 / torch.sqrt((x * x).sum(_axes(gamma), keepdim=True) / gamma.numel() + epsilon)
    return (x * rstd * gamma).to(self.dtype), rstd


@kernel("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def gemma_rms_norm(self, gamma, epsilon):
    return rms_norm(self, gamma.float() + 1, epsilon)


@kernel(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(x1, x2, gamma, epsilon):
    total = x1.float() + x2
    y, rstd = rms_norm(total, gamma, epsilon)
    return y.to(x1.dtype), rstd, total.to(x1.dtype)


@kernel(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)"
)
def rms_norm_backward(dy, self, gamma, rstd):
    x, scaled = self.float(), dy.float() * gamma
    pull = (scaled * x).sum(_axes(gamma), keepdim=True) * rstd**3 / gamma.numel()
    return (scaled * rstd - x * pull).to(self.dtype), (dy * (x * rstd)).sum_to_size(gamma.shape)


@kernel(
    "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None,"
    " Tensor? bias=None, float eps=1e-05) -> Tensor"
)
def layer_norm_eval(input, normalized_shape, weight, bias, eps):
    y = functional.layer_norm(input.float(), normalized_shape, _wide(weight), _wide(bias), eps)
    return y.to(input.dtype)


@kernel(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05,"
    " bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def add_layer_norm(x1, x2, gamma, beta, epsilon):
    total = x1.float() + x2
    y, mean, rstd = aten.native_layer_norm(total, gamma.shape, _wide(gamma), _wide(beta), epsilon)
    return y.to(x1.dtype), mean, rstd, total.to(x1.dtype)


@kernel(
    "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean,"
    " Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)"
)
def add_layer_norm_backward(dy_opt, x1, x2, rstd, mean, gamma, dsum_opt):
    dy = torch.zeros(x1.shape) if dy_opt is None else _wide(dy_opt)
    dx, dgamma, dbeta = aten.native_layer_norm_backward(
        dy, x1.float() + x2, gamma.shape, mean, rstd, _wide(gamma), _wide(gamma), [True] * 3
    )
    dx = (dx if dsum_opt is None else dx + dsum_opt).to(x1.dtype)
    return dx, dx.clone(), dgamma, dbeta


@kernel(
    "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001)"
    " -> (Tensor, Tensor, Tensor)"
)
def group_norm_silu(input, weight, bias, group, eps):
    sizes = *input.shape[:2], input[0, 0].numel()
    y, mean, rstd = aten.native_group_norm(
        _wide(input), _wide(weight), _wide(bias), *sizes, group, eps
    )
    dtype = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    return functional.silu(y).to(input.dtype), mean.to(dtype), rstd.to(dtype)
