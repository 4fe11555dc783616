"""Where in the job's model a graph's nodes stand."""

import os
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from probe_agent.pytorch.hooks.labels import Place
from probe_proto import graph as graph_data
from probe_proto.call import Tensor
from probe_proto.graph import INPUT, Graph
from probe_proto.torch_graph import place_of

_FRAME = re.compile(r'File "([^"]*)", line (\d+), in (.+)\n(?=(.*))')
_SCOPE = re.compile(r"\b[LG](?=\[)|\bgetattr\b")
_WRAPPERS = frozenset({
    "_modules", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
})  # fmt: skip
_SELF = ("self", "fn")  # What the compiled function calls the module that is running.
_MOST_CALLERS = 256


class Spot(NamedTuple):
    """What the compiler noted of a node."""

    module: str = ""  # An expression, such as `L['self'].layers[0]`.
    source: str = ""
    innermost: str = ""  # As Inductor's text has it: `FILE:LINE in FUNCTION, code: CODE`.


def spot_of(node: Any) -> Spot:
    frames = _FRAME.findall((node.meta.get("stack_trace") or "").strip())
    innermost = "{}:{} in {}, code: {}".format(*map(str.strip, frames[-1])) if frames else ""
    return Spot(*place_of(node), innermost)


def split_line(line: str) -> tuple[str, str]:
    """Part a line's file and number from its function and code."""
    found = re.fullmatch(r"(.*?:\d+) in (.*)", line)
    return (found[1], found[2]) if found else ("", "")


def locate(module: str, source: str, caller: Place) -> tuple[str, str]:
    """Return a node's module and source as reports give them. Its graph was run from `caller`."""
    root, path = _split(module)
    if path and root in _SELF and caller.modules[:1] not in ((), ("",)):
        path = f"{caller.module}.{path}"
    return path or caller.module, os.path.basename(source) or caller.source


@lru_cache(4096)
def _split(module: str) -> tuple[str, str]:
    root, *parts = re.findall(r"[\w-]+", _SCOPE.sub("", module)) or [""]
    if root == "args" and parts[:1] == ["0"]:  # A decorator stands around `forward`.
        root, parts = _SELF[0], parts[1:]
    return root, ".".join(part for part in parts if part not in _WRAPPERS)


class PlacedGraph:
    """A graph, encoded once for each caller. Many layers may share one compiled graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._encoded: dict[tuple[str, str], Tensor] = {}

    def keywords(self, caller: Place) -> dict[str, Tensor]:
        """Return the keyword arguments of a call that carries it."""
        if (encoded := self._encoded.get(key := (caller.module, caller.source))) is None:
            if len(self._encoded) >= _MOST_CALLERS:
                self._encoded.clear()
            nodes = []
            for node in self.graph.nodes:
                module, source = locate(node.module, node.source, caller)
                is_input = node.operator == INPUT
                nodes.append(node if is_input else replace(node, module=module, source=source))
            encoded = graph_data.to_tensor(replace(self.graph, nodes=tuple(nodes)))
            self._encoded[key] = encoded
        return {graph_data.KEYWORD: encoded}


class Alignment:
    """Finds the nodes of Inductor's text in Dynamo's graph, though the text gives only their lines.

    A line stands in many layers. The one that is meant comes next after the node's operands, or in
    backward lies nearest to the values that forward saved for it. A cache entry may be from before
    the job's file was moved or edited, and then the line is known by its code.
    """

    def __init__(self, spots: Sequence[Spot]) -> None:
        self._spots = spots
        self._by_line: dict[str, list[int]] = {}
        self._modules = {spot.module for spot in spots}
        # Backward's inputs are named after forward's nodes. DDP cuts a graph into several.
        self._forwards: list[dict[str, int]] = []
        self._is_cut = False
        for at, spot in enumerate(spots):
            for key in (spot.innermost, split_line(spot.innermost)[1]) if spot.innermost else ():
                self._by_line.setdefault(key, []).append(at)

    def admits(self, module: str) -> bool:
        """Whether a cache entry's note of a module can be meant for this graph."""
        return module in self._modules and not self._is_cut

    def find(
        self, nodes: Iterable[tuple[str, str, Sequence[str]]], data: Set[str], backward: bool
    ) -> dict[str, Spot]:
        """Each node is a name, a line and its operands' names. `data` are inputs but no weights."""
        found: dict[str, int] = {}
        self._is_cut |= bool(self._forwards) and not backward
        before = self._forwards[-1] if self._forwards else {}
        saved = {name: before[name] for name in data if backward and name in before}
        derived, latest = set(data), max(before.values(), default=0)
        for name, line, operands in nodes:
            anchors = [saved[operand] for operand in operands if operand in saved]
            near = [found[o] for o in operands if o in found and o in derived] or [latest]
            if is_derived := not derived.isdisjoint(operands):
                derived.add(name)
            if not (places := self._by_line.get(line) or self._by_line.get(split_line(line)[1])):
                continue
            if anchors:
                at = min(places, key=lambda at: abs(at - max(anchors)))
            elif backward:
                at = max([at for at in places if at <= min(near)] or places[:1])
            else:
                at = min([at for at in places if at >= max(near)] or places[-1:])
            found[name] = at
            if is_derived:  # What comes of weights alone may have been moved.
                latest = at
        if not backward:
            self._forwards.append({name: at for name, at in found.items() if name in derived})
        elif len(self._forwards) > 1:
            self._forwards.pop()
        return {name: self._spots[at] for name, at in found.items()}
