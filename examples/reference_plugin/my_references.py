"""References for a team's own kernels. docs/devices.md explains them.

On the server's host: pip install ./examples/reference_plugin
"""

import torch


def soft_cap(x: torch.Tensor, cap: float = 30.0) -> torch.Tensor:
    """For the custom operator `mylib::soft_cap(Tensor x, float cap=30.) -> Tensor`."""
    if cap <= 0:
        raise NotImplementedError("the kernel is defined only for a positive cap")
    return (x / cap).tanh() * cap


def scale_rows(x: torch.Tensor, out: torch.Tensor, eps: float) -> torch.Tensor:
    """For a captured function that writes each row at length 1 to `out`, and returns the norms."""
    norms = (x * x).sum(-1, keepdim=True).sqrt()
    out.copy_(x / (norms + eps))
    return norms


REFERENCES = {"mylib.soft_cap": soft_cap, "custom.scale_rows": scale_rows}
