"""Counts the steps of a job that does not say where they end.

A step ends with its optimizer updates. The next begins with a gradient function, or with a Cell
that has weights to train.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import mindspore

from probe_agent.mindspore.hooks.wrappers import Cell, optimizer_classes, registry

_MOST_FUNCTIONS = 1024
_DEEPEST_CALL = 4


class StepWatcher:
    """The listener for updates and forward passes, on the job's thread.

    It calls `on_event(True)` when a step begins, and `on_event(False)` at other training.
    """

    awaits_graph = False

    def __init__(
        self, on_event: Callable[[bool], None], contain: Callable[[Callable[[], None]], None]
    ) -> None:
        self.awaits_forward = True
        self._on_event = on_event
        self._contain = contain
        self._updated = False
        self._roles: dict[tuple[Any, int], tuple[bool, bool]] = {}
        registry.steps = self
        registry.refresh()

    def remove(self) -> None:
        if registry.steps is self:
            registry.steps = None
            registry.refresh()

    def before_cell(self, cell: Cell) -> None:
        if self.awaits_forward:
            self._contain(lambda: self._note_forward(_is_model(cell)))

    def before_gradient(self) -> None:
        self._contain(partial(self._note_forward, True))

    def after_update(self) -> None:
        self._contain(self._note_update)

    @contextmanager
    def around_jit(self, function: Any, owner: Any) -> Iterator[None]:
        """Tell what a compiled function does by the Cells that it names, as no hook runs in it."""
        key = getattr(function, "__code__", None), id(owner)
        if key not in self._roles:
            self._contain(partial(self._learn, key, function, owner))
        forward, updates = self._roles.get(key, (False, False))
        self._contain(partial(self._note_forward, forward))
        yield
        if updates:
            self.after_update()

    def _learn(self, key: tuple[Any, int], function: Any, owner: Any) -> None:
        if len(self._roles) > _MOST_FUNCTIONS:
            self._roles.clear()
        cells = list(_cells_named(function, owner, _DEEPEST_CALL))
        parts = (part for cell in cells for _, part in cell.cells_and_names())
        updates = any(isinstance(part, optimizer_classes()) for part in parts)
        self._roles[key] = updates or any(map(_is_model, cells)), updates
        if isinstance(owner, optimizer_classes()):
            self._roles[key] = False, True

    def _note_forward(self, is_forward: bool) -> None:
        if is_forward and self.awaits_forward:
            began, self._updated, self.awaits_forward = self._updated, False, False
            registry.refresh()
            self._on_event(began)

    def _note_update(self) -> None:
        self._updated = self.awaits_forward = True
        registry.refresh()
        self._on_event(False)


def _is_model(cell: Cell) -> bool:
    """Whether it has weights to train, unlike the Cells that clip and reduce gradients."""
    return not isinstance(cell, optimizer_classes()) and any(
        weight.requires_grad for weight in cell.get_parameters()
    )


def _cells_named(function: Any, owner: Any, depth: int) -> Iterator[Cell]:
    if isinstance(owner, mindspore.nn.Cell):
        yield owner
        return
    function = getattr(function, "__wrapped__", function)
    if not depth or (code := getattr(function, "__code__", None)) is None:
        return
    spaces = (function.__globals__, getattr(owner, "__dict__", {}))
    values = [space[name] for space in spaces for name in code.co_names if name in space]
    for variable in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            values.append(variable.cell_contents)
    for value in values:
        if isinstance(value, mindspore.nn.Cell):
            yield value
        elif isinstance(value, type(_cells_named)):
            yield from _cells_named(value, None, depth - 1)
