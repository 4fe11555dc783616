"""The `parameters_grad` entries: what one backward pass gives a Cell's own parameters.

The hooks last only as long as the pass, since the compiler would try to compile them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mindspore

from probe_agent.dump.record import WeightGradients
from probe_agent.mindspore import runtime
from probe_agent.mindspore.dump_entries import Entries, own_parameters
from probe_agent.mindspore.gradients import Contain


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
