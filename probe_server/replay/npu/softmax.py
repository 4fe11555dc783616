"""Softmax of scaled scores, under a mask in which True hides."""

from typing import Any

from probe_server.replay.reference import Reference, takes
from probe_server.replay.rule import NotJudged, Rule
from probe_server.replay.schemas import Arguments

_HIDDEN_SCORE = -10000.0


def _forward(a: Arguments) -> Any:
    return (a.x * a.scale).masked_fill(a.mask, _HIDDEN_SCORE).softmax(-1)


def _backward(a: Arguments) -> Any:
    grad = (a.y_grad - (a.y_grad * a.y).sum(-1, keepdim=True)) * a.y * a.scale
    return grad.masked_fill(a.mask, 0)


def _with_visible_rows(a: Arguments, observed: list[Any]) -> Arguments:
    if a.mask.numel() and a.mask.all():
        raise NotJudged("its mask hides everything, so no value is specified")
    return a.replaced(mask=a.mask.bool())


def _visible_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    """The manual does not say whether a row that is hidden throughout is uniform or zero."""
    return [outputs[0].masked_fill(a.mask.all(-1, keepdim=True), 0)]


REFERENCES = {
    # The manual calls `fixed_triu_mask` unfinished.
    "npu.npu_scaled_masked_softmax": Reference(
        takes("x mask", scale=1, fixed_triu_mask=False),
        ("x",),
        Rule(prepare=_with_visible_rows, reference=_forward, invariant=_visible_rows),
        unsupported=("fixed_triu_mask",),
    ),
    "npu.npu_scaled_masked_softmax_backward": Reference(
        takes("y_grad y mask scale", fixed_triu_mask=False),
        ("y_grad",),
        Rule(prepare=_with_visible_rows, reference=_backward, invariant=_visible_rows),
        unsupported=("fixed_triu_mask",),
    ),
}
