"""Finds the nodes of autograd that one run of a graph has made, and where gradients pass them."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.online.compiled import compiler
from probe_proto.call import leaves
from probe_proto.torch_values import PLAIN_TYPES, storage_key


class Backward(NamedTuple):
    """The nodes of one run, whose entries have the numbers of `incoming`."""

    span: gradients.Span
    # Each tells if the job has changed an output that is a view. Its gradient then skips its nodes.
    change_checks: list[Callable[[], bool]]


class BackwardNodes:
    """Make it before the run, which may change an input's edge. It holds the job's tensors."""

    def __init__(self, inputs: Sequence[torch.Tensor], incoming: Iterable[int]) -> None:
        """`incoming` are the outputs that take a gradient, where `~n` is input n once changed."""
        self._inputs, self._incoming = inputs, list(incoming)
        edges = {at: gradients.edge_to(t) for at, t in enumerate(inputs) if t.requires_grad}
        self._ends = {edge: at for at, edge in edges.items()}
        self._has_repeated_input = len(self._ends) < len(edges)
        self._numbers = range(first := compat.next_node_number(), first)
        self._outputs: dict[int, torch.Tensor] = {}

    def find(self, returned: Sequence[Any]) -> list[Any]:
        """Return them after the run, or none if autograd runs their kernels one by one."""
        values = {**dict(enumerate(returned)), **{~at: t for at, t in enumerate(self._inputs)}}
        self._outputs = {at: values[at] for at in self._incoming if torch.is_tensor(values.get(at))}
        self._numbers = range(self._numbers.start, compat.next_node_number())
        nodes = gradients.nodes_behind(list(self._outputs.values()), self._numbers)
        return nodes if any(map(compiler.is_custom_node, nodes)) else []

    def backward(self) -> Backward | None:
        """Return None if their gradients cannot be told from the job's others."""
        if self._has_repeated_input or self._changes_shared_memory() or compat.compiles_backward():
            return None
        if len(self._outputs) < len(self._incoming):
            return None
        # The gradient of an output's view is in that output's, and an input's passes the graph by.
        stops = {*self._ends, *map(gradients.edge_to, self._outputs.values())}
        detours = {at: self._detour(tensor, stops) for at, tensor in self._outputs.items()}
        own = {at: tensor for at, tensor in self._outputs.items() if detours[at] is None}
        span = gradients.span_between(self._ends, list(own.values()), self._numbers)
        if span is None or not set(span.nodes).isdisjoint(leaves(list(detours.values()))):
            return None
        numbers = list(own)
        entries = [[(slot, numbers[at]) for slot, at in each] for each in span.entries]
        views = [t for t in own.values() if t._is_view() and type(t) in PLAIN_TYPES]
        checks = [_change_check(t) for t in views if not compiler.is_custom_node(t.grad_fn)]
        return Backward(span._replace(entries=entries), checks)

    def _changes_shared_memory(self) -> bool:
        """The gradient of such a change goes through a node for the whole base."""
        if not (changed := [~at for at in self._incoming if at < 0]):
            return False
        storages = [storage_key(compat.local_tensor(tensor)) for tensor in self._inputs]
        users = Counter(storages)
        return any(self._inputs[at]._is_view() or users[storages[at]] > 1 for at in changed)

    def _detour(self, output: torch.Tensor, stops: Container[Hashable]) -> list[Any] | None:
        """Return the nodes by which it is only a view of an input or another output, if it is."""
        edge: Any = gradients.edge_to(output)
        if edge in self._ends:
            return []
        nodes, node = list[Any](), output.grad_fn if output._is_view() else None
        while node is not None and not compiler.is_custom_node(node):
            if node._sequence_nr() not in self._numbers or len(node.next_functions) != 1:
                break
            nodes.append(node)
            node, _ = edge = node.next_functions[0]
            if edge in stops or id(getattr(node, "variable", None)) in stops:
                return nodes
        return None


def _change_check(tensor: torch.Tensor) -> Callable[[], bool]:
    """Follow its version without keeping its memory."""
    alias, version = tensor.detach(), tensor._version
    alias.data = alias.new_empty(0)
    return lambda: bool(alias._version != version)
