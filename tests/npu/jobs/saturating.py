"""Scenes for the first 910, which has no infinities and no HF32."""

import torch

from tests.npu.jobs.stage import perform
from tests.npu.jobs.ways import products


def overflow():
    large = torch.full((40,), 6e4).half().npu()
    clamped = large * 2
    clamped.sqrt()
    raised = torch.npu.get_npu_overflow_flag()
    torch.npu.clear_npu_overflow_flag()
    infinite = torch.full((8, 8), torch.inf).npu()
    infinite[:, ::2].gt(0)
    return clamped[0].item(), raised, torch.npu.get_npu_overflow_flag()


def scaler():
    """Return whether the overflow was found, and a gradient, which is then left scaled."""
    grad, found = torch.full((40,), 2.0**15).npu(), torch.zeros(1).npu()
    grad.half().mul(4)
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, torch.full((1,), 0.5).npu())
    return found.item(), grad[0].item()


def watched():
    """Return whether the flag is set by gradients that are finite, though their squares are not."""
    model = torch.nn.Linear(4, 4, bias=False).npu()
    model(torch.ones(2, 4).npu())
    torch.npu.clear_npu_overflow_flag()
    model.weight.mul(1e30).sum().backward()
    return torch.npu.get_npu_overflow_flag()


if __name__ == "__main__":
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    perform({"products": products, "overflow": overflow, "scaler": scaler, "watched": watched})
