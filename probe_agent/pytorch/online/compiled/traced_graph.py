"""A traced graph, and the part of it that one call can carry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from probe_agent.pytorch.online.compiled.checks import Limit
from probe_agent.pytorch.online.compiled.places import PlacedGraph, Spot
from probe_proto.call import leaves, map_leaves
from probe_proto.graph import INPUT, OPAQUE, Graph, Node, Ref

_MOST_PARTS = 8


class Role(Enum):
    """What a value of a run is to its graph."""

    ARGUMENT = auto()  # One of its tensors, or after those a constant.
    ROWS = auto()  # What it uses of a large table.
    INDEX = auto()  # Renumbered for those rows.
    INCOMING = auto()  # The gradient of an output, or as `~n` of argument n once it is changed.
    RESULT = auto()  # Of an opaque call.
    OPERAND = auto()  # Of an opaque call.
    MASK = auto()  # What a dropout drew.
    RETURNED = auto()
    GRADIENT = auto()  # Of an argument.


class Slot(NamedTuple):
    """The name of a value that is read from the job."""

    role: Role
    number: int
    item: int = 0

    @property
    def is_of_call(self) -> bool:
        return self.role in (Role.OPERAND, Role.RESULT)


@dataclass(eq=False)
class Step:
    """A node whose arguments hold other steps, so that any can be added or dropped."""

    operator: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    spot: Spot = field(default_factory=Spot)
    storage: int | None = None  # Of its result, if that is one tensor.
    size: int = 0  # The bytes of its results.
    computes: bool = False  # Whether those are new.
    writes: Set[int] = frozenset()  # Storages. An input writes its own.
    slot: Slot | None = None  # Where its result must come from, for an input or a draw.

    @property
    def operands(self) -> list[Step]:
        return [v for v in leaves([self.args, list(self.kwargs.values())]) if isinstance(v, Step)]

    @property
    def is_argument(self) -> bool:
        return self.slot is not None and self.slot.role in (Role.ARGUMENT, Role.ROWS)


class Part(NamedTuple):
    """What a call carries of a graph."""

    graph: PlacedGraph
    inputs: list[Slot]
    outputs: list[Slot]
    changed: list[Slot]  # The inputs that it writes.
    judged: int  # How many of the graph's results it has, changed inputs included.
    omitted: int

    @property
    def slots(self) -> list[Slot]:
        return [*self.inputs, *self.outputs]


class TracedGraph:
    """The steps of a forward, or of a forward and its backward, and the outputs that they give."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Mapping[Slot, Step],
        template: Graph,
        written: Set[int],
    ) -> None:
        """`written` are the storages of the arguments that it changes, but for opaque calls."""
        self._steps, self._outputs, self._template = steps, outputs, template
        self._written = written
        self._parts: dict[tuple[int, frozenset[Slot]], Part] = {}
        self.length = len(steps)

    def reach(self, limit: Limit, sizes: Mapping[Slot, int], missing: frozenset[Slot]) -> int:
        """Return how many of its first steps are within the limit. `sizes` are those that vary."""
        live, outputs, _ = self._select(self.length, missing)
        sent, computed, counted = 0, 0, set[Step]()
        returned = set(outputs.values())
        for at, step in enumerate(self._steps):
            if step not in live or (step.operator == INPUT and step not in returned):
                continue
            for each in {step, *step.operands} - counted:
                if each.slot is not None:
                    counted.add(each)
                    sent += sizes.get(each.slot, each.size) * (1 + (each.storage in self._written))
            sent += step.size * (step in returned)
            computed += step.size * step.computes
            if sent > limit.sent or computed > limit.computed:
                return at
        return self.length

    def part(self, end: int, missing: frozenset[Slot]) -> Part:
        """Return what the steps before `end` give without the values that are `missing`."""
        if (part := self._parts.get((end, missing))) is None:
            if len(self._parts) >= _MOST_PARTS:
                self._parts.clear()
            part = self._parts[end, missing] = self._part(*self._select(end, missing))
        return part

    def _select(self, end: int, missing: Set[Slot]) -> tuple[set[Step], dict[Slot, Step], set[int]]:
        """Return the steps to run, their outputs, and the storages whose last value is unknown."""
        known, unknown = list[Step](), set[int]()
        lost: set[Step] = set()
        for at, step in enumerate(self._steps):
            is_late = at >= end and step.operator != INPUT
            lacks = any(each in lost or each.storage in unknown for each in step.operands)
            if is_late or lacks or step.slot in missing:
                lost.add(step)
                unknown |= step.writes
            else:
                known.append(step)
        beyond = set(self._steps[end:])
        outputs = {
            slot: step
            for slot, step in self._outputs.items()
            if not (slot in missing or step in lost or step in beyond or step.storage in unknown)
        }
        ends = {step.storage for step in outputs.values()} | (self._written - unknown)
        while True:  # Whatever writes an argument that is sent must run, or it would seem changed.
            live = _needed(known, set(outputs.values()), ends)
            if not (more := {s.storage for s in live if s.is_argument} - unknown - ends):
                return live, outputs, unknown
            ends |= more

    def _part(self, live: set[Step], outputs: dict[Slot, Step], unknown: set[int]) -> Part:
        steps = [step for step in self._steps if step in live]
        judged = len(outputs) + len(self._written - unknown)
        omitted = len(self._outputs) + len(self._written) - judged
        outputs |= {s.slot: s for s in steps if s.slot and s.slot.role is Role.MASK}
        if unsettled := [step for step in steps if step.is_argument and step.storage in unknown]:
            steps.append(Step(OPAQUE, ("the rest of the graph", *unsettled)))
        refs = {step: Ref(at) for at, step in enumerate(steps)}
        nodes = tuple(_node(step, refs) for step in steps)
        used = {node.operator for node in nodes}
        graph = Graph(
            nodes,
            tuple(refs[step] for step in outputs.values()),
            {name: schema for name, schema in self._template.schemas.items() if name in used},
            backend=self._template.backend,
        )
        written = {at for step in steps if step.operator != INPUT for at in step.writes}
        inputs = [step for step in steps if step.operator == INPUT]
        return Part(
            PlacedGraph(graph),
            list(_slots(inputs)),
            list(outputs),
            list(_slots([step for step in inputs if step.storage in written - unknown])),
            judged,
            omitted,
        )


def _slots(steps: Sequence[Step]) -> Iterator[Slot]:
    return (step.slot for step in steps if step.slot is not None)


def _needed(steps: Sequence[Step], wanted: set[Step], storages: Set[int | None]) -> set[Step]:
    """Return the steps that `wanted` need, and that make what `storages` hold in the end."""
    live, read = set(wanted), set(storages)
    for step in reversed(steps):
        if step in live or not read.isdisjoint(step.writes):
            live.update([step, *step.operands])
            read.update(operand.storage for operand in step.operands)
    return live


def _node(step: Step, refs: Mapping[Step, Ref]) -> Node:
    def argument(value: Any) -> Any:
        return map_leaves(lambda leaf: refs[leaf] if isinstance(leaf, Step) else leaf, value)

    name = f"{step.operator.split('.')[:2][-1]}_{refs[step].node}"
    keywords = {key: argument(value) for key, value in step.kwargs.items()}
    return Node(
        name, step.operator, argument(tuple(step.args)), keywords, step.dtypes, *step.spot[:2]
    )
