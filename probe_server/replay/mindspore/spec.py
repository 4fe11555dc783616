"""The entry for a MindSpore API, and the binding of a call's arguments to its parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from probe_proto.call import Call
from probe_server.replay import operands
from probe_server.replay.replay import Replay
from probe_server.replay.rule import REQUIRED
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

Reference = Callable[[Arguments], Any]
Entries = list[tuple[str, "ApiSpec"]]
ALL = "Mint|Functional|Tensor"
# `mint` has PyTorch's words and `ops` has NumPy's. MindSpore has already refused a wrong one.
_SYNONYMS = {
    "axis": "dim", "keep_dims": "keepdim", "keepdims": "keepdim", "x": "input", "input_x": "input",
    "y": "other",
}  # fmt: skip


class Only:
    """A parameter that the spec holds for only at these values. The first is its default."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class ApiSpec:
    """One overload of a MindSpore API: its parameters, and the same mathematics in PyTorch."""

    # In MindSpore's order, with its defaults. A primitive's attributes follow its inputs, and are
    # required if they matter: a dump that lacks them says nothing of their values.
    parameters: Mapping[str, Any]
    # Returns what the API returns, with None for an output that each device fills in its own way.
    # It writes the arguments that the API writes.
    reference: Reference
    # Tells overloads apart where the parameters' names do not.
    applies: Callable[[Arguments], bool] = lambda a: True
    # Inputs that the API does not differentiate, whatever it gives as their gradients.
    constants: tuple[str, ...] = ()
    # Marks the output's elements that lie on a corner, where any one-sided derivative is right.
    corners: Reference | None = None
    # Whether the first argument is overwritten with the result, as it is under `inplace=True`.
    in_place: bool = False
    # Whether the last parameter takes all further positional arguments, as a tuple.
    variadic: bool = False
    # Replaces `reference`, for an API that is not a plain function of its arguments.
    template: Callable[[Call, Arguments], Iterator[Replay]] | None = None


def api(names: str, parameters: Mapping[str, Any], reference: Reference, **options: Any) -> Entries:
    """Return entries for the space-separated `names`. `Mint|Tensor.neg|negative` is four."""
    spec = ApiSpec(parameters, reference, **options)
    return [
        (f"{family}.{name}", spec)
        for families, _, apis in (word.partition(".") for word in names.split())
        for family, name in product(families.split("|"), apis.split("|"))
    ]


def also_in_place(names: str, entries: Entries) -> Entries:
    """Return `entries`, and their spec again for the `names` that write their first argument."""
    spec = entries[0][1]
    return entries + [(name, replace(spec, in_place=True)) for name in names.split()]


def in_order(function: Callable[..., Any]) -> Reference:
    """Return the reference for a function of PyTorch's with the same order of arguments."""
    return lambda a: function(*a.values())


def by_name(function: Callable[..., Any]) -> Reference:
    """Return the reference for a function of PyTorch's with the same names after the first."""

    def compute(a: Arguments) -> Any:
        first, *others = a
        return function(a[first], **{key: a[key] for key in others})

    return compute


def as_tensor(value: Any) -> torch.Tensor:
    """Return a tensor, since MindSpore takes a number in many places where PyTorch does not."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.full((), value, dtype=torch.float64 if isinstance(value, float) else None)


def plain(value: Any) -> Any:
    """Return a number or a list, since MindSpore takes a tensor where PyTorch wants those."""
    return value.tolist() if isinstance(value, torch.Tensor) else value


def converted(a: Arguments) -> Any:
    """Return the input in the `dtype` that the call asks for, if it asks for one."""
    return a.input if a.get("dtype") is None else a.input.to(a.dtype)


def bind(call: Call, overloads: Sequence[ApiSpec]) -> tuple[ApiSpec, Arguments]:
    """Return the first overload that fits, as MindSpore does, and its arguments by name."""
    keywords = operands.numbered(call)
    args = [keywords.pop(position) for position in list(keywords)[: len(call.args)]]
    refusals = []
    for synonyms in ({}, _SYNONYMS):
        for spec in overloads:
            renamed = {
                key if key in spec.parameters else synonyms.get(key, key): value
                for key, value in keywords.items()
            }
            try:
                return spec, _fitted(spec, args, renamed, call.operator)
            except NotJudged as refusal:
                refusals.append(refusal)
    raise refusals[len(overloads)]


def _fitted(spec: ApiSpec, args: list[Any], keywords: dict[str, Any], name: str) -> Arguments:
    names = list(spec.parameters)
    if spec.variadic and len(args) >= len(names):
        args = [*args[: len(names) - 1], tuple(args[len(names) - 1 :])]
    if len(args) > len(names):
        raise NotJudged("it has more arguments than the template knows")
    given = dict(zip(names, args, strict=False))
    if unknown := [key for key in keywords if key not in spec.parameters or key in given]:
        raise NotJudged(f"the template does not know its argument `{unknown[0]}`")
    given |= keywords
    bound = Arguments()
    for key, default in spec.parameters.items():
        value = given.get(key, default)
        if value is REQUIRED:
            kind = "attribute" if name.startswith("Primitive.") else "argument"
            raise NotJudged(f"the template needs the {kind} `{key}`, which the call lacks")
        if not _suits(key, value, default):
            raise NotJudged(f"the template does not cover this value of `{key}`")
        if not isinstance(default, Only):
            bound[key] = value
    if not spec.applies(bound):
        raise NotJudged("the template does not cover this form of the call")
    return bound


def _suits(key: str, value: Any, default: Any) -> bool:
    if isinstance(default, Only):
        return value is default or value in default.values
    if key == "dtype":
        return value is None or isinstance(value, torch.dtype)
    return isinstance(value, bool) or not isinstance(default, bool)
