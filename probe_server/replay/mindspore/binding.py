"""Fits a call's arguments to the parameters of one of its API's meanings, or says why not."""

from collections.abc import Sequence
from typing import Any

import torch

from probe_proto.call import Call
from probe_server.replay import operands
from probe_server.replay.mindspore.meaning import Meaning, Only
from probe_server.replay.reference import REQUIRED
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

# `mint` has PyTorch's words and `ops` has NumPy's. MindSpore has already refused a wrong one.
_SYNONYMS = {
    "axis": "dim", "keep_dims": "keepdim", "keepdims": "keepdim", "x": "input", "input_x": "input",
    "y": "other",
}  # fmt: skip


def bind(call: Call, overloads: Sequence[Meaning]) -> tuple[Meaning, Arguments]:
    """The first overload that fits is taken, as in MindSpore. Raises NotJudged."""
    positions = [f"#{at}" for at in range(len(call.args))]
    if not all(keyword.isidentifier() for keyword in call.kwargs):
        raise NotJudged("one of its keywords is not a name")
    keywords = operands.named(call, positions)
    args = [keywords.pop(position) for position in positions]
    refusals = []
    for synonyms in ({}, _SYNONYMS):
        for meaning in overloads:
            renamed = {
                key if key in meaning.parameters else synonyms.get(key, key): value
                for key, value in keywords.items()
            }
            try:
                return meaning, _fitted(meaning, args, renamed, call.operator)
            except NotJudged as refusal:
                refusals.append(refusal)
    raise refusals[len(overloads)]


def _fitted(meaning: Meaning, args: list[Any], keywords: dict[str, Any], name: str) -> Arguments:
    names = list(meaning.parameters)
    if meaning.variadic and len(args) >= len(names):
        args = [*args[: len(names) - 1], tuple(args[len(names) - 1 :])]
    if len(args) > len(names):
        raise NotJudged("it has more arguments than the template knows")
    given = dict(zip(names, args, strict=False))
    if unknown := [key for key in keywords if key not in meaning.parameters or key in given]:
        raise NotJudged(f"the template does not know its argument `{unknown[0]}`")
    given |= keywords
    bound = Arguments()
    for key, default in meaning.parameters.items():
        value = given.get(key, default)
        if value is REQUIRED:
            kind = "attribute" if name.startswith("Primitive.") else "argument"
            raise NotJudged(f"the template needs the {kind} `{key}`, which the call lacks")
        if not _suits(key, value, default):
            raise NotJudged(f"the template does not cover this value of `{key}`")
        if not isinstance(default, Only):
            bound[key] = value
    if not meaning.applies(bound):
        raise NotJudged("the template does not cover this form of the call")
    return bound


def _suits(key: str, value: Any, default: Any) -> bool:
    if isinstance(default, Only):
        return value is default or value in default.values
    if key == "dtype":
        return value is None or isinstance(value, torch.dtype)
    return isinstance(value, bool) or not isinstance(default, bool)
