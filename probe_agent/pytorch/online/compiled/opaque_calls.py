"""The calls in a graph that no server can replay: random ones, collectives, and unknown operators.

Most backends make them through the dispatcher, where they can be seen. Their operands are then
judged as outputs of the graph, and the replay goes on from their results.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat, graph_captures
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.online.collectives.c10d import WAIT_TENSOR
from probe_agent.pytorch.online.compiled.checks import Checks
from probe_agent.pytorch.online.compiled.traced_graph import Role, Slot
from probe_agent.pytorch.operators import Operator, describe
from probe_proto.call import leaves
from probe_proto.torch_values import PLAIN_TYPES, storage_key, tensors_in

WAIT = f"{WAIT_TENSOR}.default"
RANDOM = "random numbers"
# The results of these are there only after their `WAIT`, and those of the others after a wait that
# cannot be seen.
_FUNCTIONAL = ("_c10d_functional.", "c10d_functional.")
_ASYNCHRONOUS = ("c10d.", "symm_mem.", "npu_custom_dist.")
# The argument by which an attention kernel drops out, and its value if it does not.
_NO_DROPOUT = {"dropout_p": 0, "keep_prob": 1}


class OpaqueCall(NamedTuple):
    """A call as the trace has it. Its number is its position among the graph's."""

    operator: Operator
    cause: str
    key: Hashable  # What it is known by in a run. None if the graph does not really make it.
    results: list[tuple[torch.dtype, tuple[int, ...]]]
    after: int  # A bit for each call that it depends on.


def cause_of(func: Any, args: Any, kwargs: Any, has_reference: Callable[[str], bool]) -> str:
    """Return what a call's results depend on that the server lacks, or nothing."""
    operator = describe(func)
    if operator.collective:
        return "other ranks"
    if operator.random:
        return RANDOM
    if "attention" in operator.name:
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        if any({**named, **kwargs}.get(key, off) != off for key, off in _NO_DROPOUT.items()):
            return RANDOM
    is_unknown = operator.computes and not has_reference(operator.name)
    return "an operator that has no reference" if is_unknown else ""


def key_of(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """A compiler may call an operator's form in place, and give dtypes and devices otherwise."""
    values = leaves([args, [kwargs[key] for key in sorted(kwargs)]])
    return _stem(operator), *(
        (value.dtype, *value.shape) if isinstance(value, torch.Tensor) else value
        for value in values
        if isinstance(value, torch.Tensor) or type(value) in (int, float, str)
    )


def _stem(operator: Operator) -> str:
    return operator.name.rpartition(".")[0].removesuffix("_")


def results_of(operator: Operator, args: Any, kwargs: Any, result: object) -> list[torch.Tensor]:
    """Return what it returns or writes, each once."""
    tensors = [*tensors_in(result), *operator.written_tensors(args, kwargs)]
    return list({id(tensor): tensor for tensor in tensors}.values())


def recognisable(calls: Sequence[OpaqueCall], first: int) -> dict[Hashable, list[int]]:
    """Return by their key the calls from `first` on that a run can be sure to tell apart.

    A compiler may swap two that do not depend on each other, unless they are collectives.
    """
    found: dict[Hashable, list[int]] = defaultdict(list)
    for number, call in list(enumerate(calls))[first:]:
        if call.key is not None and not call.operator.name.startswith(_ASYNCHRONOUS):
            found[call.key].append(number)
    return {
        key: numbers
        for key, numbers in found.items()
        if calls[numbers[0]].operator.collective
        or all(calls[later].after >> earlier & 1 for earlier, later in pairwise(numbers))
    }


class Listener:
    """The hook on one run's opaque calls, on the thread that runs the graph."""

    def __init__(
        self,
        checks: Checks,
        calls: Sequence[OpaqueCall],
        expected: Mapping[Hashable, Sequence[int]],
        wanted: Container[Slot],
        read: Callable[[Slot, torch.Tensor], None],
    ) -> None:
        self.active, self.fail = False, checks.host.fail
        self._checks, self._calls, self._expected = checks, calls, expected
        self._wanted, self._read = wanted, read
        self._stems = {_stem(calls[numbers[0]].operator) for numbers in expected.values()}
        self._seen: Counter[Hashable] = Counter()
        self._in_flight: dict[Hashable, Slot] = {}  # By storage.
        self._in_call = False
        self._mode: object = None

    def start(self) -> None:
        try:
            self.active, self._mode = True, Modes(None, self).kernel_mode
            DISPATCH_MODES.insert_above_ours(self._mode)
        except Exception as error:
            self.fail(error)

    def stop(self) -> None:
        DISPATCH_MODES.remove(self._mode)
        self.active, self._mode = False, None

    def mistaken(self) -> Iterator[int]:
        """Yield the calls that the run made more often than the trace, or less."""
        for key, numbers in self._expected.items():
            yield from numbers if self._seen[key] != len(numbers) else ()

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        if self._in_call or not (operator.name == WAIT or _stem(operator) in self._stems):
            return None
        operands = tensors_in(args, *kwargs.values())
        if compat.in_compiler() or any(type(tensor) not in PLAIN_TYPES for tensor in operands):
            return None
        if operator.name == WAIT:
            slot = self._in_flight.pop(storage_key(args[0]), None)
            return slot and (lambda result: self._read_result(slot, args[0]))
        key = key_of(operator, args, kwargs)
        turn, self._seen[key] = self._seen[key], self._seen[key] + 1
        if turn >= len(numbers := self._expected.get(key, ())):
            return None
        for at, tensor in enumerate(operands):
            self._offer(Slot(Role.OPERAND, numbers[turn], at), tensor)
        self._in_call = True
        return partial(self._after_call, numbers[turn], operator, args, kwargs)

    def _after_call(
        self, number: int, operator: Operator, args: Any, kwargs: Any, result: object
    ) -> None:
        self._in_call, results = False, results_of(operator, args, kwargs, result)
        for at, tensor in enumerate(
            results if len(results) == len(self._calls[number].results) else ()
        ):
            if operator.name.startswith(_FUNCTIONAL):
                self._in_flight[storage_key(tensor)] = Slot(Role.RESULT, number, at)
            else:
                self._read_result(Slot(Role.RESULT, number, at), tensor)

    def _read_result(self, slot: Slot, tensor: torch.Tensor) -> None:
        if (tensor.dtype, tensor.shape) == self._calls[slot.number].results[slot.item]:
            self._offer(slot, tensor)

    def _offer(self, slot: Slot, tensor: torch.Tensor) -> None:
        if slot in self._wanted and not graph_captures.under_way():
            self._checks.contain(partial(self._read, slot, tensor))
