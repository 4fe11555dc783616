"""Cuts out the nodes that one generated kernel computes, from the buffers that it reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.launches import Access, Launch, View
from probe_agent.pytorch.online.compiled.lowered_graph import (
    NUMBER,
    Symbols,
    Value,
    base_name,
    evaluate,
    sources_of,
)
from probe_agent.pytorch.online.compiled.places import PlacedGraph, Spot
from probe_proto.call import map_leaves
from probe_proto.graph import INPUT, ITEM, OPAQUE, Graph, Node, Ref
from probe_proto.torch_operators import computes


class Stored(NamedTuple):
    """Where a launch's argument holds the value of a node."""

    line: int  # The launch's.
    position: int
    argument: View | None
    view: View | None  # None for the argument just as it is.
    node: Value
    is_written: bool = False  # If so, it is there once the kernel has run.


@dataclass(eq=False)
class Subgraph:
    """The check of one launch."""

    launch: Launch
    graph: PlacedGraph
    inputs: list[Stored | str]  # A string is the formula of a size.
    outputs: list[Stored]
    spot: Spot
    # The earlier launches that it computes again, for lack of the nodes of their buffers.
    includes: list[Launch] = field(default_factory=list)

    @property
    def first_line(self) -> int:
        lines = [each.line for each in self.inputs if isinstance(each, Stored)]
        return min(lines, default=self.launch.line)


def subgraph_of(launch: Launch, spots: Mapping[str, Spot], symbols: Symbols) -> Subgraph | None:
    """Return None if it is not known what any of its results is."""
    # A buffer often serves several libraries as several views, of which one is enough.
    outputs = {
        (list(sources_of(stored.node, symbols))[-1][0], access.position): stored
        for access in launch.writes
        for stored in _stored(launch, access)
    }
    if not outputs:
        return None
    builder = _Builder(spots, symbols)
    includes = builder.offer_reads(launch)
    refs = tuple(builder.build(stored.node) for stored in outputs.values())
    used = {each.line for each in builder.inputs if isinstance(each, Stored)} - {launch.line}
    earlier = sorted({each.name for each in includes if each.line in used} - {launch.name})
    notes = f"it reads buffers that are only judged here, from {', '.join(earlier)}"
    graph = Graph(
        tuple(builder.nodes),
        refs,
        schemas=builder.schemas,
        backend="inductor",
        notes=notes[:2000] if earlier else "",
    )
    inputs, results = builder.inputs, list(outputs.values())
    return Subgraph(launch, PlacedGraph(graph), inputs, results, builder.spot, includes)


def _stored(launch: Launch, access: Access) -> Iterator[Stored]:
    for node, view in access.content.nodes:
        if view is not None or access.view is None:
            yield Stored(
                launch.line, access.position, access.view, view, node, access in launch.writes
            )


class _Builder:
    def __init__(self, spots: Mapping[str, Spot], symbols: Symbols) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Stored | str] = []
        self.schemas: dict[str, str] = {}
        self.spot = Spot()  # Of the last node that computes and has one.
        self._spots, self._symbols = spots, symbols
        self._stored: dict[Value, Stored] = {}
        self._rearranged: dict[Value, Value] = {}  # How to make a node of one that is stored.
        self._refs: dict[Value | str, Ref] = {}

    def offer_reads(self, launch: Launch) -> list[Launch]:
        """Let the subgraph begin at what the launch reads. Return the others that it needs."""
        launches = [launch]
        for reader in launches:  # The list grows as we go.
            for access in reader.reads:
                for stored in _stored(reader, access):
                    self._offer(stored)
                writer = access.content.writer
                if writer and not access.content.is_whole and writer not in launches:
                    launches.append(writer)
            for access in reader.writes if reader is not launch else ():
                for stored in _stored(reader, access):
                    if stored.node.dtypes == ["bool"]:  # A mask is exact, and may be random.
                        self._offer(stored)
        return launches[1:]

    def _offer(self, stored: Stored) -> None:
        if stored.node not in self._rearranged and stored.node not in self._stored:
            self._stored[stored.node] = stored
            for source, made in list(sources_of(stored.node, self._symbols))[1:]:
                if source not in self._stored:
                    self._rearranged.setdefault(source, made)

    def build(self, output: Value) -> Ref:
        """Add what `output` needs. A chain of nodes may be longer than Python's stack."""
        waiting = [output]
        while waiting:
            value = waiting[-1]
            step = value if value in self._stored else self._rearranged.get(value, value)
            operands = [] if value in self._stored else step.operands
            if missing := [operand for operand in operands if operand not in self._refs]:
                waiting += reversed(missing)
            elif waiting.pop() not in self._refs:
                self._refs[value] = self._add(step)
        return self._refs[output]

    def _add(self, value: Value) -> Ref:
        if (stored := self._stored.get(value)) is not None:
            self.inputs.append(stored)
            return self._append(value, INPUT)
        if (
            value.operator == NUMBER
            and evaluate(formula := value.args[0], self._symbols) is not None
        ):
            if formula not in self._refs:
                self.inputs.append(formula)
                self._refs[formula] = self._append(value, INPUT)
            return self._refs[formula]
        if value.operator in (INPUT, NUMBER):
            return self._append(value, OPAQUE, [f"{value.name}, which the kernel is not given"])
        if "as_strided" in value.operator:  # The buffers need not lie as the graph has them.
            return self._append(value, OPAQUE, [value.operator])
        if value.operator not in (ITEM, OPAQUE):
            overload = compiler.find_operator(value.operator)
            if overload.namespace != "aten":
                self.schemas[value.operator] = str(overload._schema)
            is_cast = base_name(value.operator) == "convert_element_type"
            if not self.spot.module or (computes(overload) and not is_cast):
                self.spot = self._spots.get(value.name, self.spot)
        return self._append(value, value.operator, value.args, value.kwargs)

    def _append(
        self,
        value: Value,
        operator: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Ref:
        def convert(argument: Any) -> Any:
            return map_leaves(lambda v: self._refs[v] if isinstance(v, Value) else v, argument)

        ref, spot = Ref(len(self.nodes)), self._spots.get(value.name, Spot())
        keywords = {key: convert(argument) for key, argument in (kwargs or {}).items()}
        dtypes, name = tuple(value.dtypes) or ("",), f"{value.name}_{ref.node}"
        self.nodes.append(Node(name, operator, convert(tuple(args)), keywords, dtypes, *spot[:2]))
        return ref
