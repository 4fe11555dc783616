"""One run of a graph that is taken: its copies, and the calls of its forward and its backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.online.compiled import masks
from probe_agent.pytorch.online.compiled.backward_nodes import Backward, BackwardNodes
from probe_agent.pytorch.online.compiled.checks import (
    MOST_SAMPLED_BYTES,
    Checks,
    Limit,
    operator,
)
from probe_agent.pytorch.online.compiled.compiled_graph import CompiledGraph
from probe_agent.pytorch.online.compiled.copies import Copies, Later, from_host
from probe_agent.pytorch.online.compiled.places import locate
from probe_agent.pytorch.online.compiled.readings import BackwardWatch, Reading
from probe_agent.pytorch.online.compiled.tables import IndexValues
from probe_agent.pytorch.online.compiled.traced_graph import Role, Slot
from probe_agent.pytorch.online.compiled.tracing import Direction, Trace
from probe_agent.pytorch.online.downloads import DEVICE_TYPES
from probe_agent.pytorch.online.guard_band import same_bytes
from probe_proto.call import Call, Site, Tensor, Value, leaves
from probe_proto.graph import HIDDEN, LEFT_OUT, NARROWED
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import stored_bytes, to_torch

# What was read, and the inputs that have changed.
Values = tuple[dict[Slot, Tensor], dict[Slot, Tensor]]
NOT_WHOLE = "the graph is not checked as a whole"
_WITHOUT_FORWARD = "its forward could not be read"
_NOT_TOLD = "its gradients cannot be told from the job's others"
_WEIGHT_CHANGED = "the job has changed a weight since the forward"


class GraphRun:
    """Backward's hooks keep it, so after its forward it holds no tensor of the job's."""

    def __init__(
        self,
        checks: Checks,
        compiled: CompiledGraph,
        trace: Trace,
        limit: Limit,
        tensors: Sequence[torch.Tensor],
        device_type: str,
        taken: tuple[Site, Place, Hashable],
    ) -> None:
        """Read the inputs of a graph that is about to run. Raises Unreadable.

        It was `taken` at that site and place, and under that signature.
        """
        self._checks, self._compiled, self._trace = checks, compiled, trace
        self._site, self._place, self._signature = taken
        self._tensors = [*tensors, *trace.constants]
        self._precision = precision_flags(device_type)
        self._nodes = trace.backward and BackwardNodes(tensors, trace.backward.incoming)
        self._masks: list[torch.Tensor] = []
        self._rows: dict[Slot, list[int]] = {}
        self._after: dict[Slot, Later] = {}  # The inputs that are read again.
        self._kept: Values | None = None
        indices, sizes = self._find_rows()

        def reading(direction: Direction) -> Reading:
            end = direction.graph.reach(limit, sizes, direction.unseen)
            return Reading(checks, trace, direction, limit, end)

        forward = self._forward = reading(trace.forward)
        if not forward.wanted:
            raise Unreadable(forward.obstacle or "it computes nothing")
        self._backward = None
        if trace.backward is not None and not forward.part.omitted:
            backward = self._backward = reading(trace.backward)
            shared = backward.wanted - backward.own_calls()
            forward.wanted |= {s for s in shared if s.role not in (Role.INCOMING, Role.GRADIENT)}
        if device_type in DEVICE_TYPES:
            forward.copies.expect_device()
        for slot in sorted(forward.wanted, key=lambda slot: slot.number):
            if slot.role is Role.INDEX:
                forward.values[slot] = partial(from_host, indices[slot])
            elif slot.role in (Role.ARGUMENT, Role.ROWS):
                forward.values[slot] = self._read_argument(slot)
        self.listener, self.size = forward.listener, forward.copies.size

    def _find_rows(self) -> tuple[dict[Slot, torch.Tensor], dict[Slot, int]]:
        """Return the renumbered indices, and the bytes of each table's rows."""
        copies = Copies(self._checks)
        values = IndexValues(lambda at: copies.read_now(compat.local_tensor(self._tensors[at])))
        indices, sizes = {}, {}
        for cut in self._trace.cuts:
            rows, renumbered = cut.rows(values)
            indices.update(renumbered)
            for slot, table in cut.tables.items():
                self._rows[slot] = rows
                sizes[slot] = len(rows) * table.width * self._tensors[table.argument].element_size()
        return indices, sizes

    def _read_argument(self, slot: Slot) -> Later:
        copies = self._forward.copies
        if slot.role is Role.ARGUMENT:
            record = copies.read(compat.local_tensor(self._tensors[slot.number]), in_place=True)
            return lambda: record
        argument, offset, count, width = self._trace.cuts[slot.number].tables[slot]
        memory = compat.local_tensor(self._tensors[argument]).detach().view(-1)
        table = memory[offset : offset + count * width].view(count, width)
        return copies.read_rows(table, self._rows[slot])

    @property
    def wants_masks(self) -> bool:
        return bool(self._trace.masks)

    def note_masks(self, found: Sequence[torch.Tensor]) -> None:
        """Take those of one of the graphs that Inductor has made of this one."""
        self._masks += found

    def send_forward(self, result: object) -> None:
        forward, returned = self._forward, list(leaves(result))
        finder, self._nodes = self._nodes, None
        nodes = finder.find(returned) if finder else []
        for at, value in enumerate(returned):
            forward.read(Slot(Role.RETURNED, at), value, in_place=True)
        if self.wants_masks:
            self._read_masks(self._masks or masks.saved_by(nodes))
        forward.settle(forward.wanted - forward.values.keys())
        try:
            self._read_again()
        except Unreadable as error:
            forward.failure = str(error)
        self._compiled.obstacle = forward.obstacle or self._compiled.obstacle
        if finder and nodes and not forward.obstacle:
            self._watch_backward(finder.backward())
        else:
            self._backward = None
        self._tensors, self._masks = [], []
        self._send(self._compiled.graph.name, forward, self._site, self._forward_values)

    def _watch_backward(self, nodes: Backward | None) -> None:
        if nodes is None or (backward := self._backward) is None:
            self._compiled.obstacle, self._backward = _NOT_TOLD, None
            if (site := self._take_backward()) is not None:
                self._checks.skip(self._backward_name, site, f"{NOT_WHOLE}: {_NOT_TOLD}")
            return
        backward.missing |= self._forward.missing
        for slot in self._after.keys() & backward.wanted - {*self._forward.part.changed}:
            if isinstance(tensor := self._tensors[slot.number], torch.nn.Parameter):
                backward.weights[slot] = weakref.ref(tensor)
        BackwardWatch(nodes, backward, self._send_backward, self._checks)

    @property
    def _backward_name(self) -> str:
        return f"{self._compiled.graph.name}.backward"

    def _take_backward(self) -> Site | None:
        return self._checks.take(self._backward_name, self._place, True, self._signature, True)

    def _read_masks(self, found: Iterable[torch.Tensor]) -> None:
        values = self._forward.values
        for number, mask in masks.matched(self._trace.masks, found).items():
            self._forward.read(slot := Slot(Role.MASK, number), mask)
            if slot in values and mask.dtype is not torch.bool:
                values[slot] = partial(lambda read: from_host(to_torch(read()) != 0), values[slot])

    def _read_again(self) -> None:
        """Read what it should change, and as much of the rest as is cheap, the smallest first."""
        part, room = self._forward.part, MOST_SAMPLED_BYTES
        if self._forward.failure or not part.judged:
            return
        sizes = {
            slot: stored_bytes(compat.local_tensor(self._tensors[slot.number]))
            for slot in part.inputs
            if slot.role is Role.ARGUMENT and slot not in part.changed
        }
        others = [
            slot
            for slot in sorted(sizes, key=sizes.__getitem__)
            if (room := room - sizes[slot]) >= 0
        ]
        self._after = {slot: self._read_argument(slot) for slot in (*part.changed, *others)}

    def _forward_values(self) -> Values:
        """Return what was read, and the inputs that changed. A backward gets copies of its own."""
        values = {slot: read() for slot, read in self._forward.values.items()}
        afters = {slot: read() for slot, read in self._after.items()}
        writes = {s: t for s, t in afters.items() if not same_bytes(values[s].data, t.data)}
        self._forward.values, self._after = {}, {}
        if self._backward is not None:
            needed = {slot: values[slot] for slot in self._backward.wanted & values.keys()}
            self._kept = _with_own_data(needed), _with_own_data(writes)
        return values, writes

    def _send_backward(self) -> None:
        backward = self._backward
        if backward is None or (site := self._take_backward()) is None:
            return
        self._note_gap(backward.obstacle)

        def values() -> Values:
            kept, own, weights = self._kept, backward.values, backward.weights_read
            self._kept, backward.values, backward.weights_read = None, {}, {}
            if kept is None:
                raise Unreadable(_WITHOUT_FORWARD)
            if not all(same_bytes(kept[0][slot].data, t.data) for slot, t in weights.items()):
                self._note_gap(_WEIGHT_CHANGED)
                raise Unreadable(f"{NOT_WHOLE}: {_WEIGHT_CHANGED}")
            return {**kept[0], **{slot: read() for slot, read in own.items()}}, kept[1]

        self._send(self._backward_name, backward, site, values)

    def _note_gap(self, obstacle: str) -> None:
        if obstacle and self._compiled.is_hidden:
            self._checks.note_unseen(f"one graph's backward is not checked in full, as {obstacle}")

    def _send(
        self,
        name: str,
        reading: Reading,
        site: Site,
        get_values: Callable[[], Values],
    ) -> None:
        part, obstacle = reading.part, reading.obstacle
        if reading.failure or not part.judged:
            self._checks.skip(name, site, f"{NOT_WHOLE}: {obstacle}")
            return
        keywords: dict[str, Value] = {
            **part.graph.keywords(self._place),
            HIDDEN: self._compiled.is_hidden,
        }
        if site.backward and (narrowed := self._trace.narrowed) is not None:
            keywords[NARROWED] = locate(*narrowed.spot[:2], self._place)[1]
        if obstacle:
            share = f"{part.omitted:,} of the graph's {part.judged + part.omitted:,} results"
            keywords[LEFT_OUT] = f"{share} are not checked: {obstacle}"

        def build(dated: Site) -> Call:
            try:
                values, writes = get_values()
            except Unreadable as error:
                return Call(operator(name), dated, unreadable=str(error))
            return Call(
                operator(name),
                dated,
                args=tuple(values[slot] for slot in part.inputs),
                kwargs=keywords,
                result=[values.get(slot) for slot in part.outputs],
                writes={at: writes[slot] for at, slot in enumerate(part.inputs) if slot in writes},
                precision=self._precision,
            )

        reading.copies.send(site, build)


def _with_own_data(values: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """A download's memory is soon used for another call."""
    return {slot: replace(value, data=bytes(value.data)) for slot, value in values.items()}
