"""Turns the calls of APIs and modules, and parameters' gradients, into a dump's entries."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.elements import Describer, Element, leaves_in
from probe_agent.dump.entries import Names, Record, WeightGradients, current_stack
from probe_agent.dump.kinds import Kind
from probe_agent.pytorch import devices
from probe_agent.pytorch.dump.tensors import TensorElements, autocast_dtype, describe_constant
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.call_site import Places
from probe_proto.torch_precision import precision_flags


class Seen(NamedTuple):
    """A tensor that was described, and how to get it again if it is still there."""

    element: Element
    file: str
    tensor: Callable[[], torch.Tensor | None]


@dataclass
class OpenCall:
    names: Names
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kind: Kind | None  # None for a module.
    inputs: list[torch.Tensor]
    record: Record
    chosen: bool
    first_node: int = 0
    ends: dict[Hashable, int] = field(default_factory=dict)


class Entries:
    """Use it through `contain`, which hides its work from every mode."""

    def __init__(self, dumper: Dumper, places: Places, contain: gradients.Contain) -> None:
        self.dumper = dumper
        self.contain = contain
        self.parts = dumper.settings.parts
        self._places = places
        self._elements = TensorElements(dumper)
        self._saves = dumper.settings.task == "tensor"

    def begin(
        self,
        names: Names,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kind: Kind | None,
        module_path: str = "",
    ) -> OpenCall | None:
        inputs = tensors_in([*args, *kwargs.values()])
        device_type = next((t.device.type for t in inputs if not t.is_cpu), "cpu")
        if _is_tracing(device_type):
            self.dumper.count(Skip.TRACED)
            return None
        chosen = self.dumper.chooses(names.forward, "forward")
        if not chosen and not self._follows_backward(names):
            return None
        place = self._places.here()
        context = {"module": module_path or place.module, "source": place.source}
        record = Record(names.forward, context)
        call = OpenCall(names, args, kwargs, kind, inputs, record, chosen)
        if chosen:
            context_of_forward = {
                "autocast": autocast_dtype(device_type),
                "precision": kind and precision_flags(device_type),
            }
            record.context.update(context_of_forward)
            record.stack = current_stack() if self.dumper.settings.stacks else ()
            if torch._C._current_autograd_node() and (torch.is_grad_enabled() or place.recomputing):
                record.entry["is_recompute"] = True
        if self._reads_inputs(call):
            self._describe_inputs(call)
        if kind is None:  # It may write its input. Asking a view now could renumber its node.
            call.ends = _ends(inputs, views=False)
        call.first_node = torch._C._autograd._get_sequence_nr()
        return call

    def end(
        self,
        call: OpenCall,
        returned: Sequence[object],
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """`returned` holds the result, or nothing if the call raised."""
        numbers = range(call.first_node, torch._C._autograd._get_sequence_nr())
        record, results = call.record, _results(call, returned[0]) if returned else []
        if call.chosen and not returned:
            record.context["raised"] = True
        elif call.chosen and "output" in self.parts:
            pending = call.kind and call.kind.collective and returned[0] is not None
            unread = "in flight" if pending else ""
            try:  # A non-blocking copy may still be filling a result on the host.
                devices.wait_for({tensor.device for tensor in call.inputs if not tensor.is_cpu})
            except devices.CannotWait as reason:
                unread = str(reason)
            describer = self.describer(record, unread)
            record.entry["output"] = describer.items(results, "output")
        if call.chosen and parameters and "input" in self.parts:
            record.entry["parameters"] = self.describer(record).members(parameters, "parameters")
        if call.chosen:
            self._end_forward(call)
        if numbers and returned and self._follows_backward(call.names):
            self._watch_backward(call, tensors_in(results), numbers)

    def describer(self, record: Record, unread: str = "") -> Describer:
        def special(value: object, path: str) -> Element | None:
            if isinstance(value, torch.Tensor):
                return self.tensor(record, value, path, unread)
            return describe_constant(value)

        return Describer(special)

    def tensor(self, record: Record, tensor: torch.Tensor, path: str, unread: str = "") -> Element:
        file = f"{record.names[0]}.{path}" if self._saves else ""
        return self._elements.describe(tensor, file, unread)

    def end_backward(self, forward: Record, backward: Record) -> None:
        backward.write(self.dumper)

    def _end_forward(self, call: OpenCall) -> None:
        call.record.write(self.dumper)

    def _reads_inputs(self, call: OpenCall) -> bool:
        return call.chosen and "input" in self.parts

    def _waiting(self, call: OpenCall) -> Record:
        """Return what backward needs of forward."""
        return Record(call.record.names, call.record.context)

    def _follows_backward(self, names: Names) -> bool:
        return (
            "backward" in self.parts
            and torch.is_grad_enabled()
            and (bool(self.dumper.settings.scope) or self.dumper.lists(names.backward))
        )

    def _describe_inputs(self, call: OpenCall) -> None:
        overwritten: tuple[str, ...] = ()
        if call.kind and not call.kind.updates_out:
            overwritten = ("kwargs.out.", "input.0.") if call.kind.overwrites else ("kwargs.out.",)

        def special(value: object, path: str) -> Element | None:
            if not isinstance(value, torch.Tensor):
                return describe_constant(value)
            garbage = f"{path}.".startswith(overwritten)
            return self.tensor(call.record, value, path, "overwritten" if garbage else "")

        call.record.describe_inputs(call.args, call.kwargs, call.inputs, special)

    def _watch_backward(self, call: OpenCall, outputs: list[torch.Tensor], numbers: range) -> None:
        if not any(tensor.requires_grad for tensor in outputs):
            return
        inputs = call.inputs
        try:
            if call.kind is None:
                ends = {**_ends(inputs, views=True), **call.ends}
                span = gradients.find_border(ends, outputs, numbers)
            else:
                written = [at for at, t in enumerate(inputs) if any(t is o for o in outputs)]
                span = gradients.find_span(inputs, outputs, written, numbers)
        except (AttributeError, RuntimeError):  # Autograd refuses to tell some views' nodes.
            span = None
        if span is None:
            self.dumper.count(Skip.BACKWARD_NOT_SEPARABLE)
        else:
            reached = max((at + 1 for exits in span.exits for _, at in exits), default=0)
            sizes = len(outputs), len(inputs) if call.kind else reached
            _Backward(self, span, self._waiting(call), call.names.backward, sizes)


class _Backward(gradients.SpanHooks):
    def __init__(
        self,
        entries: Entries,
        span: gradients.Span,
        forward: Record,
        names: tuple[str, ...],
        sizes: tuple[int, int],
    ) -> None:
        self._entries = entries
        self._step = entries.dumper.step
        self._forward = forward
        self._record = Record(names, {key: forward.context[key] for key in ("module", "source")})
        self._sizes = sizes
        self._sums: dict[int, torch.Tensor] = {}
        super().__init__(span, entries.contain, everywhere=False)

    def _begin(self) -> None:
        dumper = self._entries.dumper
        if dumper.step != self._step:  # Its name belongs to another call by now.
            dumper.count(Skip.BACKWARD_OF_EARLIER_STEP)
        elif dumper.chooses(self._record.names, "backward"):
            for key, size in zip(("input", "output"), self._sizes, strict=True):
                if key in self._entries.parts:
                    self._record.entry[key] = [None] * size

    def _repeat(self) -> None:
        self._entries.dumper.count(Skip.BACKWARD_REPEATED)

    def _take_incoming(self, position: int, gradient: torch.Tensor) -> None:
        self._take("input", position, gradient)

    def _take_outgoing(self, position: int, part: torch.Tensor) -> None:
        if self._edges.count(position) == 1:
            self._take("output", position, part)
        elif "output" in self._record.entry:
            earlier, part = self._sums.get(position), part.detach()
            self._sums[position] = part.clone() if earlier is None else earlier + part

    def _take(self, key: str, position: int, gradient: torch.Tensor) -> None:
        if (record := self._record).entry.get(key):
            record.entry[key][position] = self._entries.tensor(
                record, gradient, f"{key}.{position}"
            )

    def _end(self) -> None:
        while self._sums:
            self._take("output", *self._sums.popitem())
        if self._record.entry:
            self._entries.end_backward(self._forward, self._record)
        self._record.seen.clear()


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif value is not None and not isinstance(value, int | float):
            found += [leaf for leaf in leaves_in(value) if isinstance(leaf, torch.Tensor)]
    return found


def _ends(inputs: Sequence[torch.Tensor], views: bool) -> dict[Hashable, int]:
    ends: dict[Hashable, int] = {}
    for position, tensor in enumerate(inputs):
        if tensor.requires_grad and tensor._is_view() == views:
            ends.setdefault(gradients.edge_to(tensor), position)
    return ends


def _results(call: OpenCall, result: Any) -> Sequence[Any]:
    if call.kind and call.kind.collective:
        return call.args
    if result is None and call.kind and call.kind.in_place and call.args:
        result = call.args[0]
    several = isinstance(result, list | tuple) and not isinstance(result, torch.Size)
    return result if several else [result]


def _is_tracing(device_type: str) -> bool:
    """Our own work would then become part of what is recorded, or find no values."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or (device_type != "cpu" and devices.is_recording_graph(device_type))
    )


class ParameterGradients:
    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._watched: dict[tuple[int, str], _Module] = {}

    def watch(self, module: torch.nn.Module, stem: str, path: str) -> None:
        """Call this for each forward. `stem` is `Module.<path>.<Class>`."""
        wanted = {"backward", "output"} <= self._entries.parts and torch.is_grad_enabled()
        if wanted and module._parameters:
            if (key := (id(module), stem)) not in self._watched:
                self._watched[key] = _Module(self._entries, stem, path)
            self._watched[key].attach(module)

    def forget(self) -> None:
        while self._watched:
            self._watched.popitem()[1].detach()


class _Module:
    def __init__(self, entries: Entries, stem: str, path: str) -> None:
        self._entries = entries
        self._entry = WeightGradients(entries.dumper, stem, entries.tensor)
        self._path = path
        self._hooks: dict[str, tuple[int, RemovableHandle]] = {}

    def attach(self, module: torch.nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            lazy = isinstance(parameter, torch.nn.UninitializedParameter)
            identity, hook = self._hooks.get(name, (0, None))
            if parameter.requires_grad and not lazy and identity != id(parameter):
                if hook is not None:
                    hook.remove()
                hook = parameter.register_hook(partial(self._arrived, name))
                self._hooks[name] = id(parameter), hook

    def detach(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    def _arrived(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._entries.contain(partial(self._take, name, gradient))

    def _take(self, name: str, gradient: torch.Tensor) -> None:
        if self._entry.take(self._hooks, name, gradient):
            engine = torch.autograd.Variable._execution_engine  # Some may get no gradient.
            engine.queue_callback(partial(self._entries.contain, self._entry.finish))
