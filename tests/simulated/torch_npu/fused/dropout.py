"""Dropout, whose mask has one bit for each element, the lowest bit first."""

import torch

from torch_npu.fused.registry import kernel

_PADDED_TO_BITS = 128


@kernel("_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)", random=True)
def packed_dropout(self, p):
    bits = torch.rand(self.numel() + -self.numel() % _PADDED_TO_BITS) >= p
    mask = (bits.view(-1, 8) << torch.arange(8)).sum(-1).to(torch.uint8)
    return apply_mask(self, mask, p), mask


@kernel("npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor")
def apply_mask(grad_output, mask, p):
    index = torch.arange(grad_output.numel()).view(grad_output.shape)
    kept = (mask[index // 8] >> index % 8) & 1
    return (grad_output.float() * kept / (1 - p)).to(grad_output.dtype)


@kernel("aten::native_dropout")
def native_dropout(input, p, train):
    if p == 0 or train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(input), torch.zeros_like(input, dtype=torch.bool)
    return packed_dropout(input, p)


@kernel("aten::native_dropout_backward")
def native_dropout_backward(grad_output, mask, scale):
    if scale in (0, 1):
        return grad_output * scale
    return apply_mask(grad_output, mask, 1 - 1 / scale)
