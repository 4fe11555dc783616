"""Rotary position embedding: `x * cos + turned(x) * sin`."""

from typing import Any

import torch
from torch import Tensor

from probe_server.replay.non_aten import Updated, shows_writes
from probe_server.replay.rule import OperatorSpec, Rule, one_result, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling, Tilings, along

INTERLEAVE_HALF = "interleave-half"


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


def _paired(x: Tensor, mode: str) -> tuple[Tensor, str]:
    """Return the input and its mode. One mode first moves the odd features behind the even ones."""
    if mode == INTERLEAVE_HALF:
        return torch.cat([x[..., ::2], x[..., 1::2]], -1), "half"
    return x, mode


def rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    x, mode = _paired(x, mode)
    return x * cos + turned(x, mode) * sin


def _partly_rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """The features beyond the tables' width pass through."""
    width = cos.shape[-1]
    return torch.cat([rotated(x[..., :width], cos, sin, mode), x[..., width:]], -1)


def _forward(a: Arguments) -> Any:
    if a.rotate is not None:
        return a.self * a.r1 + (a.self @ a.rotate) * a.r2
    return rotated(a.self, a.r1, a.r2, a.rotary_mode)


def _backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, mode = _paired(a.self, a.rotary_mode)
    grad_x = a.grad * a.r1 - turned(a.grad * a.r2, mode)
    if a.rotary_mode == INTERLEAVE_HALF:
        grad_x = torch.stack(grad_x.chunk(2, -1), -1).flatten(-2)
    return (
        grad_x,
        (a.grad * x).sum_to_size(a.r1.shape),
        (a.grad * turned(x, mode)).sum_to_size(a.r2.shape),
    )


def _in_place(a: Arguments) -> Updated:
    query, key = (_partly_rotated(x, a.cos, a.sin, a.rotary_mode) for x in (a.query, a.key))
    return Updated({"query": query, "key": key}, (query, key))


def _with_angles(a: Arguments, observed: list[Any]) -> Arguments:
    """Put in place of the table its row for each token: the cosines, and then the sines."""
    table, positions = a.cos_sin_cache, a.positions.long()
    if ((positions < 0) | (positions >= len(table))).any():
        raise NotJudged("a position lies outside its table, so no value is specified")
    if not any(a.get("mrope_section") or ()):
        return a.replaced(cos_sin_cache=table[positions.flatten()])
    axes = _axis_of_each_angle(a.mrope_section, a.cache_mode).repeat(2)
    return a.replaced(cos_sin_cache=table.gather(0, positions[axes].T))


def _axis_of_each_angle(sections: list[int], cache_mode: str | None) -> Tensor:
    """A token of a picture has a position on several axes, which share out the angles."""
    if cache_mode != "interleave":
        return torch.arange(len(sections)).repeat_interleave(torch.tensor(sections))
    if len(sections) != 3 or sections[1] != sections[2]:
        raise NotJudged("the reference interleaves three sections only if the last two are equal")
    angles = torch.arange(sum(sections))
    return angles % 3 * (angles < 3 * sections[1])


def _by_position(a: Arguments, by_halves: bool) -> tuple[Tensor, Tensor]:
    halves = a.cos_sin_cache[:, None].chunk(2, -1)
    cos, sin = (torch.stack([half, half], -2 if by_halves else -1).flatten(-2) for half in halves)
    mode = "half" if by_halves else "interleave"
    query, key = (
        _partly_rotated(x.reshape(len(cos), -1, a.head_size), cos, sin, mode).reshape(x.shape)
        for x in (a.query, a.key)
    )
    return query, key


def _by_position_in_place(a: Arguments) -> Updated:
    return Updated(dict(zip(("query", "key"), _by_position(a, a.is_neox_style), strict=True)))


def _by_rows(inputs: str, tables: str) -> Tilings:
    """Split each axis but the features, unless the inputs differ in it, as in their heads."""

    def tilings(a: Arguments, observed: list[Any]) -> list[Tiling]:
        shapes = [a[name].shape for name in inputs.split()]
        dims = [d for d in range(len(shapes[0]) - 1) if len({own[d] for own in shapes}) == 1]
        return [along(shapes[0], dims, f"{inputs} {tables}".split(), len(observed))]

    return tilings


def _by_tokens(a: Arguments, observed: list[Any]) -> list[Tiling]:
    axis = Axis(len(a.query), {"positions": -1, "query": 0, "key": 0}, {0: 0, 1: 0})
    return [Tiling([axis])] if a.positions.shape[-1:] == a.query.shape[:1] else []


SPECS = {
    "npu.npu_interleave_rope": one_result(
        takes("x cos sin"),
        "x",
        lambda a: rotated(a.x, a.cos, a.sin, INTERLEAVE_HALF),
        tilings=_by_rows("x", "cos sin"),
    ),
    "npu.npu_apply_rotary_pos_emb": OperatorSpec(
        takes("query key cos sin", layout="BSND", rotary_mode="half"),
        ("query", "key"),
        Rule(reference=_in_place, tilings=_by_rows("query key", "cos sin")),
        applies=shows_writes,
    ),
    "npu.npu_mrope": OperatorSpec(
        takes(
            "positions query key cos_sin_cache head_size",
            mrope_section=None,
            rotary_mode="half",
            cache_mode="default",
        ),
        ("query", "key"),
        Rule(
            prepare=_with_angles,
            reference=lambda a: _by_position(a, a.rotary_mode in (None, "half")),
            tilings=_by_tokens,
        ),
    ),
    "atb._npu_rotary_embedding": OperatorSpec(
        takes("positions query key head_size cos_sin_cache is_neox_style"),
        (),
        Rule(prepare=_with_angles, reference=_by_position_in_place, tilings=_by_tokens),
    ),
    "npu.npu_rotary_mul": OperatorSpec(
        takes("self r1 r2", rotary_mode="half", rotate=None),
        ("self",),
        Rule(reference=_forward, tilings=_by_rows("self", "r1 r2")),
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
