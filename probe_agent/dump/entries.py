"""The entries of a dump while they are built: their names, stacks and elements."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from probe_agent.dump.dumper import Dumper
from probe_agent.dump.elements import Describer, Element
from probe_agent.dump.folder import Stack
from probe_agent.runtime.folders import AGENT_FOLDER


class Names(NamedTuple):
    """An entry's name, and then those of the modules around it, from the innermost out."""

    forward: tuple[str, ...] = ()
    backward: tuple[str, ...] = ()

    def inner(self, forward: str, backward: str) -> Names:
        return Names((forward, *self.forward), (backward, *self.backward))


_OURS = AGENT_FOLDER + os.sep
_DEEPEST = 100


def current_stack() -> Stack:
    """Return the job's frames, innermost first."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _DEEPEST:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            lines.append(_spelt(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(lines)


@lru_cache(maxsize=1 << 14)
def _spelt(path: str, line: int, function: str) -> str:
    return f"File {path}, line {line}, in {function}, \n {linecache.getline(path, line).strip()}"


@dataclass
class Record:
    names: tuple[str, ...]
    context: dict[str, Any]
    stack: Stack = ()
    entry: dict[str, Any] = field(default_factory=dict)
    # Under `overflow_check`: what the adapter needs to save the tensors, if the call is wanted.
    seen: list[Any] = field(default_factory=list)
    written: bool = False

    def describe_inputs(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: Sequence[object],
        special: Callable[[Any, str], Element | None],
    ) -> None:
        """`tensors` are those among the arguments, in order. `special` is as for `Describer`."""
        places, count = [id(tensor) for tensor in tensors], 0

        def marking_repeats(value: object, path: str) -> Element | None:
            nonlocal count
            if (element := special(value, path)) is not None and id(value) in places:
                if (first := places.index(id(value))) < count:
                    element["same_as"] = first
                count += 1
            return element

        describer = Describer(marking_repeats)
        self.entry["input_args"] = describer.items(args, "input")
        self.entry["input_kwargs"] = describer.members(kwargs, "kwargs")
        self.context["tuples"] = describer.tuples

    def write(self, dumper: Dumper) -> None:
        context = {key: value for key, value in self.context.items() if value}
        name, parent = self.names[0], self.names[1] if self.names[1:] else None
        dumper.write(name, {**self.entry, "context": context}, parent, self.stack)
        self.written = True


class WeightGradients:
    """A `parameters_grad` entry: what one backward pass gives a layer's own parameters."""

    def __init__(
        self, dumper: Dumper, stem: str, describe: Callable[[Record, Any, str], Element]
    ) -> None:
        """`stem` is such as `Module.<path>.<Class>`. `describe` takes a tensor and its path."""
        self._dumper = dumper
        self._stem = f"{stem}.parameters_grad"
        self._describe = describe
        self._record: Record | None = None
        self._missing: set[str] = set()

    def take(self, expected: Collection[str], name: str, gradient: object) -> bool:
        """Return whether it is the first of a pass. Call `finish` when that pass ends."""
        if first := name not in self._missing:
            self.finish()
            self._missing = set(expected)
            names = (f"{self._stem}.{self._dumper.number(self._stem)}",)
            if self._dumper.chooses(names, "backward"):
                self._record = Record(names, {}, entry={key: [None] for key in expected})
        if self._record is not None:
            self._record.entry[name] = [self._describe(self._record, gradient, name)]
        self._missing.discard(name)
        if not self._missing:
            self.finish()
        return first

    def finish(self) -> None:
        record, self._record, self._missing = self._record, None, set()
        if record is not None:  # With no context, which a reader would take for a parameter.
            self._dumper.write(record.names[0], record.entry, None)
