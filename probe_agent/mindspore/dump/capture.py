"""Runs a dump in a MindSpore process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mindspore

from probe_agent.dump import overflow
from probe_agent.dump.adapter import Call, Names
from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.function_traits import Kind
from probe_agent.dump.recorder import BackwardEntry, ParameterEntry
from probe_agent.dump.settings import DumpSettings
from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.dump.tensors import MindSporeTensors
from probe_agent.mindspore.hooks import catalog, cells, gradients
from probe_agent.mindspore.hooks.lifecycle import TaskObserver
from probe_agent.mindspore.hooks.wrappers import ApiCall, Cell, Leave
from probe_proto.call import MINDSPORE, Tensor


class DumpCapture(TaskObserver[Dumper]):
    """Passes the calls that the wrappers report, on the job's main thread, to a `Recorder`."""

    def __init__(self, settings: DumpSettings, launched: bool, manual: bool) -> None:
        dumper = Dumper(settings, MINDSPORE, mindspore.__version__, runtime.find_rank)
        self._settings = settings
        self._recorder = overflow.make_recorder(dumper, MindSporeTensors(dumper))
        self._enclosing: list[tuple[int, Names]] = []  # The named Cells that run, and their depths.
        self._parameters: dict[str, tuple[dict[str, Any], ParameterEntry]] = {}  # By Cell.
        super().__init__(dumper, launched, manual)

    def pause(self) -> None:
        super().pause()
        with self._guard():
            self._parameters = {}
            self.task.flush()

    @contextmanager
    def backward(self) -> Iterator[None]:
        with nullcontext() if self._passes else self._parameter_hooks(), super().backward():
            yield

    def _begin_api(self, call: ApiCall) -> Leave | None:
        if not self._settings.dumps_apis:
            return None
        names = self._recorder.name_api(call.label, self._outer, call.api.kind)
        return self._begin(names, call.args, call.keywords, call.api.kind)

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> Leave | None:
        if args is None or not self._settings.dumps_apis:
            self.task.count(Skip.TRACED if runtime.tracer() else Skip.COMPILED)
            return None
        return self._begin(self._recorder.name_api(f"Jit.{name}", self._outer, None), args, kwargs)

    def _begin_cell(self, cell: Cell, path: str, args: Any, kwargs: Any) -> Leave | None:
        if not (path and self._settings.tracks_modules and self._join()):
            return None
        stem = f"Cell.{path}.{type(cell).__name__}"
        names = self._recorder.name_module(stem, self._outer)
        self._enclosing.append((len(self._cells.running), names))
        if not self._settings.dumps_modules:
            return None
        if stem not in self._parameters and self._settings.dumps_parameter_gradients:
            trained = {name: p for name, p in _own_parameters(cell).items() if p.requires_grad}
            if trained:
                self._parameters[stem] = trained, ParameterEntry(self._recorder, stem)
        return self._begin(names, args, kwargs, cell=cell)

    def _begin(
        self,
        names: Names | None,
        args: Any,
        kwargs: Any,
        kind: Kind | None = None,
        cell: Cell | None = None,
    ) -> Leave | None:
        if names is None:
            return None
        call = _MindSporeCall(names, args, kwargs, kind, self._cells.module, self._passes)
        if (opened := self._recorder.begin(call)) is None:
            return None

        def leave(returned: list[Any]) -> None:
            parameters = _own_parameters(cell) if cell is not None and returned else None
            self._recorder.end(opened, returned, parameters)

        return leave

    @contextmanager
    def _parameter_hooks(self) -> Iterator[None]:
        """Hook the parameters for one pass only, since the compiler would compile the hooks."""
        # The Python method of the same name would make jitted functions compile again.
        base, handles = mindspore._c_expression.TensorPy, []
        watched = list(self._parameters.values())

        def attach() -> None:
            for parameters, entry in watched:
                for name, parameter in parameters.items():
                    add = partial(entry.add, parameters, name)
                    handles.append(base.register_hook(parameter, partial(self._on_gradient, add)))

        try:
            self._contain(attach)
            yield
        finally:
            for handle in handles:
                base.remove_hook(handle)
        for _, entry in watched:  # Some may have got no gradient.
            self._contain(entry.end)

    def _on_gradient(self, add: Callable[[Any], object], gradient: Any) -> None:
        if gradient is not None:
            self._contain(runtime.wait)
            self._contain(partial(add, gradient))

    def _leave_cell(self, depth: int) -> None:
        super()._leave_cell(depth)
        while self._enclosing and self._enclosing[-1][0] > depth:
            self._enclosing.pop()

    def _count_not_computing(self) -> None:
        if self._settings.dumps_apis:
            self.task.count(Skip.NOT_COMPUTING)

    @property
    def _outer(self) -> Names:
        return self._enclosing[-1][1] if self._enclosing else Names()

    def _end_step(self) -> None:
        self._parameters = {}
        super()._end_step()


@dataclass
class _MindSporeCall(Call):
    """A call of an API, a Cell or a jitted function."""

    has_out_keyword = False

    module: str
    passes: gradients.Passes
    _records_gradients: bool = field(default_factory=runtime.records_gradients)

    @property
    def operator(self) -> str:
        return catalog.plain_name(super().operator)

    def records_gradients(self) -> bool:
        return self._records_gradients

    def prepare(self, chosen: bool) -> tuple[dict[str, Any], bool]:
        runtime.wait()
        self.inputs = values.tensors_in([*self.args, *self.kwargs.values()])
        return {"module": self.module, "source": cells.source()}, bool(self.passes)

    def start(self, follows_backward: bool) -> None:
        if follows_backward:
            self._ends = gradients.Ends(self.inputs)

    def finish(self, result: Any) -> Sequence[Any] | None:
        runtime.wait()
        collective = self.kind and self.kind.collective
        return self.args if collective and not values.tensors_in(result) else None

    def why_unread(self, result: Any) -> str:
        collective = self.kind and self.kind.collective
        return "in flight" if collective and self.kwargs.get("async_op") else ""

    def watch_backward(self, outputs: Sequence[Any], entry: Callable[[], BackwardEntry]) -> bool:
        is_api, backward = self.kind is not None, entry()
        end = partial(_write_gradients, backward, is_api)
        receiver = gradients.Receiver(end, backward.begin, backward.repeat)
        try:
            self._ends.watch(values.tensors_in(outputs), is_api, self.passes, receiver)
        except gradients.NotSeparable:
            return False
        return True


def _write_gradients(
    entry: BackwardEntry, is_api: bool, incoming: list[Tensor | None], outgoing: list[list[Tensor]]
) -> None:
    sums = [values.total(parts) if parts else None for parts in outgoing]
    while not is_api and sums and sums[-1] is None:
        sums.pop()
    entry.expect(len(incoming), len(sums))
    for side, copies in (("input", incoming), ("output", sums)):
        for position, gradient in enumerate(copies):
            if gradient is not None:
                entry.add(side, position, gradient)
    entry.end()


def _own_parameters(cell: Cell) -> dict[str, Any]:
    return {name: parameter for name, parameter in cell._params.items() if parameter is not None}
