"""Choosing the best few: the experts of a token, and the words that may be sampled.

Rounding may settle a tie either way, so each reference follows the device wherever it does.
"""

import math
from typing import Any

import torch
from torch import Tensor, float32, int32

from probe_server.replay import formats
from probe_server.replay.npu.activations import sigmoid
from probe_server.replay.rule import OperatorSpec, Rule, always, one_result, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling

# Two probabilities that each took a few roundings may change places if they are this many apart.
_TIE_UNITS = 8
_SOFTMAX, _SIGMOID = 0, 1  # Values of `norm_type`.


def best(scores: Tensor, count: int, theirs: Tensor | None, margin: Tensor) -> Tensor:
    """Return the places of the highest scores of each row, from the highest down.

    They are `theirs` in a row where each of those is within its `margin` of the score that is due.
    """
    ours = scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    if theirs is None or theirs.shape != ours.shape:
        return ours
    theirs = theirs.long()
    inside = theirs.clamp(0, scores.shape[-1] - 1)
    due, chosen = scores.gather(-1, ours), scores.gather(-1, inside)
    tied = (due - chosen).abs() <= margin.expand_as(scores).gather(-1, ours)
    tied |= (due == chosen) | due.isnan()
    distinct = (theirs.sort(-1).values.diff(dim=-1) != 0).all(-1, keepdim=True)
    return torch.where((tied & (inside == theirs)).all(-1, keepdim=True) & distinct, theirs, ours)


def _with_choices(a: Arguments, observed: list[Any]) -> Arguments:
    number = formats.number_format(a.x.dtype)
    logs = a.x.double().log_softmax(-1).clamp(min=math.log(number.smallest_normal))
    margin = (_TIE_UNITS + 2 * logs.abs()) * number.unit
    return a.replaced(choices=best(logs, a.k, observed[1], margin))


def _gating(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    experts = a.choices
    if a.finished is not None:
        experts = experts.masked_fill(a.finished[..., None], a.x.shape[-1])
    # The kernel takes a batch as one matrix, and numbers all first choices before any second one.
    rows = torch.arange(experts.numel(), dtype=int32).reshape(a.k, *a.x.shape[:-1]).movedim(0, -1)
    return a.x.softmax(-1).gather(-1, a.choices), experts.to(int32), rows


def _affinities(a: Arguments) -> Tensor:
    return sigmoid(a.x) if a.norm_type == _SIGMOID else torch.softmax(a.x, -1)


def _with_grouped_choices(a: Arguments, observed: list[Any]) -> Arguments:
    """The kernel ranks in float32, whatever it is given."""
    if a.norm_type not in (_SOFTMAX, _SIGMOID):
        raise NotJudged(f"the reference does not know `norm_type={a.norm_type}`")
    wide, theirs = a.mapped(formats.converted), observed[1]
    affinities, bias = _affinities(wide), 0.0 if a.bias is None else wide.bias
    scores, number = affinities + bias, formats.number_format(float32)
    spread = wide.x.abs().nan_to_num(posinf=0).amax(-1, keepdim=True)
    sizes = affinities * (1 + spread) + abs(bias)
    margin = sizes * (_TIE_UNITS * number.unit) + number.smallest_normal
    if a.group_count > 1:
        scores = _within_best_groups(a, scores, theirs, margin.amax(-1, keepdim=True))
    return a.replaced(choices=best(scores, a.k, theirs, margin))


def _within_best_groups(a: Arguments, scores: Tensor, theirs: Any, margin: Tensor) -> Tensor:
    """Of tied groups, the device kept those it chose from, and none whose best it passed over."""
    groups = torch.unflatten(scores, -1, (a.group_count, -1))
    merits = groups.topk(2 if a.group_select_mode else 1).values.sum(-1)
    if theirs is not None and theirs.shape == (len(scores), a.k):
        theirs = theirs.long().clamp(0, scores.shape[-1] - 1)
        passed_over = groups.amax(-1) > scores.gather(-1, theirs).amin(-1, keepdim=True) + margin
        merits = merits + 2 * margin * (-1.0 * passed_over).scatter(
            -1, theirs // groups.shape[-1], 1
        )
    dropped = merits.argsort(dim=-1, descending=True, stable=True)[:, a.k_group :, None]
    return groups.scatter(1, dropped.expand(-1, -1, groups.shape[-1]), -math.inf).flatten(1)


def _grouped_gating(a: Arguments) -> tuple[Tensor, Tensor, Tensor | None]:
    """The bias steers the choice, and is not part of the weights."""
    affinities = _affinities(a)
    weights = affinities.gather(-1, a.choices)
    if a.norm_type == _SIGMOID:
        weights = weights / (weights.sum(-1, keepdim=True) + a.eps)
    return (
        weights * a.routed_scaling_factor,
        a.choices.to(int32),
        affinities if a.out_flag else None,
    )


def _with_dropped_words(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `dropped`. Of equal logits, those that the device dropped count as the lower."""
    logits, theirs = a.logits.double(), observed[0]
    is_like = theirs is not None and theirs.shape == logits.shape
    kept = theirs.double() > -math.inf if is_like else torch.ones_like(logits, dtype=torch.bool)
    order = kept.byte().argsort(dim=-1, stable=True)
    order = order.gather(-1, logits.gather(-1, order).argsort(dim=-1, stable=True))
    rising, words = logits.gather(-1, order), logits.shape[-1]
    dropped = torch.zeros_like(kept)
    if a.k is not None:  # The kernel takes a count below one as no limit.
        counts = a.k.long().clamp(max=words).masked_fill(a.k < 1, words)
        dropped = rising < rising.gather(-1, words - counts[:, None])
    if a.p is not None:
        mass = rising.masked_fill(dropped, -math.inf).softmax(-1).cumsum(-1)
        limit = 1 - a.p.double()[:, None]
        summed = words**0.5 * formats.SINGLE_UNIT
        margin = _TIE_UNITS * (mass * (formats.number_format(a.logits.dtype).unit + summed))
        tied = (mass - limit).abs() <= margin + 2 * formats.SINGLE_UNIT
        unlikely = torch.where(tied, ~kept.gather(-1, order), mass <= limit)
        dropped[:, :-1] |= unlikely[:, :-1]
    return a.replaced(dropped=dropped.scatter(-1, order, dropped))


def _by_rows(a: Arguments, observed: list[Any]) -> list[Tiling]:
    return [Tiling([Axis(len(a.logits), dict.fromkeys(("logits", "p", "k"), 0), {0: 0})])]


SPECS = {
    "npu.npu_moe_gating_top_k_softmax": OperatorSpec(
        takes("x", finished=None, k=1),
        ("x", int32, int32),
        Rule(prepare=_with_choices, reference=_gating, follows_ties=True),
    ),
    "npu.npu_moe_gating_top_k": OperatorSpec(
        takes(
            "x k", bias=None, input_ids=None, tid2eid=None, k_group=1, group_count=1,
            group_select_mode=0, renorm=0, norm_type=0, out_flag=False, routed_scaling_factor=1.0,
            eps=1e-20,
        ),
        ("x", int32, float32),
        Rule(prepare=_with_grouped_choices, reference=_grouped_gating, follows_ties=True),
        unsupported=("input_ids", "tid2eid", "renorm"),
        working_dtype=float32,
    ),
    "npu.npu_top_k_top_p": one_result(
        takes("logits", p=None, k=None),
        "logits",
        lambda a: a.logits.masked_fill(a.dropped, -math.inf),
        prepare=_with_dropped_words,
        exact=always,
        follows_ties=True,
        tilings=_by_rows,
    ),
}  # fmt: skip
