"""Rotary position embedding: `x * cos + turned(x) * sin`."""

from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_INTERLEAVE_HALF = "interleave-half"


def turned(x: Tensor, mode: str) -> Tensor:
    """Turn each pair of features by a quarter of a circle. The mode says which are pairs."""
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    if mode == "quarter":
        return torch.cat([turned(half, "half") for half in x.chunk(2, -1)], -1)
    raise NotJudged(f"the reference does not know the rotary mode {mode!r}")


def _paired(a: Arguments) -> tuple[Tensor, str]:
    """Return the input and its mode. One mode first moves the odd features behind the even ones."""
    if a.rotary_mode == _INTERLEAVE_HALF:
        return torch.cat([a.self[..., ::2], a.self[..., 1::2]], -1), "half"
    return a.self, a.rotary_mode


def _forward(a: Arguments) -> Any:
    if a.rotate is not None:
        return a.self * a.r1 + (a.self @ a.rotate) * a.r2
    x, mode = _paired(a)
    return x * a.r1 + turned(x, mode) * a.r2


def _backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, mode = _paired(a)
    grad_x = a.grad * a.r1 - turned(a.grad * a.r2, mode)
    if a.rotary_mode == _INTERLEAVE_HALF:
        grad_x = torch.stack(grad_x.chunk(2, -1), -1).flatten(-2)
    return (
        grad_x,
        (a.grad * x).sum_to_size(a.r1.shape),
        (a.grad * turned(x, mode)).sum_to_size(a.r2.shape),
    )


SPECS = {
    "npu.npu_rotary_mul": OperatorSpec(
        takes("self r1 r2", rotary_mode="half", rotate=None), ("self",), Rule(reference=_forward)
    ),
    # The gradients of the cosine and sine are always allocated, but not always filled. Their dtype
    # depends on the kernel that the release chooses.
    "npu.npu_rotary_mul_backward": OperatorSpec(
        takes("grad self r1 r2", rotary_mode="half"),
        ("self", None, None),
        Rule(reference=_backward),
        on_demand={1: "r1", 2: "r2"},
    ),
}
