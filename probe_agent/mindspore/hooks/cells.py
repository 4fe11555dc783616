"""The Cells that are running, their paths in the model, and the source line of a call."""

import os
import sys
import weakref
from collections.abc import Iterator
from functools import cache
from types import FrameType

import mindspore

from probe_agent.mindspore.hooks.wrappers import Cell
from probe_agent.runtime.folders import AGENT_FOLDER
from probe_proto.errors import UsageError

_LIBRARIES = (os.path.dirname(mindspore.__file__) + os.sep, AGENT_FOLDER + os.sep, "<frozen")
# MindSpore's Cells for training keep the real model under these names.
_WRAPPED = ("network", "_network", "_backbone")

_Paths = dict[int, tuple["weakref.ref[Cell]", str]]


class Cells:
    """The stack of running Cells, on the job's thread.

    Paths come from the model that the job gave, or else from the outermost Cell that runs.
    """

    def __init__(self) -> None:
        self.running: list[tuple[Cell, str]] = []
        self._paths: _Paths = {}
        self._given = False

    def use(self, model: object) -> None:
        """Name Cells by their place in `model`. Raises UsageError."""
        several = isinstance(model, list | tuple)
        models = list(model) if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(each, mindspore.nn.Cell) for each in models):
            raise UsageError(
                f"model is a {type(model).__name__}; give a mindspore.nn.Cell, or a list of them"
            )
        self._paths, self._given = {}, True
        for index, each in reversed(list(enumerate(models))):
            self._learn(each, f"{index}." if several else "")

    def begin_step(self) -> None:
        """Look again for Cells that were added to the model."""
        if not self._given:
            self._paths = {}

    def enter(self, cell: Cell, recomputing: bool) -> str:
        """Return its path: nothing for the model itself, and for a Cell that is no part of it."""
        if not (self._given or self.running or recomputing) and self._known(cell) is None:
            self._learn(_unwrapped(_owner_on_stack(cell)), "")
        path = self._known(cell) or ""
        self.running.append((cell, path))
        return path

    @property
    def module(self) -> str:
        """The reports' `Module`."""
        for _, path in reversed(self.running):
            if path:
                return path
        return type(self.running[-1][0]).__name__ if self.running else ""

    @property
    def names(self) -> list[str]:
        return [f"Cell.{path}.{type(cell).__name__}" for cell, path in self.running if path]

    @property
    def cast_inputs(self) -> bool:
        """Whether `to_float` makes each operator cast its inputs."""
        return any(cell.mixed_precision_type is not None for cell, _ in self.running)

    def _known(self, cell: Cell) -> str | None:
        reference, path = self._paths.get(id(cell), (None, ""))
        return path if reference is not None and reference() is cell else None

    def _learn(self, root: Cell, prefix: str) -> None:
        for path, cell in root.cells_and_names():
            self._paths[id(cell)] = weakref.ref(cell), prefix + path if cell is not root else ""


def source() -> str:
    for frame in _frames():
        if name := _file_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
    return ""


@cache
def _file_name(path: str) -> str:
    return "" if path.startswith(_LIBRARIES) else os.path.basename(path)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _owner_on_stack(cell: Cell) -> Cell:
    """Return the model that `cell` is part of, if a method such as `generate` was called on it."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, mindspore.nn.Cell) and any(
                part is cell for _, part in owner.cells_and_names()
            ):
                cell = owner
    return cell


def _unwrapped(cell: Cell) -> Cell:
    while type(cell).__module__.startswith("mindspore."):
        inner = next((cell._cells[name] for name in _WRAPPED if name in cell._cells), None)
        if inner is None:
            break
        cell = inner
    return cell
