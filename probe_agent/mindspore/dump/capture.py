"""Runs a dump in a MindSpore process."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mindspore

from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.entries import Names
from probe_agent.dump.kinds import Risk
from probe_agent.dump.settings import DumpSettings
from probe_agent.mindspore import runtime
from probe_agent.mindspore.dump.entries import Entries, ParameterGradients, Subject
from probe_agent.mindspore.hooks.lifecycle import TaskObserver
from probe_agent.mindspore.hooks.wrappers import ApiCall, Cell, Leave
from probe_proto.call import MINDSPORE


class DumpCapture(TaskObserver[Dumper]):
    def __init__(self, settings: DumpSettings, launched: bool, manual: bool) -> None:
        dumper = Dumper(settings, MINDSPORE, mindspore.__version__, runtime.find_rank)
        self._settings = settings
        self._least_risk = Risk[settings.risk_level]
        self._around: list[tuple[int, Names]] = []  # The named Cells that run, and their depths.
        super().__init__(dumper, launched, manual)
        self._entries = Entries(dumper, self._passes)
        self._parameters = ParameterGradients(self._entries, self._contain)

    def pause(self) -> None:
        super().pause()
        with self._guard():
            self._parameters.forget()
            self._task.flush()

    @contextmanager
    def backward(self) -> Iterator[None]:
        with nullcontext() if self._passes else self._parameters.during_pass(), super().backward():
            yield

    def _begin_api(self, call: ApiCall) -> Leave | None:
        if not self._settings.dumps_apis:
            return None
        own, kind = self._both_names(call.label), call.api.kind
        if kind.risk < self._least_risk and not self._task.names_outright(own):
            self._task.count(Skip.RISK_LEVEL)
            return None
        names, module = self._outer.inner(*own), self._cells.module
        return self._entries.begin(Subject(names, call.args, call.keywords, module, kind))

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> Leave | None:
        if args is None or not self._settings.dumps_apis:
            self._task.count(Skip.TRACED if runtime.tracer() else Skip.COMPILED)
            return None
        names = self._outer.inner(*self._both_names(f"Jit.{name}"))
        return self._entries.begin(Subject(names, args, kwargs, self._cells.module))

    def _begin_cell(self, cell: Cell, path: str, args: Any, kwargs: Any) -> Leave | None:
        if not (path and self._settings.tracks_modules and self._join()):
            return None
        stem = f"Cell.{path}.{type(cell).__name__}"
        number = self._task.number(stem)
        names = self._outer.inner(f"{stem}.forward.{number}", f"{stem}.backward.{number}")
        self._around.append((len(self._cells.running), names))
        if not self._settings.dumps_modules:
            return None
        self._parameters.watch(cell, stem)
        return self._entries.begin(Subject(names, args, kwargs, path, cell=cell))

    def _leave_cell(self, depth: int) -> None:
        super()._leave_cell(depth)
        while self._around and self._around[-1][0] > depth:
            self._around.pop()

    def _count_not_computing(self) -> None:
        if self._settings.dumps_apis:
            self._task.count(Skip.NOT_COMPUTING)

    @property
    def _outer(self) -> Names:
        return self._around[-1][1] if self._around else Names()

    def _both_names(self, name: str) -> tuple[str, str]:
        numbered = self._numbered(name)
        return f"{numbered}.forward", f"{numbered}.backward"

    def _end_step(self) -> None:
        self._parameters.forget()
        super()._end_step()
