"""Turns the calls of APIs and Cells, and parameters' gradients, into a dump's entries.

The hooks last only as long as the pass, since the compiler would try to compile them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mindspore

from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.elements import Describer, Element, elements_in
from probe_agent.dump.entries import Names, Record, WeightGradients, current_stack
from probe_agent.dump.kinds import Kind
from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.dump import tensors
from probe_agent.mindspore.hooks import catalog, cells, gradients
from probe_agent.mindspore.hooks.gradients import Contain
from probe_agent.mindspore.hooks.wrappers import Leave
from probe_agent.online.read_failures import Unreadable
from probe_proto.call import Tensor


@dataclass
class Subject:
    """A call that is about to run."""

    names: Names
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    module: str
    kind: Kind | None = None  # Only an API has one.
    cell: Any = None


class Entries:
    def __init__(self, dumper: Dumper, passes: gradients.Passes) -> None:
        self.dumper = dumper
        self.parts = dumper.settings.parts
        self._passes = passes
        self._hunts = dumper.settings.task == "overflow_check"

    def begin(self, call: Subject) -> Leave | None:
        dumper, settings = self.dumper, self.dumper.settings
        chosen = dumper.chooses(call.names.forward, "forward")
        follows = (
            "backward" in self.parts
            and runtime.records_gradients()
            and (bool(settings.scope) or dumper.lists(call.names.backward))
        )
        if not (chosen or follows):
            return None
        runtime.wait()
        record = Record(call.names.forward, {"module": call.module, "source": cells.source()})
        inputs = values.tensors_in([*call.args, *call.kwargs.values()])
        if chosen:
            record.stack = current_stack() if settings.stacks else ()
            if self._passes:
                record.entry["is_recompute"] = True
        if self._hunts or (chosen and "input" in self.parts):
            self._describe_inputs(call, record, inputs)
        return partial(self._end, call, record, chosen, gradients.Ends(inputs) if follows else None)

    def copied(self, record: Record, tensor: Tensor, path: str) -> Element:
        element = tensors.describe(tensor, self.dumper.settings.checksums)
        if self.dumper.settings.task != "statistics":
            record.seen.append((element, f"{record.names[0]}.{path}", tensor))
            if not self._hunts:
                self._save(record)
        return element

    def live(self, record: Record, tensor: Any, path: str, unread: str = "") -> Element:
        try:
            if not unread:
                return self.copied(record, values.read(tensor), path)
        except Unreadable as reason:
            unread = str(reason)
        return tensors.describe_unread(tensor, unread)

    def end_backward(self, forward: Record, backward: Record) -> None:
        if self._hunts:
            given = _elements(forward, "input_args", "input_kwargs", "output")
            self._judge(backward, "", given + _elements(backward, "input"), forward)
        else:
            self._write(backward)

    def _end(
        self,
        call: Subject,
        record: Record,
        chosen: bool,
        ends: gradients.Ends | None,
        returned: list[Any],
    ) -> None:
        results = _results(call, returned[0]) if returned else []
        if returned:
            runtime.wait()
        if chosen:
            self._end_forward(call, record, results if returned else None)
        if ends is not None and returned:
            if not self._hunts:
                record = Record(record.names, record.context)
            backward = _Backward(self, record, call.names.backward, call.kind is None)
            try:
                ends.watch(values.tensors_in(results), bool(call.kind), self._passes, backward)
            except gradients.NotSeparable:
                self.dumper.count(Skip.BACKWARD_NOT_SEPARABLE)

    def _end_forward(self, call: Subject, record: Record, results: Sequence[Any] | None) -> None:
        collective = call.kind is not None and call.kind.collective
        if results is None:
            record.context["raised"] = True
        elif "output" in self.parts:
            unread = "in flight" if collective and call.kwargs.get("async_op") else ""
            record.entry["output"] = self._describer(record, unread).items(results, "output")
        if call.cell is not None and results is not None and "input" in self.parts:
            weights = own_parameters(call.cell)
            if weights:
                record.entry["parameters"] = self._describer(record).members(weights, "parameters")
        if not self._hunts:
            self._write(record)
        elif collective:  # It brings in what other ranks made.
            self.dumper.count(Skip.UNREAD)
        else:
            api = catalog.plain_name(record.names[0].split(".")[-3])
            self._judge(record, api, _elements(record, "input_args", "input_kwargs"), None)

    def _describer(self, record: Record, unread: str = "") -> Describer:
        def special(value: object, path: str) -> Element | None:
            if values.is_tensor(value):
                return self.live(record, value, path, unread)
            return tensors.describe_constant(value)

        return Describer(special)

    def _describe_inputs(self, call: Subject, record: Record, inputs: Sequence[Any]) -> None:
        overwrites = call.kind is not None and call.kind.overwrites

        def special(value: object, path: str) -> Element | None:
            if not values.is_tensor(value):
                return tensors.describe_constant(value)
            garbage = overwrites and path == "input.0"
            return self.live(record, value, path, "overwritten" if garbage else "")

        record.describe_inputs(call.args, call.kwargs, inputs, special)

    def _judge(self, record: Record, api: str, given: list[Element], first: Record | None) -> None:
        """`first` is the forward of a backward, which is replayed from it."""
        if kind := self.dumper.judge_overflow(
            record.names[0], api, given, _elements(record, "output")
        ):
            if first is not None and not first.written:
                self._write(first)
            record.context["overflow"] = kind
            self._write(record)
            self.dumper.found_overflow(record.names[0], record.context)

    def _save(self, record: Record) -> None:
        while record.seen:
            element, stem, tensor = record.seen.pop()
            element["data_name"] = self.dumper.save(stem, ".npy", tensors.as_file(tensor))

    def _write(self, record: Record) -> None:
        self._save(record)
        record.write(self.dumper)


class _Backward:
    """Implements `gradients.Receiver`."""

    def __init__(
        self, entries: Entries, forward: Record, names: tuple[str, ...], trims: bool
    ) -> None:
        self._entries = entries
        self._step = entries.dumper.step
        self._forward = forward
        self._names = names
        self._trims = trims

    def begin(self) -> bool:
        dumper = self._entries.dumper
        if dumper.step != self._step:  # Its name belongs to another call by now.
            dumper.count(Skip.BACKWARD_OF_EARLIER_STEP)
            return False
        return dumper.chooses(self._names, "backward")

    def repeat(self) -> None:
        self._entries.dumper.count(Skip.BACKWARD_REPEATED)

    def end(self, incoming: list[Tensor | None], outgoing: list[list[Tensor]]) -> None:
        entries, forward = self._entries, self._forward
        record = Record(self._names, {key: forward.context[key] for key in ("module", "source")})
        sums = [values.total(parts) if parts else None for parts in outgoing]
        while self._trims and sums and sums[-1] is None:
            sums.pop()
        for key, side in (("input", incoming), ("output", sums)):
            if key in entries.parts:
                record.entry[key] = [
                    gradient and entries.copied(record, gradient, f"{key}.{at}")
                    for at, gradient in enumerate(side)
                ]
        entries.end_backward(forward, record)
        forward.seen.clear()


def own_parameters(cell: Any) -> dict[str, Any]:
    return {name: weight for name, weight in cell._params.items() if weight is not None}


def _results(call: Subject, result: Any) -> Sequence[Any]:
    if call.kind and call.kind.collective and not values.tensors_in(result):
        return call.args
    if result is None and call.kind and call.kind.in_place and call.args:
        result = call.args[0]
    return result if isinstance(result, list | tuple) else [result]


def _elements(record: Record, *keys: str) -> list[Element]:
    return list(elements_in([record.entry.get(key) for key in keys]))


class _Cell(NamedTuple):
    weights: dict[str, Any]
    entry: WeightGradients


class ParameterGradients:
    def __init__(self, entries: Entries, contain: Contain) -> None:
        self._entries = entries
        self._contain = contain
        self._cells: dict[str, _Cell] = {}

    def watch(self, cell: Any, stem: str) -> None:
        """Call this for each forward. `stem` is `Cell.<path>.<Class>`."""
        if stem not in self._cells and {"backward", "output"} <= self._entries.parts:
            weights = {name: w for name, w in own_parameters(cell).items() if w.requires_grad}
            if weights:
                entry = WeightGradients(self._entries.dumper, stem, self._entries.live)
                self._cells[stem] = _Cell(weights, entry)

    def forget(self) -> None:
        self._cells = {}

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        # The Python method of the same name would make jitted functions compile again.
        base, handles = mindspore._c_expression.TensorPy, []
        cells = list(self._cells.values())

        def attach() -> None:
            for cell in cells:
                for name, weight in cell.weights.items():
                    handles.append(base.register_hook(weight, partial(self._arrived, cell, name)))

        try:
            self._contain(attach)
            yield
        finally:
            for handle in handles:
                base.remove_hook(handle)
        for cell in cells:  # Some may have got no gradient.
            self._contain(cell.entry.finish)

    def _arrived(self, cell: _Cell, name: str, gradient: Any) -> None:
        def take() -> None:
            runtime.wait()
            cell.entry.take(cell.weights, name, gradient)

        if gradient is not None:
            self._contain(take)
