"""One of Dynamo's graphs, and what its runs have taught of it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.compiled.dynamo_graph import DynamoGraph
from probe_agent.pytorch.online.compiled.places import Alignment
from probe_agent.pytorch.online.compiled.tracing import Setting, Trace
from probe_proto.torch_values import PLAIN_TYPES

# So many runs with other sizes or scalars need no window. A stale scalar shows at its third value.
_EARLY_RUNS = 4


class CompiledGraph:
    """It lives for as long as Dynamo keeps what the backend has made of it."""

    def __init__(self, graph: DynamoGraph) -> None:
        self.graph = graph
        self.alignment = Alignment(graph.spots)
        self.obstacle = ""  # Why its last call that was taken is not checked in full.
        self.is_hidden = False  # Whether it has kernels that are checked only as part of it.
        self.by_inductor = graph.backend == "inductor"  # Another backend's runs may show it too.
        self.traces: dict[Setting, Trace | str] = {}
        self._scalars: set[Hashable] = set()
        self._early_runs = _EARLY_RUNS

    def end_early_runs(self) -> None:
        self._early_runs = 0

    def is_new(self, args: Sequence[Any]) -> bool:
        """Whether it is one of the first runs with these sizes and scalars."""
        if len(seen := self._scalars) >= self._early_runs:
            return False
        key = tuple([_number(args[at]) for at in self.graph.scalars])
        is_new = key not in seen
        seen.add(key)
        return is_new


def _number(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        with compat.hidden():
            value = value.item() if type(value) in PLAIN_TYPES else None
    return repr(value)  # A NaN is unequal to itself.
