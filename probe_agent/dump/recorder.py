"""Turns calls, their gradients and those of parameters into the entries of a dump."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FrameType
from typing import Any, NamedTuple

from probe_agent.dump.adapter import Call, Names, Retained, Role, Tensors
from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.elements import Describer, Element
from probe_agent.dump.folder import Stack
from probe_agent.dump.function_traits import Kind, Risk
from probe_agent.runtime.folders import AGENT_FOLDER

_OURS = AGENT_FOLDER + os.sep
_DEEPEST_STACK = 100


@dataclass
class Entry:
    """A member of dump.json's `data`, while it is built."""

    names: tuple[str, ...]  # Its own, and then those of the modules around it.
    context: dict[str, Any]
    stack: Stack = ()
    fields: dict[str, Any] = field(default_factory=dict)
    retained: list[Retained] = field(default_factory=list)  # Only under `overflow_check`.
    written: bool = False


class OpenCall(NamedTuple):
    """A call that is running, and its forward entry."""

    call: Call
    entry: Entry
    chosen: bool  # If not, only its backward may be dumped.


class Recorder:
    """Names calls, and writes an entry for each one that is chosen.

    The adapter calls it on the thread that runs the call, with its own hooks turned off.
    """

    def __init__(self, dumper: Dumper, tensors: Tensors) -> None:
        self.dumper = dumper
        self._tensors = tensors
        self._parts = dumper.settings.parts
        self._least_risk = Risk[dumper.settings.risk_level]
        self._saves = dumper.settings.task == "tensor"

    def name_api(self, api: str, outer: Names, kind: Kind | None) -> Names | None:
        """Number a call of an API. Return None if `risk_level` leaves it out."""
        numbered = f"{api}.{self.dumper.number(api)}"
        own = f"{numbered}.forward", f"{numbered}.backward"
        if kind and kind.risk < self._least_risk and not self.dumper.filter.names_outright(own):
            self.dumper.count(Skip.RISK_LEVEL)
            return None
        return outer.inner(*own)

    def name_module(self, stem: str, outer: Names) -> Names:
        """Number a call of a module. `stem` is such as `Module.<path>.<Class>`."""
        number = self.dumper.number(stem)
        return outer.inner(f"{stem}.forward.{number}", f"{stem}.backward.{number}")

    def begin(self, call: Call) -> OpenCall | None:
        """Describe the inputs of a call that is about to run. Return None if it is not wanted."""
        chosen = self.dumper.chooses(call.names.forward, "forward")
        follows_backward = self._follows_backward(call)
        if not (chosen or follows_backward):
            return None
        context, recomputes = call.prepare(chosen)
        entry = Entry(call.names.forward, context)
        if chosen:
            entry.stack = _current_stack() if self.dumper.settings.stacks else ()
            if recomputes:
                entry.fields["is_recompute"] = True
        if self._reads_inputs(chosen):
            self._describe_inputs(call, entry)
        call.start(follows_backward)
        return OpenCall(call, entry, chosen)

    def end(
        self,
        opened: OpenCall,
        returned: Sequence[object],
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the forward entry. `returned` holds the result, or nothing if the call raised."""
        call, entry, chosen = opened
        outputs = _outputs(call, returned[0]) if returned else ()
        if chosen:
            if not returned:
                entry.context["raised"] = True
            elif "output" in self._parts:
                describer = Describer(partial(self._value, entry, call.why_unread(returned[0])))
                entry.fields["output"] = describer.items(outputs, "output")
            if parameters and "input" in self._parts:
                describer = Describer(partial(self._value, entry, ""))
                entry.fields["parameters"] = describer.members(parameters, "parameters")
            self._end_forward(call, entry)
        if returned and self._follows_backward(call):
            backward = partial(BackwardEntry, self, entry, call.names.backward)
            if not call.watch_backward(outputs, backward):
                self.dumper.count(Skip.BACKWARD_NOT_SEPARABLE)

    # What the overflow check does in another way.

    def describe(
        self, entry: Entry, tensor: Any, path: str, role: Role, unread: str = ""
    ) -> Element:
        """Return the element of the tensor at `path` in an entry, such as `input.0`."""
        file = f"{entry.names[0]}.{path}" if self._saves else ""
        return self._tensors.describe(tensor, file, unread)

    def kept_for_backward(self, forward: Entry) -> Entry:
        """Return as little of a forward entry as its backward needs."""
        return Entry(forward.names, forward.context)

    def end_backward(self, forward: Entry, backward: Entry) -> None:
        self._write(backward)

    def _end_forward(self, call: Call, entry: Entry) -> None:
        self._write(entry)

    def _reads_inputs(self, chosen: bool) -> bool:
        return chosen and "input" in self._parts

    # Inside.

    def _follows_backward(self, call: Call) -> bool:
        return (
            "backward" in self._parts
            and call.records_gradients()
            and (bool(self.dumper.settings.scope) or self.dumper.filter.lists(call.names.backward))
        )

    def _value(self, entry: Entry, unread: str, value: object, path: str) -> Element | None:
        if isinstance(value, self._tensors.tensor_type):
            return self.describe(entry, value, path, Role.OPERAND, unread)
        return self._tensors.describe_constant(value)

    def _describe_inputs(self, call: Call, entry: Entry) -> None:
        garbage, written = _written_inputs(call)
        identities, count = [id(tensor) for tensor in call.inputs], 0

        def describe(value: object, path: str) -> Element | None:
            nonlocal count
            if not isinstance(value, self._tensors.tensor_type):
                return self._tensors.describe_constant(value)
            prefix = f"{path}."
            role = Role.OVERWRITTEN if prefix.startswith(written) else Role.OPERAND
            unread = "overwritten" if prefix.startswith(garbage) else ""
            element = self.describe(entry, value, path, role, unread)
            if id(value) in identities:
                if (first := identities.index(id(value))) < count:
                    element["same_as"] = first
                count += 1
            return element

        describer = Describer(describe)
        entry.fields["input_args"] = describer.items(call.args, "input")
        entry.fields["input_kwargs"] = describer.members(call.kwargs, "kwargs")
        entry.context["tuples"] = describer.tuples

    def _write(self, entry: Entry) -> None:
        context = {key: value for key, value in entry.context.items() if value}
        name, parent = entry.names[0], entry.names[1] if entry.names[1:] else None
        self.dumper.write(name, {**entry.fields, "context": context}, parent, entry.stack)
        entry.written = True


class BackwardEntry:
    """The gradients of one call. The adapter's hooks fill it in, on the thread of backward.

    Its `input` has a gradient for each output of forward, and its `output` one for each input.
    """

    def __init__(self, recorder: Recorder, forward: Entry, names: tuple[str, ...]) -> None:
        self._recorder = recorder
        self._dumper = recorder.dumper
        self._numbering = recorder.dumper.numbering
        self._forward = recorder.kept_for_backward(forward)
        self._entry = Entry(names, {key: forward.context[key] for key in ("module", "source")})

    def begin(self) -> bool:
        """Return whether the gradients are wanted, as the first pass reaches the call."""
        if self._dumper.numbering != self._numbering:  # Its name belongs to another call by now.
            self._dumper.count(Skip.BACKWARD_OF_EARLIER_STEP)
            return False
        return self._dumper.chooses(self._entry.names, "backward")

    def repeat(self) -> None:
        """Count a later pass through the call."""
        self._dumper.count(Skip.BACKWARD_REPEATED)

    def expect(self, inputs: int, outputs: int) -> None:
        """Make room for the gradients, if they are wanted. One that never comes stays null."""
        for side, count in (("input", inputs), ("output", outputs)):
            if side in self._dumper.settings.parts:
                self._entry.fields[side] = [None] * count

    def takes(self, side: str) -> bool:
        return bool(self._entry.fields.get(side))

    def add(self, side: str, position: int, gradient: Any) -> None:
        if elements := self._entry.fields.get(side):
            path = f"{side}.{position}"
            elements[position] = self._recorder.describe(self._entry, gradient, path, Role.GRADIENT)

    def end(self) -> None:
        if self._entry.fields:
            self._recorder.end_backward(self._forward, self._entry)
        self._forward.retained.clear()  # The job may keep its graph, and so this object.
        self._entry.retained.clear()


class ParameterEntry:
    """A `parameters_grad` entry: what one backward pass gives a module's own parameters."""

    def __init__(self, recorder: Recorder, stem: str) -> None:
        """`stem` is such as `Module.<path>.<Class>`."""
        self._recorder = recorder
        self._stem = f"{stem}.parameters_grad"
        self._entry: Entry | None = None
        self._missing: set[str] = set()

    def add(self, expected: Collection[str], name: str, gradient: object) -> bool:
        """Return whether it is the first of a pass. Call `end` when that pass ends."""
        dumper = self._recorder.dumper
        if first := name not in self._missing:
            self.end()
            self._missing = set(expected)
            names = (f"{self._stem}.{dumper.number(self._stem)}",)
            if dumper.chooses(names, "backward"):
                self._entry = Entry(names, {}, fields={key: [None] for key in expected})
        if (entry := self._entry) is not None:
            entry.fields[name] = [self._recorder.describe(entry, gradient, name, Role.GRADIENT)]
        self._missing.discard(name)
        if not self._missing:
            self.end()
        return first

    def end(self) -> None:
        entry, self._entry, self._missing = self._entry, None, set()
        if entry is not None:  # With no context, which a reader would take for a parameter.
            self._recorder.dumper.write(entry.names[0], entry.fields, None)


def _written_inputs(call: Call) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the paths of inputs that the call only writes, and of those that it reads first."""
    if (kind := call.kind) is None:
        return (), ()
    out = ("kwargs.out.",) if call.has_out_keyword else ()
    if kind.updates_out:
        return (), out
    if kind.overwrites:
        return (*out, "input.0."), ()
    return out, ("input.0.",) if kind.in_place else ()


def _outputs(call: Call, result: Any) -> Sequence[Any]:
    if (outputs := call.finish(result)) is not None:
        return outputs
    if result is None and call.kind and call.kind.in_place and call.args:
        result = call.args[0]
    return result if isinstance(result, list | tuple) else [result]


def _current_stack() -> Stack:
    """Return the job's frames, innermost first."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _DEEPEST_STACK:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            lines.append(_frame_text(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(lines)


@lru_cache(maxsize=1 << 14)
def _frame_text(path: str, line: int, function: str) -> str:
    return f"File {path}, line {line}, in {function}, \n {linecache.getline(path, line).strip()}"
