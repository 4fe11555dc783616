"""The device's own kernels. Each computes in float32, and rounds once to its output's dtype."""

from torch_npu.fused import (  # noqa: F401
    activations,
    adam,
    attention,
    dropout,
    housekeeping,
    losses,
    norms,
    products,
    routing,
)
from torch_npu.fused.registry import install

__all__ = ["install"]
