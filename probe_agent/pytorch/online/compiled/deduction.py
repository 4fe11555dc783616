"""Deduces the node of a buffer that passes from one generated kernel to another.

The reader computes its results from its arguments alone. So if just one of those is unknown, it
holds a node that the writer could compute, and that leaves the reader in need of nothing else.
A wrong guess would be a false alarm, so the node must be the only such one of its shape and dtype.
"""

from collections.abc import Iterable, Set

from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.launches import Content, Launch, fitted
from probe_agent.pytorch.online.compiled.lowered_graph import Symbols, Value, is_view, sources_of
from probe_proto.graph import INPUT, OPAQUE
from probe_proto.torch_operators import is_pointwise


def deduce(reader: Launch, symbols: Symbols) -> None:
    """Note the node in the buffer's `Content`. Call this for the launches in their order."""
    unknown = _unknown_reads(reader)
    if len(unknown) != 1 or (writer := (content := unknown.pop()).writer) is None:
        return
    if content.nodes or content.is_part or _unknown_reads(writer):
        return
    given, earlier = _given(reader, symbols), _given(writer, symbols)
    results = [node for access in reader.writes for node, _ in access.content.nodes]

    def lacks(nodes: Iterable[Value], known: Set[Value]) -> bool:
        reached = _reached(nodes, known | given | earlier) - known
        return any(v in given or v in earlier or v.operator in (INPUT, OPAQUE) for v in reached)

    candidates = [
        (node, view)
        for node in _reached(results, given | earlier) - given
        if node.dtypes == [content.dtype]
        and (view := fitted(symbols, content.view, node.shape or ()))
        and not (is_view(node) or lacks([node], earlier) or lacks(results, given | {node}))
    ]
    if len(candidates) == 1 and lacks(results, given):
        # A reduction may be stored halfway, as the sum of a mean is.
        overload = compiler.find_operator(candidates[0][0].operator)
        if overload is not None and is_pointwise(overload):
            content.nodes, content.is_whole = [candidates[0]], True


def _unknown_reads(launch: Launch) -> set[Content]:
    contents = {access.content for access in launch.reads if not access.content.is_whole}
    return {content for content in contents if not content.may_be_dead}


def _given(launch: Launch, symbols: Symbols) -> set[Value]:
    held = (node for access in launch.reads for node, _ in access.content.nodes)
    return {source for node in held for source, _ in sources_of(node, symbols)}


def _reached(nodes: Iterable[Value], ends: Set[Value]) -> set[Value]:
    reached, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += [] if node in ends else node.operands
    return reached
