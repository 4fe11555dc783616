"""The types of an operator's entry: `Rule` for those in `rules`, `OperatorSpec` for `npu`.

A reference is the function that gives an operator's right outputs. Its results are the expected
values, and the device's are the actual ones.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

import torch

from probe_proto.call import Call
from probe_server.replay.codes import Quantised
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Tilings

# For a number that a reference works out in Python, and a kernel may work out in float32. In a
# trial of `RoundingNoise` the function gives it a rounding error.
scalar_rounding: ContextVar[Callable[[Any], Any]] = ContextVar("rounding", default=lambda x: x)
REQUIRED: Any = object()
_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")
# A result's dtype: that of the argument named, a fixed one, one worked out, or None for any.
Dtype = str | torch.dtype | Callable[[Arguments], torch.dtype] | None


@dataclass(frozen=True)
class Law:
    """The distribution of a random output's elements, which its reference returns."""

    cdf: Callable[[torch.Tensor], torch.Tensor]
    shape: tuple[int, ...]
    whole: bool = False  # Whether it takes only whole numbers.
    scale: Any = 0.0  # Values were shifted or stretched by this much, and rounded at that size.


@dataclass(frozen=True)
class Sum:
    """The form of a linear operator, which adds up input elements or products of two."""

    # The number of terms. By default they are counted by running the operator on ones.
    length: Callable[[Arguments], int | torch.Tensor] | None = None
    # The precision flag that lets a device shorten float32 factors: "matmul" or "conv".
    unit: str = ""
    # How many roundings to the working precision a term may go through before it is added.
    term_roundings: float = 0.0
    # Whether the terms' weights come from coordinates that were themselves rounded.
    interpolates: bool = False


@dataclass(frozen=True)
class Accumulation:
    """How a kernel computes on quantised numbers, which their dtypes do not tell."""

    working_dtype: torch.dtype
    sum: Sum | None = None
    flags: Mapping[str, str] = field(default_factory=dict)  # Precision flags, beside the job's.


class Step(Enum):
    """An elementary step of a formula. A trial gives it a rounding error, and does not split it."""

    ADDITION = auto()
    ARITHMETIC = auto()  # Any other operation that IEEE 754 rounds once or twice.
    SUM = auto()
    MEAN = auto()
    NORM = auto()
    FUNCTION = auto()  # PyTorch's decomposition of it only calls it again, at some cost.


def _never(arguments: Arguments) -> bool:
    return False


def always(arguments: Arguments) -> bool:
    return True


@dataclass(frozen=True)
class Rule:
    """An operator's special treatment. By default it runs in float64, against an allowance.

    Outputs are numbered flat: the results that are new tensors, then the written arguments.
    """

    # Whether it only moves or selects values, so that any difference is an error.
    exact: Callable[[Arguments], bool] = _never
    # Whether it has jumps, on either side of which an honest kernel may land. An element is then
    # also right if the server's kernel gives the same at the call's own precision.
    jumps: bool = False
    # Whether an infinity that is put in can come out in only one way. Elsewhere one formula makes
    # a NaN of it and another does not.
    strict_with_infinities: bool = False
    # Plain mathematics to run in place of the CPU's kernel. None stands for an output not judged.
    reference: Callable[[Arguments], Any] | None = None
    # Fills in what depends on the original dtypes or on the outputs observed. It may raise
    # NotJudged.
    prepare: Callable[[Arguments, list[Any]], Arguments] | None = None
    # Whether the reference settles ties as the observed outputs do, so that it fits no other run.
    follows_ties: bool = False
    # The outputs that hold nothing to judge.
    unjudged: Callable[[Arguments], Collection[int]] | None = None
    # Maps outputs that are not unique to values that are. It is applied to both sides.
    invariant: Callable[[Arguments, list[Any]], list[Any]] | None = None
    sum: Sum | None = None
    # For an operator that reads or makes quantised numbers: the outputs that are such, if any.
    quantised: Callable[[Arguments], Mapping[int, Quantised]] | None = None
    # What replaces the working dtype and `sum` for a prepared call, if anything does.
    accumulation: Callable[[Arguments], Accumulation | None] | None = None
    # Whether each element of each output depends only on the same element of the inputs.
    elementwise: bool = False
    # How a large call is checked in blocks. An elementwise one needs none: it is split anywhere.
    tilings: Tilings | None = None
    step: Step | None = None
    # Arguments that it updates although its schema does not say so. They are judged as outputs.
    undeclared_writes: tuple[str, ...] = ()
    # Arguments that it may overwrite although its schema does not say so. They are not judged.
    scratch: tuple[str, ...] = ()
    # Whether its `out_dtype` overload multiplies narrow factors into a wider result.
    widens: bool = False
    # Whether its lists are replayed one slot at a time, so that an optimizer's call needs no
    # float64 copy of the whole model.
    per_slot: bool = False


def registered(entries: Iterable[tuple[_Key, _Entry]]) -> dict[_Key, _Entry]:
    """Return `entries` as a table. A second entry for one operator is an error."""
    table: dict[_Key, _Entry] = {}
    for key, entry in entries:
        if key in table:
            raise ValueError(f"{key} is registered twice")
        table[key] = entry
    return table


def each(names: str, rule: Rule) -> list[tuple[str, Rule]]:
    """Pair `rule` with each of the space-separated operator names."""
    return [(name, rule) for name in names.split()]


def ignoring(*outputs: int) -> Callable[[Arguments], Collection[int]]:
    return lambda arguments: outputs


def refusing(reason: str) -> Rule:
    def refuse(arguments: Arguments, observed: list[Any]) -> Arguments:
        raise NotJudged(reason)

    return Rule(prepare=refuse)


@dataclass(frozen=True)
class OperatorSpec:
    """The entry for an operator that the server's torch cannot run.

    `rule.reference` gives what the operator returns: a tuple if it has several results.

    It changes no argument, except that a plugin's may write those that the schema declares written.
    """

    # The arguments that it knows, in the schema's order. The defaults stand in for those that an
    # older release lacks.
    parameters: Mapping[str, Any]
    # One for each result that it knows. None if it is to give as many as the call's schema has.
    results: tuple[Dtype, ...] | None
    rule: Rule
    # Parameters that it can judge only at their defaults.
    unsupported: tuple[str, ...] = ()
    # Outputs that are filled only if the argument named requires a gradient.
    on_demand: Mapping[int, str] = field(default_factory=dict)
    # What the kernel holds every intermediate in, where its source shows that. By default it may
    # use the coarsest dtype among its tensors.
    working_dtype: torch.dtype | None = None
    # The arguments that it may overwrite in this call, beside the rule's `scratch`.
    scratch: Callable[[Arguments], tuple[str, ...]] = lambda arguments: ()
    # Whether it takes arguments of any name.
    variadic: bool = False
    # Which calls it is for, where others of the same name are left to the server's torch.
    applies: Callable[[Call], bool] = lambda call: True


def one_result(
    parameters: Mapping[str, Any], dtype: Dtype, reference: Callable[[Arguments], Any], **rule: Any
) -> OperatorSpec:
    """Return the entry for an operator with one result. The keywords are `Rule`'s."""
    return OperatorSpec(parameters, (dtype,), Rule(reference=reference, **rule))


def takes(required: str, /, **defaults: Any) -> dict[str, Any]:
    """Return the parameters of a reference: the space-separated `required`, then the others."""
    return {**dict.fromkeys(required.split(), REQUIRED), **defaults}
