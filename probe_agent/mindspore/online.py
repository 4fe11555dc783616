"""Runs the online check in a MindSpore process. Each API call goes as a whole."""

import numbers
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import mindspore
import numpy

from probe_agent.dump.function_traits import Risk
from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.hooks import cells, gradients
from probe_agent.mindspore.hooks.lazy_start import LazyStart
from probe_agent.mindspore.hooks.lifecycle import Result, TaskObserver
from probe_agent.mindspore.hooks.wrappers import COMPILED, ApiCall, Leave, registry
from probe_agent.mindspore.watch import NOT_EAGER, GradientWatch
from probe_agent.online import gaps
from probe_agent.online.gaps import Unreadable
from probe_agent.online.scheduler import integer_in_signature
from probe_agent.online.task import OnlineTask
from probe_agent.runtime import job_errors
from probe_agent.runtime.job_errors import working_time
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.settings import Settings
from probe_proto.call import MINDSPORE, Call, Fate, Site, Symbol, Tensor, Value, leaves, map_leaves

# Forward's inputs wait in the job's memory for backward.
_MOST_HELD_BYTES = 2 << 30
_CALLS_PER_TICK = 32
# Their backward is replayed from what forward returned: a mask, or the softmax's sums.
_NEEDS_OUTPUTS = re.compile("dropout|attention", re.IGNORECASE)


class Capture(TaskObserver[OnlineTask]):
    """The observer that copies and sends the chosen API calls, on the training thread."""

    def __init__(self, settings: Settings, launched: bool = False, manual: bool = False) -> None:
        framework = f"{MINDSPORE} {mindspore.__version__}"
        task = OnlineTask(settings, framework, runtime.find_rank, self, self._follow_fork)
        task.has_steps = manual
        self._held = self._calls = 0
        self._filters = bool(settings.scope or settings.names)
        self._gradient_watch, task.watch.nothing_to_read = GradientWatch(task), NOT_EAGER
        super().__init__(task, launched, manual)

    def enter_api(self, call: ApiCall) -> Leave | None:
        self._calls += 1
        if self._calls % _CALLS_PER_TICK == 0:
            self._between_calls()
        return super().enter_api(call)

    def _between_calls(self) -> None:
        """Tick, but not in a backward pass, where a call could lose some of its gradients."""
        if self._passes:
            return
        if self.trains:
            self.task.note_model_work()
        if self.task.step_times_out() and not runtime.records_gradients():
            self._begin_timed_step()
        if self.task.tick():
            self.refresh_hooks()

    def backward(self) -> AbstractContextManager[None]:
        self.task.note_optimizer()  # One does not show before its first update.
        return super().backward()

    def _contain(self, action: Callable[[], Result]) -> Result | None:
        began = working_time()
        result = super()._contain(action)
        self.task.spend(working_time() - began)
        return result

    def _follow_fork(self) -> None:
        settings, state = self.task.settings, self.task.child_state

        def begin() -> None:
            try:
                child = Capture(settings, launched=True)
                child.task.child_state = state
            except Exception as error:
                job_errors.pass_on_if_the_jobs(error)
                gaps.leave_failure(settings, error)

        LazyStart(begin, launched=True)

    def _update_hooks(self) -> None:
        began, installed = working_time(), self._hooks.installed
        super()._update_hooks()
        if Lifecycle.current is self and registry.thread == threading.get_ident():
            may_resume = self.task.may_resume and not self.paused
            registry.resume_hook = self._between_calls if may_resume else None
            registry.on_unseen = None if self.task.over else self.task.note_unseen
            watches = self.task.watches and not self.paused
            registry.gradients = self._gradient_watch if watches else None
            registry.refresh()
        if installed != self._hooks.installed:
            self.task.spend_on_hooks(working_time() - began)

    def _begin_api(self, call: ApiCall) -> Leave | None:
        api = self._numbered(call.label)
        site = Site(self.task.step, api, False, self._cells.module)
        around = self._cells.names if self._filters else ()
        if not self.task.decide(site, around, partial(_signature, call), call.api.name):
            return None
        record = Call(call.api.name, replace(site, source=cells.source()), framework=MINDSPORE)
        try:
            if call.api.kind.collective:
                raise Unreadable("a collective cannot be replayed from one rank's data")
            runtime.wait()
            copies = _Copies()
            kwargs = {key: copies.of(value) for key, value in call.keywords.items()}
            args = copies.of(tuple(call.args))
            taken = replace(record, args=args, kwargs=kwargs, precision=_precision(call))
        except Unreadable as reason:
            return partial(self._send_unread, record, reason)
        inputs = values.tensors_in([*call.args, *call.keywords.values()])
        ends = gradients.Ends(inputs) if runtime.records_gradients() else None
        return partial(self._end_api, taken, inputs, call.api.kind.in_place, ends)

    def _end_api(
        self,
        taken: Call,
        inputs: list[Any],
        in_place: bool,
        ends: gradients.Ends | None,
        returned: list[Any],
    ) -> None:
        if not returned:
            return
        runtime.wait()
        copies, result, writes = _Copies(), returned[0], {}
        try:
            for at, (live, before) in enumerate(zip(inputs, taken.inputs, strict=True)):
                after = copies.of(live)
                if after.data != before.data or (in_place and not at and result is live):
                    writes[at] = after
            forward = replace(taken, result=copies.of(result), writes=writes)
        except Unreadable as reason:
            return self._send_unread(taken, reason, returned)
        if not writes and any(result is tensor for tensor in inputs):  # Such as a needless cast.
            return self.task.count(Fate.NOT_COMPUTING)
        self.task.send(forward)
        if ends is not None:
            outputs = inputs[:1] if result is None else values.tensors_in(result)
            kept = forward.result if _NEEDS_OUTPUTS.search(taken.operator) else None
            self._watch_backward(replace(taken, outputs=kept), ends, outputs)

    def _watch_backward(self, taken: Call, ends: gradients.Ends, outputs: list[Any]) -> None:
        """Send the backward once it has run. With no kernels to send, one left out gets a row."""
        taken = replace(taken, site=replace(taken.site, backward=True))
        held = leaves([taken.inputs, taken.outputs])
        size = sum(len(tensor.data) for tensor in held if isinstance(tensor, Tensor))
        if self._held + size > _MOST_HELD_BYTES:
            taken, size = _unread(taken, "too many inputs were waiting for their backward"), 0
        send = partial(self._send_backward, taken)
        self._held += size
        weakref.finalize(send, self._release, size)
        receiver = gradients.Receiver(send, repeat=partial(self.task.count, Fate.REPEAT))
        try:
            ends.watch(outputs, True, self._passes, receiver)
        except gradients.NotSeparable as reason:
            self.task.send(_unread(taken, str(reason)))

    def _send_backward(
        self, call: Call, incoming: list[Tensor | None], outgoing: list[list[Tensor]]
    ) -> None:
        call = replace(call, site=replace(call.site, step=self.task.step))
        if not call.unreadable:
            call = replace(call, incoming=list(incoming), result=[list(p) for p in outgoing])
        self.task.send(call)

    def _release(self, size: int) -> None:
        self._held -= size

    def _send_unread(self, call: Call, reason: Unreadable, returned: list[Any]) -> None:
        self.task.note_unreadable(reason)
        self.task.send(_unread(call, str(reason)))

    def _begin_jit(self, name: str, args: Any, kwargs: Any) -> None:
        self.task.count(Fate.COMPILED)
        if args is None:  # It is being traced, which no wrapper reports.
            self.task.note_gap(COMPILED)

    def _count_not_computing(self) -> None:
        self.task.count(Fate.NOT_COMPUTING)


class _Copies:
    """A call's values for the wire. A tensor that is passed twice is one tensor there too."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def of(self, value: object) -> Any:
        """Return `value` for the wire. Raises Unreadable."""
        return map_leaves(self._leaf, value)

    def _leaf(self, value: Any) -> Value:
        if values.is_tensor(value):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = values.read(value, storage=len(self._tensors))
            return self._tensors[id(value)]
        if isinstance(value, numpy.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | complex | str):
            return value
        if values.is_dtype(value):
            return Symbol("dtype", str(value).lower())
        if value is Ellipsis:
            return Symbol("ellipsis", "")
        if isinstance(value, slice):
            bounds = (value.start, value.stop, value.step)
            if all(bound is None or isinstance(bound, numbers.Integral) for bound in bounds):
                return Symbol("slice", ":".join("" if b is None else str(int(b)) for b in bounds))
        raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")


def _precision(call: ApiCall) -> dict[str, str]:
    """Return the dtype to which `amp` may lower a product unseen, as inside `addmm`."""
    hidden = call.primitive is None and call.api.kind.risk is Risk.CORE
    return {"autocast": runtime.amp_dtype()} if hidden and runtime.has_amp_strategy() else {}


def _unread(call: Call, reason: str) -> Call:
    return Call(call.operator, call.site, unreadable=reason[:500], framework=MINDSPORE)


def _signature(call: ApiCall) -> Hashable:
    parts: list[Hashable] = [call.api.name, differentiated := runtime.records_gradients()]

    def collect() -> None:
        for value in leaves([call.args, list(call.keywords.values())]):
            if values.is_tensor(value):
                layout = str(value.dtype), value.shape, value.is_contiguous()
                parts.append((layout, differentiated and values.requires_grad(value)))
            elif isinstance(value, bool | str | None) or values.is_dtype(value):
                parts.append(str(value))
            elif isinstance(value, int):
                parts.append(integer_in_signature(value))

    job_errors.wait(collect)  # Asking for a shape waits for the operator that makes it.
    return tuple(parts)
