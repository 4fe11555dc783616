"""The `free_benchmark` task in a MindSpore process.

The job's own call runs once, untouched. All that follows works on copies of its inputs. When
an operator fails, MindSpore drops the graph that it is recording. So a call inside a gradient
function is checked only after that function's backward pass.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy

from probe_agent.dump.kinds import Risk
from probe_agent.free_benchmark import settings, verdict
from probe_agent.free_benchmark.record import Dialect
from probe_agent.free_benchmark.rerun import NotChecked, Rerun, attempt
from probe_agent.free_benchmark.session import Session
from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.free_benchmark.rerun import (
    Backward,
    Copy,
    Forward,
    HostTensors,
    copies_of,
)
from probe_agent.mindspore.hooks import catalog, gradients
from probe_agent.mindspore.hooks.lifecycle import TaskObserver
from probe_agent.mindspore.hooks.wrappers import ApiCall, Leave
from probe_proto import config
from probe_proto.call import Tensor

_DIALECT = Dialect("pert_type", "7.0")
_MODES = [mode for mode in settings.MODES if mode != "to_cpu"]
# On an NPU, these may have kernels only for 16 bits.
_FUSED = re.compile(r"attention|quant|grouped|moe|fused|ffn|rotary|swiglu|indexer", re.IGNORECASE)
# Copies wait on the host for the backward pass.
_MOST_HELD_BYTES = 8 << 30


class FreeBenchmark(TaskObserver[Session]):
    def __init__(self, file: config.Section, launched: bool, manual: bool) -> None:
        """Raises UsageError."""
        self._settings = settings.read(file, _MODES)
        self._tensors = HostTensors()
        self._held = 0
        self._due: deque[Callable[[], None]] = deque()
        self._graph_waits = False
        super().__init__(Session(self._settings, _DIALECT, runtime.find_rank), launched, manual)

    def pause(self) -> None:
        self._catch_up()
        super().pause()

    @contextmanager
    def backward(self) -> Iterator[None]:
        with super().backward():
            yield
        self._catch_up()

    def _begin_api(self, call: ApiCall) -> Leave | None:
        chosen = self._settings
        name = self._numbered(call.label)
        named = chosen.names(name) or catalog.public_name(call.api) in chosen.parts
        inputs = values.tensors_in([*call.args, *call.kwargs.values()])
        moves = call.api.kind.risk is Risk.ALL or call.api.name == "Tensor.__getitem__"
        if not (self._task.record and inputs and (named or (chosen.selects(name) and not moves))):
            return None
        if chosen.stage == "backward" and not runtime.records_gradients():
            return None
        runtime.wait()
        with self._checking():
            ends = gradients.Ends(inputs) if chosen.stage == "backward" else None
            mixed = self._cells.cast_inputs or runtime.has_amp_strategy()
            return partial(self._end_api, name, Forward(call, named, mixed), ends)
        return None

    def _end_api(
        self, name: str, forward: Forward, ends: gradients.Ends | None, returned: list[Any]
    ) -> None:
        if not returned:
            return
        runtime.wait()
        with self._checking():
            if self._settings.fixes:
                self._fix(name, forward, returned)
            elif ends is not None:
                self._await_gradients(name, forward, ends, forward.finish(returned[0]))
            elif outputs := forward.finish(returned[0]):
                own = copies_of(outputs) if forward.is_faithful else None
                self._hold(forward, own or ())
                self._due.append(partial(self._judge, self._task.step, name, forward, own))
        self._graph_waits = self._graph_waits or runtime.records_gradients()
        if not self._graph_waits:
            self._catch_up()

    def _catch_up(self) -> None:
        if not (self._passes or runtime.executor.grad_flag()):
            self._graph_waits = False
            while self._due:
                self._contain(self._due.popleft())

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> None:
        if record := self._task.record:
            record.not_checked("the calls inside a compiled function are not seen")

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except (NotChecked, gradients.NotSeparable) as reason:
            if record := self._task.record:
                record.not_checked(str(reason))

    def _judge(self, step: int, name: str, call: Rerun, outputs: Sequence[Any] | None) -> None:
        """Without the job's `outputs`, a first run on the copies gives them."""
        mode, forward = self._settings.mode, self._settings.stage == "forward"
        with (
            self._checking(),
            attempt("comparing its results failed"),
            numpy.errstate(all="ignore"),
        ):
            outputs = call.run(call.inputs) if outputs is None else outputs
            findings = verdict.judge(mode, call, outputs, self._tensors, forward)
            if record := self._task.record:
                record.judged(step, name, outputs, findings)

    def _fix(self, name: str, forward: Forward, returned: list[Any]) -> None:
        if forward.mixed:
            raise NotChecked("mixed precision would lower its inputs again")
        if not any(copy.stored.dtype in ("float16", "bfloat16") for copy in forward.inputs):
            raise NotChecked("it has no 16-bit tensor to raise")
        if runtime.executor.grad_flag() and _FUSED.search(name):
            raise NotChecked("it may have no float32 kernel, and trying would end the training")
        if returned[0] is None or forward.writes_an_input():
            raise NotChecked("it writes an input, so it cannot run a second time")
        returned[0] = forward.in_float32(returned[0])
        if record := self._task.record:
            record.fixed()

    def _await_gradients(
        self, name: str, forward: Forward, ends: gradients.Ends, outputs: Sequence[Any]
    ) -> None:
        self._hold(forward, ())
        judge = partial(self._judge, self._task.step, name)
        receiver = _Arrival(forward, lambda call: self._due.append(partial(judge, call, None)))
        ends.watch(outputs, True, self._passes, receiver)

    def _hold(self, forward: Forward, outputs: Sequence[Copy]) -> None:
        size = sum(len(copy.stored.data) for copy in (*forward.inputs, *outputs))
        if self._held and self._held + size > _MOST_HELD_BYTES:
            raise NotChecked("too many calls were waiting for the backward pass; narrow the list")
        self._held += size
        weakref.finalize(forward, self._release, size)

    def _release(self, size: int) -> None:
        self._held -= size

    def _end_step(self) -> None:
        self._catch_up()
        super()._end_step()
        while self._due and (record := self._task.record):
            self._due.pop()
            record.not_checked("its step ended inside a gradient function")


class _Arrival:
    """Implements `gradients.Receiver`. The copies go after the first pass."""

    def __init__(self, forward: Forward, deliver: Callable[[Backward], None]) -> None:
        self._waiting = [forward]
        self._deliver = deliver

    def begin(self) -> bool:
        return True

    def repeat(self) -> None:
        """Only the first pass counts."""

    def end(self, incoming: list[Tensor | None], outgoing: list[list[Tensor]]) -> None:
        forward = self._waiting.pop()
        arrived = {at: gradient for at, gradient in enumerate(incoming) if gradient is not None}
        wanted = {at for at, parts in enumerate(outgoing) if parts and "float" in parts[0].dtype}
        if arrived and wanted:
            self._deliver(Backward(forward, arrived, wanted))
