"""Runs a script with a fault in torch_npu's own code, above kernels that are right.

Usage: wrapper_faults.py FAULT SCRIPT [ARGUMENT...]

    inverted_mask            `scaled_dot_product_attention` hides the keys that should be seen.
    derivative:aten::matmul  This operator's derivative halves the gradient of its first input.
"""

import importlib
import runpy
import sys
import warnings

import torch

KEY = "AutogradPrivateUse1"


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return grad / 2


def inverted_attention(keys, query, key, value, *ignored, **options):
    hidden = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(-1)
    return torch.ops.npu.npu_fusion_attention(
        query, key, value, query.shape[1], "BNSD", atten_mask=hidden, scale=query.shape[3] ** -0.5
    )[0]


def plant(fault):
    """Return the library that holds the fault."""
    name, kernel = "aten::scaled_dot_product_attention", inverted_attention
    if fault != "inverted_mask":
        name = fault.removeprefix("derivative:")
        honest = torch.library.get_kernel(name, KEY)

        def kernel(keys, first, *args, **kwargs):
            return honest.call_boxed(keys, HalvedGradient.apply(first), *args, **kwargs)

    library = torch.library.Library(name.partition("::")[0], "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        library.impl(name, kernel, KEY, with_keyset=True)
    return library


if __name__ == "__main__":
    importlib.import_module("torch_npu")
    _, fault, *sys.argv = sys.argv
    library = plant(fault)
    runpy.run_path(sys.argv[0], run_name="__main__")
