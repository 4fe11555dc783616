"""The fault that `probe demo` plants: GELU's backward on the CPU always uses the tanh form.

The demo's reproducer gets a copy, named prepare.py, which stands in for the faulty device.
"""

import warnings

import torch


def faulty_gelu_backward(grad: torch.Tensor, x: torch.Tensor, **ignored: str) -> torch.Tensor:
    result = torch.empty_like(x)
    torch.ops.aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=result)
    return result


def plant() -> torch.library.Library:
    """Plant the fault. It lasts for as long as the result is kept."""
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch remarks on a kernel being replaced.
        kernels.impl("gelu_backward", faulty_gelu_backward, "CPU")
    return kernels


if __name__ == "__main__":
    planted = plant()
    print("prepare.py plants the demo's fault; delete it to see what a healthy device gives")
