"""A second opinion on an error in a 16-bit call, which uses nothing of the server's replay."""

import torch

from probe_proto.call import Tensor, leaves
from probe_proto.torch_values import to_torch
from tests.support.planted_faults import rerun_all

# An alarm counts as true if the kernel errs this many times more than it needs to.
FACTOR = 4
_NARROW = (torch.bfloat16, torch.float16)


def excess(call):
    """Return the kernel's largest error over that of its own float32 kernel's rounded result."""
    actual = [to_torch(value) for value in leaves(call.result) if isinstance(value, Tensor)]
    single = rerun_all(call, lambda tensor, record: tensor.float())
    ratios = [0.0]
    narrow = next((t.dtype for t in map(to_torch, call.inputs) if t.dtype in _NARROW), None)
    for got, wide in zip(actual, single, strict=False):
        if narrow and got.is_floating_point() and got.shape == wide.shape and got.numel():
            error = (got.float() - wide).abs().nan_to_num(torch.inf).max()
            rounding = (wide.to(narrow).float() - wide).abs().max()
            ratios.append(float((error / rounding).nan_to_num(0, torch.inf)))
    return max(ratios)
