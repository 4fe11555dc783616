"""Real faults in the CPU kernels of torch 2.13.0, each of which is reported as an `error`.

Run this file to see which of them your release has.
"""

import torch
from torch.nn import functional

bf16 = torch.bfloat16
ones = torch.ones(4096, dtype=bf16)
index = torch.zeros(4096, dtype=torch.long)


def gradient(function, *shape, dtype=bf16):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    function(x).sum().backward()
    return x.grad.flatten()[0]


def layer_norm(bias):
    return functional.layer_norm(torch.randn(4096, 8, dtype=bf16), [8], ones[:8], bias)


def sample(x):
    corner = torch.full((1, *[1] * (x.dim() - 3), 4096, x.dim() - 2), -1.0, dtype=bf16)
    return functional.grid_sample(x, corner, align_corners=True)


def convolve(weight):
    return functional.conv2d(ones.half().view(-1, 1, 1, 1), weight)


# These keep a running sum in 16 bits. Each should give 4096, and stalls far below.
STALLED_SUMS = {
    "native_layer_norm_backward": lambda: gradient(layer_norm, 8),
    "embedding_dense_backward": lambda: gradient(lambda w: functional.embedding(index, w), 1, 1),
    "grid_sampler_2d_backward": lambda: gradient(sample, 1, 1, 2, 2),
    "grid_sampler_3d_backward": lambda: gradient(sample, 1, 1, 2, 2, 2),
    "convolution_backward": lambda: gradient(convolve, 1, 1, 1, 1, dtype=torch.float16),
    "index_put_": lambda: ones.new_zeros(1).index_put_([index], ones, accumulate=True),
    "_unsafe_masked_index_put_accumulate": lambda: (
        torch.ops.aten._unsafe_masked_index_put_accumulate(
            ones.new_zeros(1), ones.bool(), [index], ones
        )
    ),
}


def fused_sgd():
    """The weight is never updated."""
    weight = torch.nn.Parameter(ones.clone())
    weight.grad = ones.clone()
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return weight[0]


def fused_adam():
    """The update lands beside a weight that is a strided view."""
    memory = torch.zeros(4, 8)
    weight = torch.nn.Parameter(memory[:, :4])
    weight.grad = torch.ones(4, 4)
    torch.optim.Adam([weight], lr=1.0, fused=True).step()
    return memory[0, 4]


def attention():
    """The stride of the last dimension is ignored."""
    x = torch.tensor([1.0, 9.0]).repeat(1, 1, 4, 4)[..., ::2]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0].max()


def narrow_copy():
    """The strides of `out` are ignored."""
    out = torch.zeros(2, 2).t()
    return torch.narrow_copy(torch.arange(6.0).view(3, 2), 0, 0, 2, out=out)[0, 1]


def matrix_exp():
    """The result is NaN."""
    return torch.linalg.matrix_exp(4 * torch.eye(2, dtype=bf16))[0, 1]


# By operator: the function that shows its fault, and the value that is right.
FAULTS = {
    **{operator: (function, 4096) for operator, function in STALLED_SUMS.items()},
    "_fused_sgd_": (fused_sgd, 0.5),
    "_fused_adam_": (fused_adam, 0),
    "_scaled_dot_product_flash_attention_for_cpu": (attention, 1),
    "narrow_copy": (narrow_copy, 1),
    "linalg_matrix_exp": (matrix_exp, 0),
}

if __name__ == "__main__":
    for operator, (function, right) in FAULTS.items():
        print(f"{operator}: {function().item():g}, and should be {right}")
