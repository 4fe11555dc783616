"""The `parameters_grad` entries: what one backward pass gives a Cell's own parameters.

The hooks last only as long as the pass, since the compiler would try to compile them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mindspore

from probe_agent.mindspore import runtime
from probe_agent.mindspore.dump_entries import Entries, Record, own_parameters
from probe_agent.mindspore.gradients import Contain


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
                self._cells[stem] = _Cell(self._entries, stem, weights)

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
            self._contain(cell.finish)

    def _arrived(self, cell: "_Cell", name: str, gradient: Any) -> None:
        if gradient is not None:
            self._contain(partial(cell.take, name, gradient))


class _Cell:
    def __init__(self, entries: Entries, stem: str, weights: dict[str, Any]) -> None:
        self.weights = weights
        self._entries = entries
        self._stem = f"{stem}.parameters_grad"
        self._record: Record | None = None
        self._missing: set[str] = set()

    def take(self, name: str, gradient: Any) -> None:
        dumper = self._entries.dumper
        if name not in self._missing:
            self.finish()
            self._missing = set(self.weights)
            names = (f"{self._stem}.{dumper.number(self._stem)}",)
            if dumper.chooses(names, "backward"):
                self._record = Record(names, {}, entry={key: [None] for key in self.weights})
        if self._record is not None:
            runtime.wait()
            self._record.entry[name] = [self._entries.live(self._record, gradient, name)]
        self._missing.discard(name)
        if not self._missing:
            self.finish()

    def finish(self) -> None:
        record, self._record, self._missing = self._record, None, set()
        if record is not None:  # With no context, which a reader would take for a parameter.
            self._entries.dumper.write(record.names[0], record.entry, None)
