"""Reads the values of a graph's run as they appear, and tells what they let the server judge."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial, reduce
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.backward_nodes import Backward
from probe_agent.pytorch.online.compiled.checks import Checks, Limit, too_large
from probe_agent.pytorch.online.compiled.copies import Copies, Later, from_host
from probe_agent.pytorch.online.compiled.opaque_calls import Listener
from probe_agent.pytorch.online.compiled.traced_graph import Part, Role, Slot
from probe_agent.pytorch.online.compiled.tracing import Direction, Trace
from probe_proto.call import Tensor
from probe_proto.torch_values import PLAIN_TYPES, to_torch


class Reading:
    """The values that are read for the forward or the backward of one run."""

    def __init__(
        self, checks: Checks, trace: Trace, direction: Direction, limit: Limit, end: int
    ) -> None:
        """The steps before `end` are within the `limit`."""
        self.direction, self.copies = direction, Copies(checks)
        self.values: dict[Slot, Later] = {}
        # A backward reads them as they are then, and a write through `.data` leaves no trace.
        self.weights: dict[Slot, weakref.ref[torch.nn.Parameter]] = {}
        self.weights_read: dict[Slot, Tensor] = {}
        self.failure = direction.obstacle  # Why it cannot be read.
        self._checks, self._trace, self._limit, self._end = checks, trace, limit, end
        self.missing = direction.unseen
        self.wanted = set(self.part.slots if self.part.judged and not self.failure else ())

    @cached_property
    def listener(self) -> Listener | None:
        if not (self.direction.expected and any(slot.is_of_call for slot in self.wanted)):
            return None
        calls, expected = self._trace.calls, self.direction.expected
        read = partial(Reading.read, weakref.proxy(self))  # Or a cycle would keep the copies.
        return Listener(self._checks, calls, expected, self.wanted, read)

    @property
    def part(self) -> Part:
        return self.direction.graph.part(self._end, self.missing)

    def read(self, slot: Slot, tensor: Any, in_place: bool = False) -> None:
        """One that is read `in_place` shows which others share its memory."""
        if slot not in self.wanted or self.failure or not isinstance(tensor, torch.Tensor):
            return
        placements, local = compiler.placements_of(tensor), compat.local_tensor(tensor)
        if type(local) in PLAIN_TYPES and self.direction.placements.get(slot) in (None, placements):
            try:
                record = self.copies.read(local, in_place)
                self.values[slot] = lambda: record
            except Unreadable as error:
                self.failure = str(error)

    def read_weights(self) -> None:
        """A sharded one may have no memory, if the backward does not need it."""
        for slot, weight in self.weights.items():
            local = None if (tensor := weight()) is None else compat.local_tensor(tensor)
            if type(local) in PLAIN_TYPES and local is not None and compiler.has_values(local):
                with suppress(Unreadable):  # The gradients will fail likewise.
                    self.weights_read[slot] = self.copies.read(local)

    def own_calls(self) -> set[Slot]:
        """Return what is wanted of the opaque calls that it makes itself."""
        first = self.direction.first_call
        return {slot for slot in self.wanted if slot.is_of_call and slot.number >= first}

    def settle(self, absent: Iterable[Slot]) -> None:
        """Leave out whatever depends on values that the run has not shown."""
        mistaken = set(self.listener.mistaken() if self.listener else ())
        misread = (slot for slot in self.wanted if slot.is_of_call and slot.number in mistaken)
        unseen = frozenset({*absent, *misread})
        self.missing |= unseen
        if not self.failure:
            self.direction.note_unseen(unseen)

    @property
    def obstacle(self) -> str:
        """Why some of its results are left out, if any is."""
        if self.failure or not self.part.omitted:
            return self.failure
        if self._end < self.direction.graph.length:
            return too_large(self._limit, self._checks.task.checks_all)
        slot = min(self.missing, key=lambda slot: (slot.role.value, slot.number))
        if slot.is_of_call:
            call = self._trace.calls[slot.number]
            return (
                f"its results depend on {call.cause}, by {call.operator.name}, "
                "whose calls cannot be told in what the backend runs"
            )
        if slot.role is Role.MASK:
            return "its results depend on random numbers, by a dropout that saves no plain mask"
        return "a result or a gradient wraps other tensors, or is placed otherwise than traced"


class BackwardWatch(gradients.FirstPassHooks):
    """The hooks that read a compiled backward's gradients and opaque calls, and then `send`."""

    def __init__(
        self, nodes: Backward, reading: Reading, send: Callable[[], None], checks: Checks
    ) -> None:
        self._reading: Reading | None = reading
        self._send: Callable[[], None] | None = send
        self._checks = checks
        span, self._change_checks = nodes
        # PyTorch's own nodes leave out the gradients that a pass does not ask for.
        self._gives_all = all(
            compiler.is_custom_node(node)
            for node, exits in zip(span.nodes, span.exits, strict=True)
            if exits
        )
        self._unread: set[Slot] = set()
        self._parts: dict[Slot, list[Later]] = defaultdict(list)
        super().__init__(span, self._contain_if_on)

    def _contain_if_on(self, action: Callable[[], None]) -> None:
        if self._checks.apply:
            self._checks.contain(action)
        else:  # Or a gradient that came meanwhile would be taken for zeros.
            self._reading = self._send = None

    def _on_first_pass(self, enters: bool, handle: Callable[[], None]) -> None:
        """Should the node raise, autograd takes the listener off by itself."""
        listener = self._reading and self._reading.listener
        if listener and not enters:
            listener.stop()
        handle()
        if listener and enters and self._reading:
            listener.start()

    def _begin(self) -> None:
        if self._reading is not None and any(has_changed() for has_changed in self._change_checks):
            self._reading.failure = "the job has changed in place a view that it returned"
        elif self._reading is not None:
            self._reading.read_weights()

    def _take_incoming(self, position: int, gradient: torch.Tensor) -> None:
        self._read(Slot(Role.INCOMING, position), gradient)

    def _take_outgoing(self, position: int, part: torch.Tensor) -> None:
        self._read(Slot(Role.GRADIENT, position), part)

    def _read(self, slot: Slot, gradient: torch.Tensor) -> None:
        if (reading := self._reading) is not None and slot in reading.wanted:
            reading.read(slot, gradient)
            if slot in reading.values:
                self._parts[slot].append(reading.values.pop(slot))
            else:
                self._unread.add(slot)

    def _end(self) -> None:
        """The nodes keep this for as long as the job keeps the graph."""
        reading, send, parts = self._reading, self._send, self._parts
        self._reading, self._send, self._parts = None, None, defaultdict(list)
        if reading is None or send is None:
            return
        has_all = self._gives_all and not self._waiting
        for slot, form in reading.direction.gradients.items():
            each = parts[slot]
            is_whole = has_all or 0 < len(each) == self._edges.count(slot.number)
            if slot in reading.wanted and (is_whole or slot.role is Role.INCOMING):
                # To autograd, no gradient is one of zeros.
                reading.values[slot] = partial(_sum, each) if each else partial(_zeros, *form)
        reading.settle(self._unread | (reading.own_calls() - reading.values.keys()))
        send()


def _sum(parts: list[Later]) -> Tensor:
    """DDP cuts a graph into several, and more than one of them may use an input."""
    if len(parts) == 1:
        return parts[0]()
    return from_host(reduce(torch.add, (to_torch(read()) for read in parts)))


def _zeros(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return from_host(torch.zeros((), dtype=dtype, device="cpu").expand(shape))
