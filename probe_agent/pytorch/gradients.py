"""Watches the gradients that enter and leave one API call, without changing the autograd graph.

The call's nodes are those between its outputs and its inputs. Hooks on them only read. The nodes
own the hooks, so nothing here may hold a node.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from probe_proto.call import Tensor
from probe_proto.torch_values import read_elements


class Span(NamedTuple):
    """A call's part of the graph."""

    nodes: list[Any]
    entries: list[list[tuple[int, int]]]  # For each node: its slot, and which output that is.
    exits: list[list[tuple[int, int]]]  # For each node: its edge, and which input that leads to.


def find_span(
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    written: Sequence[int],
    numbers: range,
) -> Span | None:
    """Return None if the call has no graph, or one that gradients can also enter in other ways.

    `written` are positions in `inputs`, and `numbers` those of the nodes that the call made.
    """
    if any(inputs[position]._is_view() for position in written):
        return None  # Its gradient goes through a node for the whole base.
    ends: dict[Hashable, int] = {}
    for position, tensor in enumerate(inputs):
        if tensor.requires_grad and position not in written:
            key = (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else id(tensor)
            ends.setdefault(key, position)
    starts = {
        (tensor.grad_fn, tensor.output_nr): position
        for position, tensor in enumerate(outputs)
        if tensor.grad_fn is not None
    }
    nodes = list(dict.fromkeys(node for node, _ in starts))
    if not nodes or any(edge in ends or edge[0]._sequence_nr() not in numbers for edge in starts):
        return None
    seen, unplaced = set(nodes), list(written[:1] if len(written) == 1 else ())
    exits: list[list[tuple[int, int]]] = []
    for node in nodes:  # The list grows as we go.
        exits.append([])
        for index, edge in enumerate(node.next_functions):
            if edge[0] is None:
                continue
            if edge in starts:
                return None
            if (end := ends.get(edge, ends.get(_leaf_behind(edge[0])))) is None:
                if edge[0]._sequence_nr() in numbers:
                    nodes += [] if edge[0] in seen else [edge[0]]
                    seen.add(edge[0])
                    continue
                if not unplaced:
                    return None
                end = ends[edge] = unplaced.pop()  # What the written input was before the call.
            exits[-1].append((index, end))
    entries = [[(slot, at) for (n, slot), at in starts.items() if n is node] for node in nodes]
    return Span(nodes, entries, exits)


def _leaf_behind(node: Any) -> Hashable:
    """Autocast shares one cast of a weight among all its uses, so the cast belongs to none."""
    if node.name() == "ToCopyBackward0" and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    return id(getattr(node, "variable", None))


class _Thread(threading.local):
    node: int | None = None


class Covered:
    """Knows whether the running kernel is part of a backward that is checked as a whole."""

    def __init__(self) -> None:
        self.thread = _Thread()

    def __bool__(self) -> bool:
        node = None if self.thread.node is None else torch._C._current_autograd_node()
        return node is not None and node._sequence_nr() == self.thread.node


# It takes the gradient of each output, and for each input the parts that add up to its gradient.
Deliver = Callable[[dict[int, Tensor], dict[int, list[Tensor]]], None]
Contain = Callable[[Callable[[], None]], None]


class GradientWatch:
    """Only the first pass counts. After that, a second derivative may enter in the middle."""

    def __init__(self, span: Span, covered: Covered, deliver: Deliver, contain: Contain) -> None:
        """`contain` runs its argument, if the check is on, and lets no error of ours out."""
        self._covered = covered
        self._deliver: Deliver | None = deliver
        self._contain = contain
        self._incoming: dict[int, Tensor] = {}
        self._outgoing: dict[int, list[Tensor]] = defaultdict(list)
        self._edges = [position for exits in span.exits for _, position in exits]
        self._nodes = self._waiting = len(span.nodes)
        for node, entries, exits in zip(*span, strict=True):
            node.register_prehook(partial(self._hook, self._enter, (node._sequence_nr(), entries)))
            node.register_hook(partial(self._hook, self._leave, exits))

    def _hook(self, action: Callable[[Any, Any], None], where: Any, grads: Any, *_: Any) -> None:
        if self._deliver is not None:
            self._contain(partial(action, where, grads))

    def _enter(self, where: tuple[int, list[tuple[int, int]]], grads: Any) -> None:
        self._covered.thread.node, entries = where
        if self._waiting == self._nodes:  # Some of the nodes may never run.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(self._contain, self._finish))
        for slot, position in entries:
            if grads[slot] is not None:
                self._incoming[position] = _copy(grads[slot])

    def _leave(self, exits: list[tuple[int, int]], grads: Any) -> None:
        self._covered.thread.node = None
        for index, position in exits:
            if grads[index] is not None and grads[index].layout == torch.strided:
                self._outgoing[position].append(_copy(grads[index]))
        self._waiting -= 1
        if not self._waiting:
            self._finish()

    def _finish(self) -> None:
        deliver, self._deliver = self._deliver, None
        incoming, outgoing, self._incoming, self._outgoing = self._incoming, self._outgoing, {}, {}
        if deliver is not None:
            whole = {at: p for at, p in outgoing.items() if len(p) == self._edges.count(at)}
            deliver(incoming, whole)


def _copy(gradient: torch.Tensor) -> Tensor:
    return Tensor(
        dtype=str(gradient.dtype).removeprefix("torch."),
        shape=tuple(gradient.shape),
        strides=gradient.stride(),
        data=read_elements(gradient),
        device=str(gradient.device),
    )
