"""The `free_benchmark` task in a PyTorch process.

The job's own call runs once, untouched. All that follows works on copies of its inputs.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from probe_agent import notices
from probe_agent.free_benchmark import settings, verdict
from probe_agent.free_benchmark.record import Dialect, Record
from probe_agent.free_benchmark.rehearsal import NotChecked, Rehearsal
from probe_agent.interruptions import pass_on_if_the_jobs
from probe_agent.pytorch import devices, process
from probe_agent.pytorch.api_names import api_name
from probe_agent.pytorch.labels import Labels
from probe_agent.pytorch.mode_stacks import FUNCTION_MODES
from probe_agent.pytorch.modes import Modes, unseen
from probe_agent.pytorch.perturbation_calls import Backward, Forward, attempt, computes, tensors_in
from probe_agent.pytorch.perturbation_tensors import TorchTensors
from probe_agent.pytorch.steps import StepWatcher, compiled_functions
from probe_proto import config

_DIALECT = Dialect("pert_mode", "symbol_flipping")
# Forward's inputs wait on the device for backward.
_MOST_HELD_BYTES = 2 << 30


def begin(config_section: config.Section, launched: bool, manual: bool) -> FreeBenchmark:
    """`manual` waits for `resume`, and counts only the steps that `step` ends."""
    return FreeBenchmark(settings.read(config_section), launched, manual)


class _ApiHook(Modes):
    """With no hook at the dispatcher, PyTorch takes the same paths as in a plain run."""

    def set(self, installed: bool) -> None:
        if installed != self.installed and not self._thread.in_api:
            self.installed = installed
            (FUNCTION_MODES.insert if installed else FUNCTION_MODES.remove)(self._function_mode)


class _Thread(threading.local):
    call: tuple[str, Forward] | None = None


class FreeBenchmark:
    """No method raises an error of ours."""

    def __init__(self, chosen: settings.Settings, launched: bool, manual: bool) -> None:
        self.active = False
        self._settings = chosen
        self._launched = launched
        self._paused = manual
        self._over = self._trains = False
        self._step = self._explicit_steps = self._held = 0
        self._home, self._pid = threading.get_ident(), os.getpid()
        self._thread = _Thread()
        self._record: Record | None = None
        self._tensors = TorchTensors()
        self._labels = Labels()
        self._hook = _ApiHook(self)
        self._watcher: StepWatcher | None = None
        atexit.register(self.close)
        with self._guard():
            if not manual:
                self._watcher = StepWatcher(self._on_training, self._in_training_loop, self.fail)

    def pause(self) -> None:
        with self._guard():
            self._paused = True

    def resume(self) -> None:
        with self._guard():
            self._paused = False

    def step(self) -> None:
        with self._guard():
            self._stop_watching()
            self._explicit_steps += 1
            if self._explicit_steps > self._step:  # Updates may have counted ahead.
                self._begin_step(self._explicit_steps)

    def close(self, withdrawn: bool = False) -> None:
        atexit.unregister(self.close)
        with self._guard():
            self._count_compiled()
            self._over = True
            record, self._record = self._record, None
            if record is not None and os.getpid() == self._pid:
                record.close()

    # What the hook reports.

    def before_api(self, function: Any, args: Any) -> None:
        if self._watcher is not None:
            self._watcher.before_api(function, args)

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        api = api_name(function, caller)
        if self._step not in self._settings.steps or not self._labels.enter_api(api):
            return False
        self._thread.call = None
        with self._checking():
            tensors = tensors_in([args, list(kwargs.values())])
            if tensors and computes(api) and self._has_stage(tensors) and self._join():
                call = self._labels.kernel(api)[0]
                if self._settings.selects(call):
                    named = self._settings.names(call)
                    self._thread.call = call, Forward(api, function, args, kwargs, named)
        return True

    def exit_api(self, returned: Sequence[object]) -> None:
        self._labels.exit_api()
        opened, self._thread.call = self._thread.call, None
        if opened is None or not returned:
            return
        call, forward = opened
        with self._checking():
            devices.wait_for(forward.places)
            if not (outputs := forward.finish(returned[0])):
                return
            if self._settings.fixes:
                self._fix(forward, outputs)
            elif self._settings.stage == "forward":
                self._judge(self._step, call, forward, outputs)
            else:
                self._await_gradients(call, forward, outputs)

    def backward(self) -> AbstractContextManager[None]:
        return self._labels.backward()

    def before_kernel(self, operator: Any, args: Any, kwargs: Any) -> None:
        """Part of the hook's protocol. No kernel is reported, since none is watched."""

    def fail(self, error: BaseException) -> None:
        pass_on_if_the_jobs(error)
        if not self._over:
            notices.say(f"the free benchmark is off, and the job goes on: {error!r}")
            if self._record is not None:
                self._record.stopped(repr(error))
        self.active, self._over = False, True

    # One call.

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            with unseen():
                yield
        except NotChecked as reason:
            if self._record is not None:
                self._record.not_checked(str(reason))
        except Exception as error:
            self.fail(error)

    def _has_stage(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._settings.stage == "forward" or (
            torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        )

    def _judge(self, step: int, call: str, rehearsal: Rehearsal, outputs: Sequence[Any]) -> None:
        mode, forward = self._settings.mode, self._settings.stage == "forward"
        with attempt("comparing its results failed"), torch.no_grad(), torch._C._DisableAutocast():
            findings = verdict.judge(mode, rehearsal, outputs, self._tensors, forward)
        if self._record is not None:
            self._record.judged(step, call, outputs, findings)

    def _fix(self, forward: Forward, outputs: Sequence[torch.Tensor]) -> None:
        """Overwriting the values keeps the job's graph, views and checkpoints as they are."""
        better = verdict.perturbed_result(self._settings.mode, forward, outputs, self._tensors)
        with attempt("its result cannot be replaced"):
            for output, values in zip(outputs, better, strict=True):
                assert values is not None
                output.data.copy_(values)
        if self._record is not None:
            self._record.fixed()

    def _await_gradients(self, call: str, forward: Forward, outputs: Sequence[Any]) -> None:
        nodes: dict[Any, dict[int, int]] = {}
        for position, output in enumerate(outputs):
            if output.grad_fn is not None:
                nodes.setdefault(output.grad_fn, {})[output.output_nr] = position
        size = sum(tensor.untyped_storage().nbytes() for tensor in forward.inputs)
        if nodes and self._held + size > _MOST_HELD_BYTES:
            with attempt("copying its inputs failed"):
                forward.park()
        else:
            self._held += size
            weakref.finalize(forward, self._release, size)
        for node, positions in nodes.items():
            node.register_prehook(
                partial(self._on_gradients, self._step, call, [forward], positions)
            )

    def _on_gradients(
        self, step: int, call: str, waiting: list[Forward], positions: dict[int, int], grads: Any
    ) -> None:
        """Only the first pass counts, so that the copies go even if the job keeps its graph."""
        if not waiting or self._record is None or self._over:
            return
        forward = waiting.pop()
        if arrived := {
            at: grads[slot] for slot, at in positions.items() if grads[slot] is not None
        }:
            with self._checking():
                devices.wait_for(forward.places)
                rehearsal = Backward(forward, arrived)
                self._judge(step, call, rehearsal, rehearsal.run(rehearsal.inputs))

    def _release(self, size: int) -> None:
        self._held -= size

    # The process and its steps.

    def _join(self) -> bool:
        """Become a rank, at the first call that computes."""
        if os.getpid() != self._pid or process.is_data_worker():
            self.active, self._over = False, True
        elif self._record is None and not (self._launched and process.is_undecided(self._trains)):
            rank = process.find_rank()
            if rank.number in self._settings.ranks:
                self._record = Record(self._settings, rank.number, _DIALECT)
            elif rank.certain:
                self.active, self._over = False, True
        return self._record is not None and not self._over

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Contain our own errors, and afterwards bring the hook in line with the state."""
        try:
            yield
        except Exception as error:
            self.fail(error)
        try:
            steps, watcher = self._settings.steps, self._watcher
            on_the_verge = watcher is not None and watcher.awaits_graph and self._step + 1 in steps
            wanted = self._step in steps or on_the_verge
            self.active = wanted and not (self._paused or self._over)
            if threading.get_ident() == self._home:
                self._hook.set(self.active)
            if self._over and not self._hook.installed:
                self._stop_watching()
        except Exception as error:
            self.fail(error)

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.remove()

    def _in_training_loop(self) -> bool:
        return threading.get_ident() == self._home and torch._C._current_autograd_node() is None

    def _on_training(self, step_begins: bool) -> None:
        with self._guard():
            self._trains = True
            if step_begins:
                self._begin_step(self._step + 1)

    def _begin_step(self, step: int) -> None:
        if self._settings.steps.ends_before(step):
            self.close()
        elif self._record is not None and self._step in self._settings.steps:
            self._count_compiled()
            self._record.save()
        self._step = step
        self._labels.begin_step()

    def _count_compiled(self) -> None:
        if self._step in self._settings.steps and compiled_functions() and self._join():
            assert self._record is not None
            for _ in range(compiled_functions()):
                self._record.not_checked("the calls inside a compiled function are not seen")
