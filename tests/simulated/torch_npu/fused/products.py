"""Matrix products and changes of layout."""

import itertools

import torch

from torch_npu import chip
from torch_npu.fused.registry import kernel

_GROUPED = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, {})"
    " -> Tensor[]"
)


def _product(left, right):
    return (left.float() @ right.float()).to(left.dtype)


@kernel("aten::matmul")
def matmul(self, other):
    return _product(self, other)


@kernel("aten::matmul_backward")
def matmul_backward(grad, self, other, mask):
    """As in op-plugin, autograd is left to sum over broadcast axes, unless a factor is a matrix."""
    left, right = _without_leading_ones(self), _without_leading_ones(other)
    a, b = self, other
    if other.dim() == 1:
        right = b = other[:, None]
        grad = grad[..., None]
    if self.dim() == 1:
        left = a = self[None]
        grad = grad.unsqueeze(-2)
    grads = [None, None]
    if mask[0] and left.dim() == 2 < b.dim():
        rows = grad.movedim(-2, 0).flatten(1)
        grads[0] = _product(rows, b.mT.flatten(0, -2)).reshape(self.shape)
    elif mask[0]:
        grads[0] = _product(grad, b.mT)
    if mask[1] and right.dim() == 2 < a.dim():
        grads[1] = _product(a.flatten(0, -2).T, grad.flatten(0, -2)).reshape(other.shape)
    elif mask[1]:
        product = _product(a.mT, grad)
        grads[1] = product.squeeze(-1) if other.dim() == 1 else product
    return tuple(grads)


def _without_leading_ones(tensor):
    while tensor.dim() > 2 and len(tensor) == 1:
        tensor = tensor[0]
    return tensor


@kernel("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(input, weight, bias):
    return (input.float() @ weight.float().T + (0 if bias is None else bias)).to(input.dtype)


@kernel("npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)")
def linear_backward(grad, input, weight):
    return _product(grad, weight), _product(grad.T, input)


@kernel(
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor"
)
def confusion_transpose(self, perm, shape, transpose_first):
    moved = (
        self.permute(perm).reshape(shape) if transpose_first else self.reshape(shape).permute(perm)
    )
    return moved.clone(memory_format=torch.contiguous_format)


@kernel(
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape,"
    " bool transpose_first) -> Tensor"
)
def confusion_transpose_backward(grad, perm, shape, transpose_first):
    result = grad.new_empty(shape)
    sources = torch.arange(grad.numel()).view(shape)
    forward_shape = [grad.shape[perm.index(i)] for i in range(len(perm))] if transpose_first else -1
    sources = confusion_transpose(sources, perm, forward_shape, not transpose_first)
    result.view(-1)[sources.flatten()] = grad.flatten()
    return result


@kernel(
    "npu_grouped_matmul"
    + _GROUPED.format(
        "Tensor",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
        " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    "npu_grouped_matmul.List" + _GROUPED.format("int[]", "ScalarType? output_dtype=None"),
)
def grouped_matmul(x, weight, bias, group_list, split_item, group_type, group_list_type):
    splits_inner_axis = group_type == 2
    weights = list(weight[0]) if weight[0].dim() == 3 else weight
    biases = list(bias[0]) if bias and bias[0].dim() == 2 else bias
    if group_list is not None and len(x) == 1:
        bounds = [int(n) for n in group_list]
        ends = list(itertools.accumulate(bounds)) if group_list_type == 1 else bounds
        x = x[0].tensor_split(ends, dim=int(splits_inner_axis))[:-1]
        if splits_inner_axis:
            weights = weight[0].tensor_split(ends)[:-1]
    outputs = [
        linear(chip.cube_input(rows, "MATMUL"), chip.cube_input(matrix, "MATMUL").T, shift)
        for rows, matrix, shift in zip(x, weights, biases or [None] * len(x), strict=True)
    ]
    if split_item in (2, 3):
        return [torch.stack(outputs) if splits_inner_axis else torch.cat(outputs)]
    return outputs
