"""The `free_benchmark` task in a MindSpore process.

When an operator fails, MindSpore drops the graph that it is recording. So a call inside a gradient
function is checked only after that function's backward pass.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from probe_agent.dump.function_traits import Risk
from probe_agent.free_benchmark import settings
from probe_agent.free_benchmark.adapter import HALVES, NotChecked
from probe_agent.free_benchmark.session import Dialect, Session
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
    """Passes each API call to the `Session`, on the job's main thread."""

    def __init__(self, file: config.Section, launched: bool, manual: bool) -> None:
        """Raises UsageError."""
        self._settings = settings.read(file, _MODES)
        self._deferred: deque[Callable[[], None]] = deque()
        self._awaits_backward = False
        session = Session(self._settings, HostTensors(), _DIALECT, runtime.find_rank)
        super().__init__(session, launched, manual)

    def pause(self) -> None:
        self._judge_deferred()
        super().pause()

    @contextmanager
    def backward(self) -> Iterator[None]:
        with super().backward():
            yield
        self._judge_deferred()

    def _begin_api(self, call: ApiCall) -> Leave | None:
        chosen = self._settings
        name = self._numbered(call.label)
        named = chosen.names(name) or catalog.public_name(call.api) in chosen.listed
        inputs = values.tensors_in([*call.args, *call.kwargs.values()])
        moves = call.api.kind.risk is Risk.ALL or call.api.name == "Tensor.__getitem__"
        if not (inputs and (named or (chosen.selects(name) and not moves))):
            return None
        if chosen.stage == "backward" and not runtime.records_gradients():
            return None
        runtime.wait()
        with self.task.checking(gradients.NotSeparable):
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
        with self.task.checking(gradients.NotSeparable):
            if self._settings.fixes:
                self._fix(name, forward, returned)
            elif ends is not None:
                self._await_gradients(name, forward, ends, forward.finish(returned[0]))
            elif outputs := forward.finish(returned[0]):
                own = copies_of(outputs) if forward.is_faithful else None
                self._hold(forward, own or ())
                self._deferred.append(partial(self.task.judge, self.task.step, name, forward, own))
        self._awaits_backward = self._awaits_backward or runtime.records_gradients()
        if not self._awaits_backward:
            self._judge_deferred()

    def _judge_deferred(self) -> None:
        if not (self._passes or runtime.executor.grad_flag()):
            self._awaits_backward = False
            while self._deferred:
                self._contain(self._deferred.popleft())

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> None:
        self.task.count_compiled()

    def _fix(self, name: str, forward: Forward, returned: list[Any]) -> None:
        if forward.mixed:
            raise NotChecked("mixed precision would lower its inputs again")
        if not any(copy.stored.dtype in HALVES for copy in forward.inputs):
            raise NotChecked("it has no 16-bit tensor to raise")
        if runtime.executor.grad_flag() and _FUSED.search(name):
            raise NotChecked("it may have no float32 kernel, and trying would end the training")
        if returned[0] is None or forward.writes_an_input():
            raise NotChecked("it writes an input, so it cannot run a second time")
        returned[0] = forward.in_float32(returned[0])
        self.task.count("fixed")

    def _await_gradients(
        self, name: str, forward: Forward, ends: gradients.Ends, outputs: Sequence[Any]
    ) -> None:
        self._hold(forward, ())
        step = self.task.step

        def defer(incoming: list[Tensor | None], outgoing: list[list[Tensor]]) -> None:
            arrived = {at: gradient for at, gradient in enumerate(incoming) if gradient is not None}
            wanted = {at for at, p in enumerate(outgoing) if p and "float" in p[0].dtype}
            if arrived and wanted:
                backward = Backward(forward, arrived, wanted)
                self._deferred.append(partial(self.task.judge, step, name, backward))

        ends.watch(outputs, True, self._passes, gradients.Receiver(defer))

    def _hold(self, forward: Forward, outputs: Sequence[Copy]) -> None:
        size = sum(len(copy.stored.data) for copy in (*forward.inputs, *outputs))
        if self.task.held_bytes and self.task.held_bytes + size > _MOST_HELD_BYTES:
            raise NotChecked("too many calls were waiting for the backward pass; narrow the list")
        self.task.hold(forward, size)

    def _end_step(self) -> None:
        self._judge_deferred()
        super()._end_step()
        while self._deferred:
            self._deferred.pop()
            self.task.count_not_checked("its step ended inside a gradient function")
