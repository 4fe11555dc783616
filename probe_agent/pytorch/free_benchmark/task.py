"""The `free_benchmark` task in a PyTorch process."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from probe_agent.free_benchmark import settings, verdict
from probe_agent.free_benchmark.adapter import attempt
from probe_agent.free_benchmark.session import Dialect, Session
from probe_agent.pytorch import devices, distributed
from probe_agent.pytorch.free_benchmark.rerun import Backward, Forward, TorchTensors, computes
from probe_agent.pytorch.hooks.api_names import api_name
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.lifecycle import ModeLifecycle
from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_proto import config
from probe_proto.torch_values import tensors_in

_DIALECT = Dialect("pert_mode", "symbol_flipping")
# Forward's inputs wait on the device for backward.
_MOST_HELD_BYTES = 2 << 30


def begin(config_section: config.Section, launched: bool, manual: bool) -> FreeBenchmark:
    """Make the free benchmark this process's task. `manual` is as for `Lifecycle`."""
    return FreeBenchmark.begin(settings.read(config_section), launched, manual)


class _RunningCall(threading.local):
    call: tuple[str, Forward] | None = None


class FreeBenchmark(ModeLifecycle[Session]):
    """Passes each API call to the `Session`, on the job's thread or, in backward, on autograd's.

    With no hook on kernels, PyTorch takes the same paths as in a plain run.
    """

    def __init__(self, chosen: settings.BenchmarkSettings, launched: bool, manual: bool) -> None:
        self._settings = chosen
        self._running = _RunningCall()
        self._tensors = TorchTensors()
        self._labels = Labels()
        session = Session(chosen, self._tensors, _DIALECT, distributed.find_rank)
        super().__init__(session, Modes(self), launched, manual)

    # What the hook reports.

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        api = api_name(function, caller)
        if not self.task.wanted or not self._labels.enter_api(api):
            return False
        self._running.call = None
        with self._checking():
            tensors = tensors_in([args, list(kwargs.values())])
            if tensors and computes(api) and self._has_stage(tensors) and self._join():
                call = self._labels.kernel(api)[0]
                if self._settings.selects(call):
                    named = self._settings.names(call)
                    self._running.call = call, Forward(api, function, args, kwargs, named)
        return True

    def exit_api(self, returned: Sequence[object]) -> None:
        self._labels.exit_api()
        opened, self._running.call = self._running.call, None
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
                self.task.judge(self.task.step, call, forward, outputs)
            else:
                self._await_gradients(call, forward, outputs)

    def backward(self) -> AbstractContextManager[None]:
        return self._labels.backward()

    # One call.

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            with self.task.checking(devices.CannotWait), unseen():
                yield
        except Exception as error:
            self.fail(error)

    def _has_stage(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._settings.stage == "forward" or (
            torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        )

    def _fix(self, forward: Forward, outputs: Sequence[torch.Tensor]) -> None:
        """Overwrite the outputs' values, which leaves the job's graph, views and checkpoints."""
        better = verdict.perturbed_result(self._settings.mode, forward, outputs, self._tensors)
        with attempt("its result cannot be replaced"):
            for output, values in zip(outputs, better, strict=True):
                assert values is not None
                output.data.copy_(values)
        self.task.count("fixed")

    def _await_gradients(self, call: str, forward: Forward, outputs: Sequence[Any]) -> None:
        nodes: dict[Any, dict[int, int]] = {}
        for position, output in enumerate(outputs):
            if output.grad_fn is not None:
                nodes.setdefault(output.grad_fn, {})[output.output_nr] = position
        size = sum(tensor.untyped_storage().nbytes() for tensor in forward.inputs)
        if nodes and self.task.held_bytes + size > _MOST_HELD_BYTES:
            with attempt("copying its inputs failed"):
                forward.offload()
        else:
            self.task.hold(forward, size)
        for node, positions in nodes.items():
            node.register_prehook(
                partial(self._on_gradients, self.task.step, call, [forward], positions)
            )

    def _on_gradients(
        self, step: int, call: str, waiting: list[Forward], positions: dict[int, int], grads: Any
    ) -> None:
        """Judge the first pass only, so that the copies go even if the job keeps its graph."""
        if not waiting or not self.task.chosen:
            return
        forward = waiting.pop()
        if arrived := {
            at: grads[slot] for slot, at in positions.items() if grads[slot] is not None
        }:
            with self._checking():
                devices.wait_for(forward.places)
                self.task.judge(step, call, Backward(forward, arrived))

    def _end_step(self) -> None:
        for _ in range(self._unseen_functions()):
            self.task.count_compiled()
        self._labels.begin_step()
