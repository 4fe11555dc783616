"""Dropout. Its mask is read from the output's zeros, and is judged by its distribution."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves, map_leaves
from probe_proto.torch_values import read_elements, to_torch
from probe_server.replay.mindspore import adapter
from probe_server.replay.mindspore.spec import ApiSpec, api
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Rule, takes
from probe_server.replay.rules.random import coin
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged


def _replays(call: Call, given: Arguments, shared: int) -> Iterator[Replay]:
    """The elements along the last `shared` axes are kept or dropped together."""
    chance = given.keep_prob if "keep_prob" in given else 1 - given.p * given.training
    kept, informative = _mask(call, given, chance)
    if shared:
        kept, informative = (
            marks.flatten(-shared).any(-1)[(..., *[None] * shared)] for marks in (kept, informative)
        )
    if call.site.backward and not informative.all():
        call = _without_gradients_at(call, ~informative.expand(given.input.before.shape))

    def compute(a: Arguments) -> Any:
        dropped = a.input if chance == 1 else a.input * kept * (1 / chance if chance else 0.0)
        return (dropped, None) if "keep_prob" in a else dropped  # Each device packs its own mask.

    replay = adapter.replay(call, ApiSpec(given, compute), given)
    yield replace(replay, overwritten=[]) if "offset" in given else replay  # A generator's state.
    if not call.site.backward and 0 < chance < 1 and informative.any():
        drawn = kept[informative]
        rule = Rule(reference=lambda a: coin(chance, tuple(drawn.shape)))
        yield replace(replay, rule=rule, outputs=[Output(drawn)], overwritten=[])


def _mask(call: Call, given: Arguments, chance: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Mark the elements that were kept, and those of which the output tells that."""
    value = to_torch(given.input.before)
    if chance in (0, 1):
        return torch.full(value.shape, bool(chance)), torch.full(value.shape, True)
    output = next(leaves(call.outputs if call.site.backward else call.result), None)
    if not isinstance(output, Tensor) or output.shape != value.shape:
        raise NotJudged("its mask is read from its forward's output, which the call lacks")
    if not value.isfinite().all():
        raise NotJudged("its input holds NaN or infinity, which hides the mask")
    # A device may flush the smallest values to zero.
    return to_torch(output) != 0, value.abs() >= torch.finfo(value.dtype).smallest_normal


def _without_gradients_at(call: Call, unknown: torch.Tensor) -> Call:
    def blanked(gradient: Any) -> Any:
        if not isinstance(gradient, Tensor) or gradient.shape != unknown.shape:
            return gradient
        values = to_torch(gradient).masked_fill(unknown, 0)
        return replace(gradient, strides=values.stride(), data=read_elements(values))

    return replace(
        call, result=map_leaves(blanked, call.result), incoming=map_leaves(blanked, call.incoming)
    )


def _random(names: str, parameters: dict[str, Any], shared: int = 0) -> Any:
    return api(names, parameters, lambda a: None, template=partial(_replays, shared=shared))


SPECS = [
    *_random("MintFunctional.dropout", takes("input", p=0.5, training=True, inplace=False)),
    *_random("Functional.dropout", takes("input", p=0.5, training=True, seed=None)),
    *_random("Primitive.FuncDropoutExt", takes("input p training inplace seed offset")),
    *_random("Primitive.Dropout", takes("input keep_prob", Seed0=0, Seed1=0)),
    *_random("Functional.dropout1d", takes("input", p=0.5, training=True), shared=1),
    *_random("Functional.dropout2d", takes("input", p=0.5, training=True), shared=2),
    *_random("Functional.dropout3d", takes("input", p=0.5, training=True), shared=3),
    *_random("Primitive.Dropout2D", takes("input keep_prob"), shared=2),
    *_random("Primitive.Dropout3D", takes("input keep_prob"), shared=3),
]
