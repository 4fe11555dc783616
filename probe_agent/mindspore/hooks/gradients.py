"""Watches the gradients that enter and leave one call, without changing the autograd graph.

A view or a backward hook of MindSpore's would add a node. Gradients would then be added up in
another order, and the job's weights would differ in their last bits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mindspore

from probe_agent.mindspore import runtime, values
from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_proto.call import Tensor

# MindSpore 2.7.0 does not show its graph.
VISIBLE = hasattr(mindspore.Tensor, "_grad_node")

Contain = Callable[[Callable[[], None]], object]
# A node, and which of its outputs.
_Edge = tuple[Hashable, int]


class NotSeparable(Exception):
    """A backward that cannot be watched by itself. The text says why."""

    def __init__(self, reason: str = "its gradients cannot be told from other calls'") -> None:
        super().__init__(reason)


class Receiver(NamedTuple):
    """The functions that a call's gradients are reported to.

    `end` takes the gradient of each output, and the parts that add up to that of each input. It is
    then dropped, so the copies that it holds go even if the job keeps its graph.
    """

    end: Callable[[list[Tensor | None], list[list[Tensor]]], None]
    begin: Callable[[], bool] = lambda: True  # Backward is about to run. Are its gradients wanted?
    repeat: Callable[[], None] = lambda: None  # Another pass goes through the call.


class Passes:
    """The backward passes that are running. There are several under a recomputation."""

    def __init__(self, contain: Contain) -> None:
        self.contain = contain
        self.number = 0
        self._open: list[list[Callable[[], None]]] = []

    def __len__(self) -> int:
        return len(self._open)

    def at_end(self, action: Callable[[], None]) -> None:
        if self._open:
            self._open[-1].append(action)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.number += not self._open
        self._open.append([])
        try:
            yield
        finally:
            actions = self._open.pop()
        for action in actions:
            self.contain(action)


class Ends:
    """The edges by which a call's gradients will leave. Make it before an input is written."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._shapes = [tuple(tensor.shape) for tensor in inputs]
        self._nodes = [tensor._grad_node if VISIBLE else None for tensor in inputs]
        self._positions: dict[_Edge, int] = {}
        self._ambiguous = False
        for at, (tensor, node) in enumerate(zip(inputs, self._nodes, strict=True)):
            if node is not None:
                first = self._positions.setdefault((_identity(node), tensor._output_index), at)
                self._ambiguous |= node.is_leaf() and inputs[first] is not tensor
        inner = [node for node in self._nodes if node is not None and not node.is_leaf()]
        self._newest = max((node._sequence_nr() for node in inner), default=-1)

    def watch(self, outputs: Sequence[Any], closed: bool, passes: Passes, to: Receiver) -> None:
        """Have the call's gradients, if it has any, go `to` a receiver. Raises NotSeparable.

        A `closed` call uses no tensor but its inputs, as an API does and a Cell does not.
        """
        if not VISIBLE:
            if any(tensor._has_auto_grad() for tensor in outputs):
                raise NotSeparable("backward needs MindSpore 2.7.2 or later")
            return
        nodes, entries = self._entries(outputs)
        if not nodes:
            return
        if self._ambiguous:
            raise NotSeparable
        exits = self._exits(nodes, entries, closed)
        border = {**entries, **exits}
        watch = _Watch(to, passes, len(outputs), self._shapes, len(border))
        for key in border:
            nodes[key].register_prehook(partial(watch.before, entries.get(key, ())))
            nodes[key].register_hook(partial(watch.after, exits.get(key, ())))

    def _entries(self, outputs: Sequence[Any]) -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
        nodes: dict[Hashable, Any] = {}
        entries: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for at, tensor in enumerate(outputs):
            if (node := tensor._grad_node) is not None and self._is_new(node):
                nodes[key := _identity(node)] = node
                entries[key].setdefault(tensor._output_index, at)
        return nodes, {key: list(slots.items()) for key, slots in entries.items()}

    def _exits(
        self, nodes: dict[Hashable, Any], entries: dict[Hashable, Any], closed: bool
    ) -> dict[Hashable, list[tuple[int, int]]]:
        exits: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        waiting = list(nodes) if closed or self._positions else []
        for key in waiting:  # The list grows as we go.
            for index, (node, slot) in enumerate(nodes[key].next_functions):
                if node is None:
                    continue
                following = _identity(node)
                if (following, slot) in self._positions:
                    exits[key].append((index, self._positions[following, slot]))
                elif closed and (
                    not self._is_new(node) or slot in dict(entries.get(following, ()))
                ):
                    raise NotSeparable
                elif following not in nodes and self._is_new(node):
                    nodes[following] = node
                    waiting.append(following)
        return exits

    def _is_new(self, node: Any) -> bool:
        return not node.is_leaf() and bool(node._sequence_nr() > self._newest)


def _identity(node: Any) -> Hashable:
    """Return a key. A node's object is made anew each time, and old releases only name a leaf."""
    if not node.is_leaf():
        return "inner", node._sequence_nr()
    return "leaf", node._unique_id() if hasattr(node, "_unique_id") else node.name()


class _Watch:
    """The nodes own it, so it holds none of them. Only the first pass counts."""

    def __init__(
        self,
        receiver: Receiver,
        passes: Passes,
        outputs: int,
        shapes: Sequence[tuple[int, ...]],
        nodes: int,
    ) -> None:
        self._end, self._begin, self._repeat = receiver
        self._passes = passes
        self._shapes = shapes
        self._waiting = nodes
        self._last_pass: int | None = None
        self._open = False
        self._whole = True  # Some of the parts of a gradient would look like a wrong one.
        self._incoming: list[Tensor | None] = [None] * outputs
        self._outgoing: list[list[Tensor]] = [[] for _ in shapes]

    def before(self, entries: Sequence[tuple[int, int]], gradients: Any) -> None:
        self._passes.contain(partial(self._enter, entries, gradients))

    def after(self, exits: Sequence[tuple[int, int]], gradients: Any, _: Any) -> None:
        if self._open:
            self._passes.contain(partial(self._leave, exits, gradients))

    def _enter(self, entries: Sequence[tuple[int, int]], gradients: Any) -> None:
        if self._last_pass is None:
            self._open = self._begin()
            self._passes.at_end(self._finish)  # Some of the nodes may never run.
        elif self._last_pass != self._passes.number:
            self._repeat()
        self._last_pass = self._passes.number
        for slot, position in entries if self._open else ():
            self._incoming[position] = self._copy(gradients[slot])

    def _leave(self, exits: Sequence[tuple[int, int]], gradients: Any) -> None:
        for index, position in exits:
            if index < len(gradients) and (copy := self._copy(gradients[index])) is not None:
                self._whole &= copy.shape == self._shapes[position]
                self._outgoing[position].append(copy)
        self._waiting -= 1
        if not self._waiting:
            self._finish()

    def _finish(self) -> None:
        if self._open:
            incoming = self._incoming
            outgoing = [parts if self._whole else [] for parts in self._outgoing]
            self._open, self._incoming, self._outgoing = False, [], []
            end = self._end
            del self._end
            end(incoming, outgoing)

    def _copy(self, gradient: Any) -> Tensor | None:
        if values.is_tensor(gradient):
            runtime.wait()
            try:
                return values.read(gradient)
            except ReadFailed:  # Or the backward would pass on the gradients that remain.
                raise
            except Unreadable:
                self._whole = False
        return None
