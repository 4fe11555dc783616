"""Makes the arguments of the cases."""

import torch

npu = torch.ops.npu


class Maker:
    """Makes a case's tensors on the device."""

    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)
        self.other_dtype = torch.bfloat16 if dtype == "float16" else torch.float16

    def __call__(self, *shape, grad=True, dtype=None):
        return torch.randn(shape).to(dtype or self.dtype).npu().requires_grad_(grad)

    def of(self, values):
        return values.to(self.dtype).npu()

    def fixed(self, *shape):
        return self(*shape, grad=False)

    def hidden(self, *shape):
        """A mask that leaves each row its first key."""
        return (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False).npu()


def on_device(values):
    return torch.tensor(values).npu()


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
