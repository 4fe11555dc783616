"""The diagnosis of a graph's fault, and the subgraphs that its reproducer runs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from probe_proto.call import Call, Tensor, leaves, map_leaves
from probe_proto.graph import COMPILED, INPUT, ITEM, MASK, Graph, Ref
from probe_server.diagnosis import patterns, saved_call
from probe_server.replay.graphs.program import Program, graph_of
from probe_server.replay.graphs.regions import GraphOutput
from probe_server.replay.graphs.steps import steps_for
from probe_server.verdict.graphs import NO_VIEW
from probe_server.verdict.output_verdict import Fault

# The operators of a reproducer that are not the graph's own. Its tensors may be laid out otherwise.
_STAND_INS = {
    ITEM: "getitem",
    **dict.fromkeys(("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"),
}


def diagnose(call: Call, fault: Fault) -> str:
    """Say how the output is wrong, which operators made it, and how to do without them."""
    assert isinstance(fault.output, GraphOutput)
    graph = graph_of(call)
    made = f"the {'compiled' if graph.fused else 'replayed'} {fault.output.origin()}"
    pattern = patterns.diagnose(call, fault) or "a wrong result"
    if call.operator.startswith(COMPILED):
        where = call.site.module or "the function there"
        way = f"to go round it, put torch.compiler.disable on {where}"
    else:
        way = "to go round it, run that part outside the captured graph (vLLM: --enforce-eager)"
    return "; ".join(filter(None, [f"{pattern}, from {made}", graph.notes, way]))


def pack(call: Call, fault: Fault, found: str) -> dict[str, Any]:
    """Return the content of call.pt, with the graph twice: what the output needs, and all."""
    assert isinstance(fault.output, GraphOutput)
    program, results = Program(call), list(leaves(call.result))
    graph, args = program.graph, list(call.args)
    stored = {
        output.node: result
        for output, result in zip(graph.outputs, results, strict=True)
        if isinstance(output, Ref) and isinstance(result, Tensor)
        if result is not fault.output.record and graph.nodes[output.node].operator != INPUT
    }
    runnable = set[int]()
    for at, node in enumerate(graph.nodes):
        is_refused = at in program.refused or node.operator == MASK
        if not is_refused and all(n in runnable or n in stored for n in node.reads):
            runnable.add(at)
    names = {step.node.name for step in steps_for([fault.output.value])}
    wanted = [at for at, node in enumerate(graph.nodes) if node.name in names]
    pairs = zip(graph.outputs, results, strict=True)
    wanted += [o.node for o, r in pairs if isinstance(o, Ref) and r is fault.output.record]
    # What a graph that writes has at its end may not be what a node has read.
    given = {at for at in stored if at not in runnable or not program.writes}
    graphs = {
        "smallest": _listed(graph, _ancestry(graph, wanted, given) & runnable, stored, args),
        "whole": _listed(graph, runnable, stored, args),
    }
    flags = {key: value for key, value in call.precision.items() if key != "autocast"}
    plain = replace(call, operator=COMPILED, args=tuple(args), kwargs={}, precision=flags)
    plain.kwargs = {key: _numbered(graph, len(args), *value) for key, value in graphs.items()}
    case = saved_call.pack(plain, fault, found)
    if fault.output.aliases is not None and fault.decision.pattern.endswith(NO_VIEW):
        tensors = [value["tensor"] for value in case["args"] if isinstance(value, dict)]
        case["check"].update(kind="form", apart_from=tensors[fault.output.aliases])
    return {**case, "operator": call.operator, "backend": graph.backend or "inductor"}


def _ancestry(graph: Graph, wanted: list[int], given: Collection[int]) -> set[int]:
    found = set(wanted)
    for at in reversed(range(len(graph.nodes))):
        if at in found:
            found.update(read for read in graph.nodes[at].reads if read not in given)
    return found


def _listed(
    graph: Graph, kept: set[int], stored: dict[int, Tensor], args: list[Any]
) -> tuple[list[int], dict[int, int]]:
    """Return the nodes to run, and the argument for each other that they read, added if new."""
    positions = {at: position for position, at in enumerate(graph.inputs)}
    nodes = sorted(kept - positions.keys())
    for read in sorted({read for at in nodes for read in graph.nodes[at].reads} - kept):
        if read not in positions:
            positions[read] = len(args)
            args.append(replace(stored[read], storage=-len(args) - 1, offset=0))
    return nodes, positions


def _numbered(graph: Graph, first: int, kept: list[int], positions: dict[int, int]) -> Any:
    """Return nodes and outputs in the form that kit/subgraph.py describes."""
    numbers = {**positions, **{at: number for number, at in enumerate(kept, first)}}

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return leaf
        return (numbers[leaf.node],) if leaf.node in numbers else None

    nodes = []
    for node in (graph.nodes[at] for at in kept):
        if not all(key.isidentifier() for key in node.kwargs):  # They go into generated code.
            raise saved_call.NotKept("one of its graph's keywords is not a name")
        keywords = [[key, value] for key, value in node.kwargs.items()]
        operator = _STAND_INS.get(node.operator, node.operator)
        nodes.append([operator, *map_leaves(argument, [list(node.args), keywords])])
    return [nodes, map_leaves(argument, list(graph.outputs))]
