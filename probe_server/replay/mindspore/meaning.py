"""What one MindSpore API means: its parameters, and the same mathematics in PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from probe_proto.call import Call
from probe_server.replay.replay import Replay
from probe_server.replay.schemas import Arguments

Compute = Callable[[Arguments], Any]
Entries = list[tuple[str, "Meaning"]]
ALL = "Mint|Functional|Tensor"


class Only:
    """A parameter that the meaning holds for only at these values. The first is its default."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class Meaning:
    # In MindSpore's order, with its defaults. A primitive's attributes follow its inputs, and are
    # required if they matter: a dump that lacks them says nothing of their values.
    parameters: Mapping[str, Any]
    # Returns what the API returns, with None for an output that each device fills in its own way.
    # It writes the arguments that the API writes.
    compute: Compute
    # Tells overloads apart where the parameters' names do not.
    applies: Callable[[Arguments], bool] = lambda a: True
    # Inputs that the API does not differentiate, whatever it gives as their gradients.
    constants: tuple[str, ...] = ()
    # Marks the output's elements that lie on a corner, where any one-sided derivative is right.
    corners: Compute | None = None
    # Whether the first argument is overwritten with the result, as it is under `inplace=True`.
    in_place: bool = False
    # Whether the last parameter takes all further positional arguments, as a tuple.
    variadic: bool = False
    # Replaces `compute`, for an API that is not a plain function of its arguments.
    template: Callable[[Call, Arguments], Iterator[Replay]] | None = None


def means(names: str, parameters: Mapping[str, Any], compute: Compute, **options: Any) -> Entries:
    """`names` are separated by spaces. `Mint|Tensor.neg|negative` stands for four."""
    meaning = Meaning(parameters, compute, **options)
    return [
        (f"{family}.{name}", meaning)
        for families, _, apis in (word.partition(".") for word in names.split())
        for family, name in product(families.split("|"), apis.split("|"))
    ]


def also_in_place(names: str, entries: Entries) -> Entries:
    """Return `entries`, and their meaning again for the `names` that write their first argument."""
    meaning = entries[0][1]
    return entries + [(name, replace(meaning, in_place=True)) for name in names.split()]


def in_order(function: Callable[..., Any]) -> Compute:
    """For a function of PyTorch's that takes the same arguments in the same order."""
    return lambda a: function(*a.values())


def by_name(function: Callable[..., Any]) -> Compute:
    """For a function of PyTorch's that calls them the same, the first aside."""

    def compute(a: Arguments) -> Any:
        first, *others = a
        return function(a[first], **{key: a[key] for key in others})

    return compute


def as_tensor(value: Any) -> torch.Tensor:
    """MindSpore takes a number in many places where PyTorch wants a tensor."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.full((), value, dtype=torch.float64 if isinstance(value, float) else None)


def plain(value: Any) -> Any:
    """MindSpore takes a tensor in many places where PyTorch wants a number or a list."""
    return value.tolist() if isinstance(value, torch.Tensor) else value


def converted(a: Arguments) -> Any:
    """Return the input in the `dtype` that the call asks for, if it asks for one."""
    return a.input if a.get("dtype") is None else a.input.to(a.dtype)
