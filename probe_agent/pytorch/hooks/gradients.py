"""Watches the gradients that enter and leave one call, without changing the autograd graph.

The call's nodes are those between its outputs and its inputs. Hooks on them only read. The nodes
own the hooks, so nothing here may hold a node.
"""

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat, devices
from probe_proto.call import Buffer, Tensor
from probe_proto.torch_values import PLAIN_TYPES, dtype_name, read_elements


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
            ends.setdefault(edge_to(tensor), position)
    return span_between(ends, outputs, numbers, written[:1] if len(written) == 1 else ())


def span_between(
    ends: dict[Hashable, int],
    outputs: Sequence[torch.Tensor],
    numbers: range,
    written: Sequence[int] = (),
) -> Span | None:
    """`ends` has each input's `edge_to`. One further edge may be that of a `written` input."""
    starts = _starts(outputs)
    nodes = list(dict.fromkeys(node for node, _ in starts))
    if not nodes or any(edge in ends or edge[0]._sequence_nr() not in numbers for edge in starts):
        return None
    seen, unplaced = set(nodes), list(written)
    exits: list[list[tuple[int, int]]] = []
    for node in nodes:  # The list grows as we go.
        exits.append([])
        for index, edge in enumerate(node.next_functions):
            if edge[0] is None:
                continue
            if edge in starts:
                return None
            if (end := ends.get(edge) if edge in ends else ends.get(_leaf_behind(edge[0]))) is None:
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


def find_border(
    ends: Mapping[Hashable, int], outputs: Sequence[torch.Tensor], numbers: range
) -> Span | None:
    """Return only the nodes where gradients enter a module's call, or leave it for an input.

    `ends` has each input's `edge_to`, and its position. Edges to parameters are of no concern.
    """
    entries: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    for (node, slot), position in _starts(outputs).items():
        if (node, slot) not in ends and _made_in(node, numbers):
            entries[node].append((slot, position))
    exits: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    nodes, seen = list(entries) if ends else [], set(entries)
    has_leaves = any(isinstance(key, int) for key in ends)
    for node in nodes:  # The list grows as we go.
        for index, edge in enumerate(node.next_functions):
            if edge[0] is None:
                continue
            end = ends.get(edge, ends.get(_leaf_behind(edge[0])) if has_leaves else None)
            if end is not None:
                exits[node].append((index, end))
            elif edge[0] not in seen and _made_in(edge[0], numbers):
                seen.add(edge[0])
                nodes.append(edge[0])
    border = list({**entries, **exits})
    if not border:
        return None
    return Span(border, [entries[node] for node in border], [exits[node] for node in border])


def nodes_behind(outputs: Sequence[torch.Tensor], numbers: range) -> list[Any]:
    """Return the nodes that a call has made on the way to its outputs."""
    nodes, seen = list[Any](), set[Any]()
    edges = list(_starts(outputs))
    for node, _ in edges:  # The list grows as we go.
        if node is not None and node not in seen and _made_in(node, numbers):
            seen.add(node)
            nodes.append(node)
            edges += node.next_functions
    return nodes


def edge_to(tensor: torch.Tensor) -> Hashable:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else id(tensor)


def _starts(outputs: Sequence[torch.Tensor]) -> dict[tuple[Any, int], int]:
    return {
        (tensor.grad_fn, tensor.output_nr): position
        for position, tensor in enumerate(outputs)
        if tensor.grad_fn is not None
    }


def _made_in(node: Any, numbers: range) -> bool:
    """Whether the call made the node. In torch 2.1, a custom function's tells no number."""
    return not hasattr(node, "_sequence_nr") or node._sequence_nr() in numbers


def _leaf_behind(node: Any) -> Hashable:
    """Return the leaf's id, even behind a cast, which autocast shares among a weight's uses."""
    if node.name() == "ToCopyBackward0" and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    return id(getattr(node, "variable", None))


class Covered(threading.local):
    """The running node, if it is part of a backward that is checked as a whole."""

    node: int | None = None

    def __bool__(self) -> bool:
        running = None if self.node is None else compat.current_node()
        return running is not None and running._sequence_nr() == self.node


# It takes the gradient of each output, and for each input the parts that add up to its gradient.
Deliver = Callable[[dict[int, Tensor], dict[int, list[Tensor]]], None]
Read = Callable[[torch.Tensor], Tensor]
Contain = Callable[[Callable[[], None]], None]


class SpanHooks:
    """The hooks on a span's nodes, which autograd's threads call.

    Only the first pass counts. After that, a second derivative may enter in the middle.
    """

    def __init__(self, span: Span, contain: Contain, everywhere: bool = True) -> None:
        """`contain` runs its argument, if the task is on, and lets no error of ours out.

        Unless `everywhere`, there are hooks only where a gradient enters or leaves.
        """
        self._contain = contain
        self._edges = [position for exits in span.exits for _, position in exits]
        self._waiting = 0
        self._last_pass: int | None = None
        self._done = False
        for node, entries, exits in zip(*span, strict=True):
            if everywhere or entries:
                node.register_prehook(partial(self._hook, self._enter, entries))
                self._waiting += 1
            if everywhere or exits or not self._edges:
                node.register_hook(partial(self._hook, self._leave, exits))
                self._waiting += 1

    def _begin(self) -> None:
        """The first of the nodes is about to run."""

    def _repeat(self) -> None:
        """Another pass goes through the nodes."""

    @abstractmethod
    def _take_incoming(self, position: int, gradient: torch.Tensor) -> None: ...
    @abstractmethod
    def _take_outgoing(self, position: int, part: torch.Tensor) -> None:
        """An input gets one part for each of its `_edges` that has a gradient."""

    @abstractmethod
    def _end(self) -> None: ...

    def _hook(self, action: Callable[[Any, Any], None], where: Any, grads: Any, *_: Any) -> None:
        self._contain(partial(action, where, grads))

    def _enter(self, entries: list[tuple[int, int]], grads: Any) -> None:
        self._pass_on(self._take_incoming, entries, grads)

    def _leave(self, exits: list[tuple[int, int]], grads: Any) -> None:
        self._pass_on(self._take_outgoing, exits, grads)

    def _pass_on(
        self, take: Callable[[int, torch.Tensor], None], places: list[tuple[int, int]], grads: Any
    ) -> None:
        this_pass = compat.current_graph_task()
        if self._last_pass is None:
            compat.after_backward(partial(self._contain, self._finish))  # Some may never run.
            self._begin()
        elif self._done and this_pass != self._last_pass:
            self._repeat()
        self._last_pass = this_pass
        if self._done:
            return
        for index, position in places:
            if grads[index] is not None:
                take(position, grads[index])
        self._waiting -= 1
        if not self._waiting:
            self._finish()

    def _finish(self) -> None:
        done, self._done = self._done, True
        if not done:
            self._end()


class FirstPassHooks(SpanHooks):
    """Hooks that hear of no later pass at all."""

    _first_pass: int | None = None

    def _hook(self, action: Callable[[Any, Any], None], where: Any, grads: Any, *_: Any) -> None:
        """Compiled autograd traces this, and must find nothing in it."""
        if compat.is_compiling() or compat.current_node() is None:
            return
        if self._first_pass is None:  # Also while the task is off, or two passes could be mixed.
            self._first_pass = compat.current_graph_task()
        if self._first_pass == compat.current_graph_task():
            self._on_first_pass(action == self._enter, partial(super()._hook, action, where, grads))

    def _on_first_pass(self, enters: bool, handle: Callable[[], None]) -> None:
        """A node is about to run if it `enters`, and has run otherwise."""
        handle()


class GradientWatch(FirstPassHooks):
    """The hooks that copy one call's gradients for the online check.

    The call was chosen with its forward. A later pass has its kernels checked one by one.
    """

    def __init__(
        self, span: Span, covered: Covered, read: Read, deliver: Deliver, contain: Contain
    ) -> None:
        self._covered = covered
        self._read: Read = read
        self._deliver: Deliver | None = deliver
        self._incoming: dict[int, Tensor] = {}
        self._outgoing: dict[int, list[Tensor]] = defaultdict(list)
        super().__init__(span, contain)

    def _enter(self, entries: list[tuple[int, int]], grads: Any) -> None:
        if not all(_readable(grads[slot]) for slot, _ in entries if grads[slot] is not None):
            self._done = True  # Its kernels go instead.
            self._let_go()
        if not self._done:
            self._covered.node = compat.current_node()._sequence_nr()
        super()._enter(entries, grads)

    def _leave(self, exits: list[tuple[int, int]], grads: Any) -> None:
        self._covered.node = None
        super()._leave(exits, grads)

    def _take_incoming(self, position: int, gradient: torch.Tensor) -> None:
        self._incoming[position] = self._read(gradient)

    def _take_outgoing(self, position: int, part: torch.Tensor) -> None:
        if _readable(part):
            self._outgoing[position].append(self._read(part))

    def _end(self) -> None:
        deliver = self._deliver
        self._let_go()
        incoming, outgoing, self._incoming, self._outgoing = self._incoming, self._outgoing, {}, {}
        if deliver is not None:
            deliver(
                incoming, {at: p for at, p in outgoing.items() if len(p) == self._edges.count(at)}
            )

    def _let_go(self) -> None:
        """The nodes keep this for as long as the job keeps the graph."""
        self._read, self._deliver = copy_to_host, None


def _readable(gradient: torch.Tensor) -> bool:
    """Whether it can be copied. A vectorised Jacobian's has no memory, nor has a wrapper class."""
    is_plain = type(gradient) in PLAIN_TYPES and gradient.layout == torch.strided
    has_memory = is_plain and compat.has_storage(gradient)
    return has_memory and not devices.obstacle(gradient.device.type)


def copy_to_host(tensor: torch.Tensor) -> Tensor:
    devices.wait_for([tensor.device])  # A kernel's failure that surfaces here is the job's.
    return with_data(tensor, read_elements(tensor))


def with_data(tensor: torch.Tensor, data: Buffer) -> Tensor:
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    return Tensor(dtype, shape, tensor.stride(), data, device=str(tensor.device))
