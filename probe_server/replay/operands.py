"""A call's arguments with what each tensor held before and after, for any template to bind."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from probe_proto.call import Call, Symbol, Tensor, leaves
from probe_proto.torch_values import from_symbol, to_torch
from probe_server.replay.replay import Output
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# torch can neither convert nor compare two floats in a byte, so replays have the bytes.
_PAIRS = "float4_e2m1fn_x2"


@dataclass(frozen=True)
class Operand:
    """A tensor argument, before and after the call."""

    before: Tensor
    after: Tensor | None  # None if it was not written.


def named(call: Call, names: Sequence[str]) -> Arguments:
    """Return the arguments that `call` gave. `names` are those of the positional ones."""
    positions = count()

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Operand(leaf, call.writes.get(next(positions)))
        if isinstance(leaf, Symbol):
            return torch.uint8 if leaf.name == _PAIRS else from_symbol(leaf)
        return leaf

    return Arguments({**dict(zip(names, call.args, strict=False)), **call.kwargs}).mapped(operand)


def numbered(call: Call) -> Arguments:
    """Return the arguments of a call that has no schema. The positional ones are `#0`, `#1`..."""
    if not all(keyword.isidentifier() for keyword in call.kwargs):
        raise NotJudged("one of its keywords is not a name")
    return named(call, [f"#{at}" for at in range(len(call.args))])


def values(operands: Arguments) -> Arguments:
    """Return the arguments as they were before the call."""
    return operands.mapped(lambda o: _read(o.before) if isinstance(o, Operand) else o)


def storages(operands: Arguments, keys: Sequence[str]) -> set[int]:
    """Return the storages of the tensors in those of the arguments `keys` that the call has."""
    held = leaves([operands.get(key) for key in keys])
    return {operand.before.storage for operand in held if isinstance(operand, Operand)}


def written(operands: Arguments, arguments: Arguments, keys: Sequence[str]) -> list[Output]:
    """Return the tensors in the arguments `keys`, as outputs."""
    return [
        Output(_read(operand.after) if operand.after else before, before, operand.before)
        for key in keys
        for operand, before in _tensors(operands[key], arguments[key])
    ]


def overwritten(
    operands: Arguments, arguments: Arguments, free: Collection[int]
) -> list[tuple[str, Output]]:
    """Return the inputs that changed, other than those in the `free` storages."""
    return [
        (key, Output(_read(operand.after), before, operand.before))
        for key in operands
        for operand, before in _tensors(operands[key], arguments[key])
        if operand.after and operand.before.storage not in free
    ]


def results(result: Any) -> list[Output]:
    def convert(leaf: Any) -> Output:
        if isinstance(leaf, Tensor):
            return Output(_read(leaf), record=leaf)
        return Output(torch.tensor(leaf) if isinstance(leaf, bool | int | float) else None)

    return [convert(leaf) for leaf in leaves(result)]


def _read(record: Tensor) -> torch.Tensor:
    """A replay changes no argument, so a large call need not be in memory twice."""
    return to_torch(replace(record, dtype="uint8") if record.dtype == _PAIRS else record, True)


def _tensors(operand: Any, argument: Any) -> list[tuple[Operand, torch.Tensor]]:
    pairs = zip(leaves(operand), leaves(argument), strict=True)
    return [pair for pair in pairs if isinstance(pair[0], Operand)]


@dataclass
class Recorded(Call):
    """A call from a dump, which holds what it returned but not what else it wrote."""

    inputs_after: bool = False  # Whether its inputs may have been recorded after it ran.


def require_inputs(call: Call) -> None:
    """Refuse a call that overwrites its input, if the dump may hold the new values."""
    if isinstance(call, Recorded) and call.inputs_after:
        raise NotJudged("this release of msprobe may have recorded its inputs after the call")
