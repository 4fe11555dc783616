"""Rotary position embedding: `x * cos + turned(x) * sin`."""

from typing import Any

import torch
from torch import Tensor

from probe_server.replay.reference import Reference, takes
from probe_server.replay.rule import NotJudged, Rule
from probe_server.replay.schemas import Arguments


def turned(x: Tensor, mode: str) -> Tensor:
    """Turn each pair of features by a quarter of a circle. The mode says which are pairs."""
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    raise NotJudged(f"the reference does not know the rotary mode {mode!r}")


def _forward(a: Arguments) -> Any:
    rotated = turned(a.self, a.rotary_mode) if a.rotate is None else a.self @ a.rotate
    return a.self * a.r1 + rotated * a.r2


def _backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    return (
        a.grad * a.r1 - turned(a.grad * a.r2, a.rotary_mode),
        (a.grad * a.self).sum_to_size(a.r1.shape),
        (a.grad * turned(a.self, a.rotary_mode)).sum_to_size(a.r2.shape),
    )


REFERENCES = {
    "npu.npu_rotary_mul": Reference(
        takes("self r1 r2", rotary_mode="half", rotate=None), ("self",), Rule(reference=_forward)
    ),
    # The gradients of the cosine and sine are always allocated, but not always filled. Their dtype
    # depends on the kernel that the release chooses.
    "npu.npu_rotary_mul_backward": Reference(
        takes("grad self r1 r2", rotary_mode="half"),
        ("self", None, None),
        Rule(reference=_backward),
        on_demand={1: "r1", 2: "r2"},
    ),
}
