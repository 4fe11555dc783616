"""PyTorch's side of a dumped call: its context, and hooks for its and its parameters' gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from probe_agent.dump.adapter import Call
from probe_agent.dump.elements import leaves_in
from probe_agent.dump.recorder import BackwardEntry, ParameterEntry
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.labels import Places
from probe_proto.torch_precision import precision_flags


@dataclass
class TorchCall(Call):
    """A call of a PyTorch API or module. Use it unseen by any mode."""

    has_out_keyword = True

    places: Places
    contain: gradients.Contain
    module_path: str = ""

    def __post_init__(self) -> None:
        self.inputs = tensors_in([*self.args, *self.kwargs.values()])
        self._device_type = next((t.device.type for t in self.inputs if not t.is_cpu), "cpu")

    @property
    def is_traced(self) -> bool:
        """Whether our own work would become part of what is recorded, or find no values."""
        return bool(
            compat.in_functorch_transform()
            or compat.tracing_state()
            or (self._device_type != "cpu" and devices.is_recording_graph(self._device_type))
        )

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def prepare(self, chosen: bool) -> tuple[dict[str, Any], bool]:
        place = self.places.here()
        module = self.module_path or place.module
        context: dict[str, Any] = {"module": module, "source": place.source}
        if chosen:
            autocast = compat.autocast_dtype(self._device_type)
            context["autocast"] = autocast and str(autocast).removeprefix("torch.")
            context["precision"] = self.kind and precision_flags(self._device_type)
        in_backward = compat.current_node() is not None
        return context, in_backward and (torch.is_grad_enabled() or place.recomputing)

    def start(self, follows_backward: bool) -> None:
        if self.kind is None:  # It may write its input. Asking a view now could renumber its node.
            self._edges = _edges_to(self.inputs, views=False)
        self._first_node = compat.next_node_number()

    def finish(self, result: Any) -> Sequence[Any] | None:
        self._next_node = compat.next_node_number()
        if self.kind and self.kind.collective:
            return self.args
        return [result] if isinstance(result, torch.Size) else None

    def why_unread(self, result: Any) -> str:
        try:  # A non-blocking copy may still be filling a result on the host.
            devices.wait_for({tensor.device for tensor in self.inputs if not tensor.is_cpu})
        except devices.CannotWait as reason:
            return str(reason)
        return "in flight" if self.kind and self.kind.collective and result is not None else ""

    def watch_backward(self, outputs: Sequence[Any], entry: Callable[[], BackwardEntry]) -> bool:
        inputs, outputs = self.inputs, tensors_in(outputs)
        numbers = range(self._first_node, self._next_node)
        if not (numbers and any(tensor.requires_grad for tensor in outputs)):
            return True
        try:
            if self.kind is None:
                edges = {**_edges_to(inputs, views=True), **self._edges}
                span = gradients.find_border(edges, outputs, numbers)
            else:
                written = [at for at, t in enumerate(inputs) if any(t is o for o in outputs)]
                span = gradients.find_span(inputs, outputs, written, numbers)
        except (AttributeError, RuntimeError):  # Autograd refuses to tell some views' nodes.
            return False
        if span is None:
            return False
        reached = max((at + 1 for exits in span.exits for _, at in exits), default=0)
        sizes = len(outputs), len(inputs) if self.kind else reached
        _BackwardHooks(span, self.contain, entry(), sizes)
        return True


class _BackwardHooks(gradients.SpanHooks):
    """Passes a call's gradients to its entry, adding up those that come in parts."""

    def __init__(
        self,
        span: gradients.Span,
        contain: gradients.Contain,
        entry: BackwardEntry,
        sizes: tuple[int, int],
    ) -> None:
        self._entry = entry
        self._sizes = sizes
        self._sums: dict[int, torch.Tensor] = {}
        super().__init__(span, contain, everywhere=False)

    def _begin(self) -> None:
        if self._entry.begin():
            self._entry.expect(*self._sizes)

    def _repeat(self) -> None:
        self._entry.repeat()

    def _take_incoming(self, position: int, gradient: torch.Tensor) -> None:
        self._entry.add("input", position, gradient)

    def _take_outgoing(self, position: int, part: torch.Tensor) -> None:
        if self._edges.count(position) == 1:
            self._entry.add("output", position, part)
        elif self._entry.takes("output"):
            earlier, part = self._sums.get(position), part.detach()
            self._sums[position] = part.clone() if earlier is None else earlier + part

    def _end(self) -> None:
        while self._sums:
            self._entry.add("output", *self._sums.popitem())
        self._entry.end()


class ParameterHooks:
    """Passes the gradients of one module's own parameters to their entry."""

    def __init__(self, entry: ParameterEntry, contain: gradients.Contain) -> None:
        self._entry = entry
        self._contain = contain
        self._hooks: dict[str, tuple[int, RemovableHandle]] = {}

    def attach(self, module: torch.nn.Module) -> None:
        """Call this for each forward, since a parameter may have been replaced."""
        for name, parameter in module.named_parameters(recurse=False):
            lazy = isinstance(parameter, torch.nn.UninitializedParameter)
            identity, hook = self._hooks.get(name, (0, None))
            if parameter.requires_grad and not lazy and identity != id(parameter):
                if hook is not None:
                    hook.remove()
                hook = parameter.register_hook(partial(self._on_gradient, name))
                self._hooks[name] = id(parameter), hook

    def detach(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._contain(partial(self._add, name, gradient))

    def _add(self, name: str, gradient: torch.Tensor) -> None:
        if self._entry.add(self._hooks, name, gradient):
            compat.after_backward(partial(self._contain, self._entry.end))  # Some may get none.


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif value is not None and not isinstance(value, int | float):
            found += [leaf for leaf in leaves_in(value) if isinstance(leaf, torch.Tensor)]
    return found


def _edges_to(inputs: Sequence[torch.Tensor], views: bool) -> dict[Hashable, int]:
    edges: dict[Hashable, int] = {}
    for position, tensor in enumerate(inputs):
        if tensor.requires_grad and tensor._is_view() == views:
            edges.setdefault(gradients.edge_to(tensor), position)
    return edges
