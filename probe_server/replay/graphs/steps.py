"""A graph as steps, each of which makes new values and changes none, and how to run them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from probe_proto.call import leaves
from probe_proto.graph import OPAQUE, Node
from probe_server.replay import formats
from probe_server.replay.rule import Law
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged, is_out_of_memory, reason_of

RANDOM = "it is random, and the device's draw is not among the graph's inputs or outputs"


@dataclass(eq=False)
class Value:
    """An input or a step's result."""

    dtype: torch.dtype | None  # On the device. None if it is no tensor.
    step: Step | None = None
    stored: torch.Tensor | None = None  # What the device had. Later steps go on from that.

    @property
    def is_inexact(self) -> bool:
        return self.dtype is not None and formats.is_inexact(self.dtype)


class Unknown(NamedTuple):
    """What stands for a value that the server cannot work out, and for all that comes of it."""

    reason: str
    idle: bool = False  # The reference leaves it out on purpose, as it does a seed.
    law: Law | None = None  # If it is a draw, by which the device's can be judged.


class OutOfTime(GapError):
    """It ends a run, where any other error only makes a step's results unknown."""


class Variant(NamedTuple):
    """Which of the forms that are all right a run takes."""

    habitual: bool = False  # Whether operators have the chip's habits.
    # Unless it is 0, it seeds another choice wherever PyTorch leaves one open, as among ties.
    choice: int = 0


Runnable = tuple[Callable[[Arguments], Any], Arguments]


@dataclass(eq=False)
class Step:
    """A step that computes nothing: a view, a size, an allocation or a write through a view."""

    node: Node
    order: int
    arguments: Arguments  # With `Value`s and constants.
    function: Callable[[Arguments], Any]
    results: list[Value] = field(default_factory=list)

    @cached_property
    def reads(self) -> list[Value]:
        return [leaf for leaf in leaves(list(self.arguments.values())) if isinstance(leaf, Value)]

    @property
    def title(self) -> str:
        words = self.node.operator.split(".")
        name = words[1] if words[1:] else self.node.args[0] if words == [OPAQUE] else words[0]
        return str(name)[:100]

    def runnable(self, arguments: Arguments, variant: Variant) -> Runnable:
        return self.function, arguments


Compute = Callable[[Step, Arguments], Any]


def steps_for(targets: Iterable[Value]) -> list[Step]:
    """Return the steps that work out `targets` from the stored values before them, in order."""
    found = {target.step for target in targets if target.step}
    waiting = list(found)
    while waiting:
        for value in waiting.pop().reads:
            if value.stored is None and value.step and value.step not in found:
                found.add(value.step)
                waiting.append(value.step)
    return sorted(found, key=lambda step: step.order)


def evaluate(targets: Sequence[Value], read: Callable[[Value], Any], compute: Compute) -> list[Any]:
    """Return each of `targets`, or an `Unknown`. `read` gives a stored value, widened."""
    steps, kept = steps_for(targets), set(targets)
    last_reader = {value: step for step in steps for value in step.reads}
    values: dict[Value, Any] = {}

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf.stored is not None:
            return read(leaf)
        value = values[leaf]
        if leaf.dtype and leaf.dtype.itemsize == 1 and torch.is_tensor(value):
            return formats.rounded(value, leaf.dtype)  # No compiler leaves out a cast to 8 bits.
        return value

    for step in steps:
        values.update(zip(step.results, _results(step, operand, compute), strict=True))
        for value in (*step.reads, *step.results):
            if last_reader.get(value, step) is step and value not in kept:
                values.pop(value, None)
    return [values[target] if target.step else read(target) for target in targets]


def _results(step: Step, operand: Callable[[Any], Any], compute: Compute) -> list[Any]:
    # A backward is handed all that its forward saved, and its reference reads only some of that.
    reads_idle, unknown = "backward" in step.title or "grad" in step.title, []

    def known(leaf: Any) -> Any:
        if not isinstance(value := operand(leaf), Unknown):
            return value
        if not (value.idle and reads_idle):
            unknown.append(Unknown(value.reason))
        return None

    arguments = step.arguments.mapped(known)
    if unknown:
        return unknown[:1] * len(step.results)
    try:
        results = list(leaves(compute(step, arguments)))[: len(step.results)]
        if len(results) < len(step.results):
            raise GapError(f"it gave {len(step.results)} results, and the replay {len(results)}")
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OutOfTime):
            raise
        return [Unknown(f"it depends on `{step.title}`: {reason_of(error)}")] * len(step.results)
    left_out = f"it depends on a result of `{step.title}` that the reference does not give"
    results = [Unknown(left_out, idle=True) if result is None else result for result in results]
    drawn = f"it depends on `{step.title}`: {RANDOM}"
    return [Unknown(drawn, law=result) if isinstance(result, Law) else result for result in results]


def refusal(error: Exception) -> Callable[[Arguments], Any]:
    """Return the function of a step that cannot be run."""

    reason = reason_of(error)

    def refuse(arguments: Arguments) -> Any:
        raise NotJudged(reason)

    return refuse
