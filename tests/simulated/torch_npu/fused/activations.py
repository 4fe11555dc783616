"""Activations, gates, the rotary embedding and the masked softmax."""

import torch
from torch.nn import functional

from torch_npu.fused.registry import kernel

aten = torch.ops.aten
_FAST_GELU_SLOPE = 1.702
_HIDDEN_SCORE = -10000.0


@kernel("fast_gelu(Tensor self) -> Tensor", "npu_fast_gelu(Tensor self) -> Tensor")
def fast_gelu(self):
    x = self.float()
    return (x / (1 + torch.exp(-_FAST_GELU_SLOPE * x))).to(self.dtype)


@kernel("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
def fast_gelu_backward(grad, self):
    return aten.silu_backward(grad.float(), _FAST_GELU_SLOPE * self.float()).to(self.dtype)


@kernel("npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
def gelu(self, approximate):
    return functional.gelu(self.float(), approximate=approximate).to(self.dtype)


@kernel("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def gelu_backward(grad_output, self, approximate):
    grad = aten.gelu_backward(grad_output.float(), self.float(), approximate=approximate)
    return grad.to(self.dtype)


@kernel("npu_silu(Tensor self) -> Tensor")
def silu(self):
    return functional.silu(self.float()).to(self.dtype)


@kernel("npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor")
def silu_backward(grad_output, x0):
    return aten.silu_backward(grad_output.float(), x0.float()).to(x0.dtype)


@kernel("npu_mish(Tensor self) -> Tensor")
def mish(self):
    return functional.mish(self.float()).to(self.dtype)


@kernel("npu_mish_backward(Tensor grad, Tensor input) -> Tensor")
def mish_backward(grad, input):
    return aten.mish_backward(grad.float(), input.float()).to(input.dtype)


@kernel("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def swiglu(self, dim):
    gate, up = self.float().chunk(2, dim)
    return (functional.silu(gate) * up).to(self.dtype)


@kernel("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def swiglu_backward(grad_output, self, dim):
    (gate, up), grad = self.float().chunk(2, dim), grad_output.float()
    halves = aten.silu_backward(grad * up, gate), grad * functional.silu(gate)
    return torch.cat(halves, dim).to(self.dtype)


@kernel(
    "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)"
    " -> (Tensor, Tensor)"
)
def geglu(self, dim, approximate, activate_left):
    gate, up = self.float().chunk(2, dim)[:: 1 if activate_left else -1]
    activated = gelu(gate, "tanh" if approximate else "none")
    return (activated * up).to(self.dtype), activated.to(self.dtype)


@kernel(
    "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1,"
    " bool activate_left=False) -> Tensor"
)
def geglu_grad(grad_output, self, gelu, dim, approximate, activate_left):
    order, grad = 1 if activate_left else -1, grad_output.float()
    gate, up = self.float().chunk(2, dim)[::order]
    halves = gelu_backward(grad * up, gate, "tanh" if approximate else "none"), grad * gelu
    return torch.cat(halves[::order], dim).to(self.dtype)


def _quarter_turn(x, mode):
    size = x.shape[-1]
    index = torch.arange(size)
    if mode == "half":
        partner, leads = (index + size // 2) % size, index < size // 2
    else:
        partner, leads = index ^ 1, index % 2 == 0
    return torch.where(leads, -x[..., partner], x[..., partner])


@kernel(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor"
)
def rotary_mul(self, r1, r2, rotary_mode, rotate):
    x = self.float()
    turned = _quarter_turn(x, rotary_mode) if rotate is None else x @ rotate.float()
    return (x * r1.to(self.dtype) + turned * r2.to(self.dtype)).to(self.dtype)


@kernel(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2,"
    " str rotary_mode='half') -> (Tensor, Tensor, Tensor)"
)
def rotary_mul_backward(grad, self, r1, r2, rotary_mode):
    x, g = self.float(), grad.float()
    dx = g * r1.to(self.dtype) - _quarter_turn(g * r2.to(self.dtype), rotary_mode)
    if r1.requires_grad or r2.requires_grad:
        dr1 = (g * x).sum_to_size(r1.shape)
        dr2 = (g * _quarter_turn(x, rotary_mode)).sum_to_size(r2.shape)
    else:  # The real kernel leaves them as they were allocated.
        dr1, dr2 = torch.full(r1.shape, 77.0), torch.full(r2.shape, 77.0)
    return dx.to(self.dtype), dr1.to(self.dtype), dr2.to(self.dtype)


@kernel(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False)"
    " -> Tensor"
)
def scaled_masked_softmax(x, mask, scale):
    return torch.where(mask, _HIDDEN_SCORE, x.float() * scale).softmax(-1).to(x.dtype)


@kernel(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,"
    " bool fixed_triu_mask) -> Tensor"
)
def scaled_masked_softmax_backward(y_grad, y, mask, scale):
    grad = aten._softmax_backward_data(y_grad.float(), y.float(), -1, torch.float32)
    return torch.where(mask, 0.0, grad * scale).to(y.dtype)
