"""Follows a job's passes, backward passes and updates, and has each read into a trail."""

import math
import sys
import weakref
from collections.abc import Callable
from time import thread_time
from typing import Any

import torch

from probe_agent.online.task import OnlineTask
from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import FACTOR, LOSS, SCALE
from probe_agent.pytorch import compat, distributed
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.watch.models import Model
from probe_agent.pytorch.online.watch.parameters import Parameters, of_optimizer
from probe_agent.pytorch.online.watch.passes import Pass
from probe_agent.pytorch.online.watch.tensors import TensorTrail, readable
from probe_agent.runtime.patches import Function, Patch

# A job may thaw or replace parameters, so they are looked for again after this many passes.
_BACKWARDS_PER_SEARCH = 128
# A trail of passes that no backward follows is ended here.
_MOST_ENTRIES = 4096
_COMPILED_AUTOGRAD = "compiled autograd would trace the hooks that read gradients"
_DisableTorchFunction, _DisableTorchDispatch = compat.DisableTorchFunction, compat.DisableDispatch


class WatchHooks:
    """`Capture` tells it of passes and updates. It has its own hooks on backward and on scalers."""

    def __init__(self, task: OnlineTask, update_has_ended_step: Callable[[], bool]) -> None:
        """`update_has_ended_step` says whether the next step is yet to be noticed."""
        self._task = task
        self._update_has_ended_step = update_has_ended_step
        self._models: dict[int, tuple[weakref.ref[Any], Model | None]] = {}
        self._parameters = Parameters(self)
        self._handles: list[Any] = []  # Of the open trail's hooks on the graph.
        self._last: TensorTrail | None = None
        self._backwards_to_search = 0
        self._in_backward = self._loss_is_read = self._is_on = False
        self._backward = Patch(torch.autograd, compat.BEFORE_BACKWARD, self._with_backward_hook)
        self._scalers: dict[type, Patch] = {}

    def set(self, on: bool) -> None:
        if on == self._is_on:
            return
        self._is_on = on
        if on:
            self._backward.apply()
            self._patch_scalers()
            return
        self._remove_gradient_hooks()
        for patch in (self._backward, *self._scalers.values()):
            patch.undo()
        self._scalers.clear()

    def run(self, part: int, action: Callable[..., None], *args: Any) -> None:
        if not self._is_on or (compat.in_compiled_function() and action != self._begin_backward):
            return
        began, watch = thread_time(), self._task.watch
        try:
            with _DisableTorchFunction(), _DisableTorchDispatch():
                action(*args)
        except Exception as error:
            self._task.stop_watch(error)
            self.set(False)
        seconds = thread_time() - began
        if isinstance(trail := watch.trail, TensorTrail) and trail.device_seconds:
            seconds, trail.device_seconds = seconds + trail.device_seconds, 0.0
        watch.plan.seconds[part] += seconds

    # Forward.

    def before_pass(self, module: torch.nn.Module) -> None:
        if self._is_on and (module._modules or module._parameters):
            self.run(plan.FIXED, self._begin_pass, module)

    def _begin_pass(self, module: torch.nn.Module) -> None:
        if not _runs_eagerly() or (model := self._model(module)) is None:
            return
        task = self._task
        if not torch.is_grad_enabled():
            if (parts := task.parts_to_watch(plan.OUTPUTS | plan.BLOCKS)) & plan.OUTPUTS:
                current.thread.watched_pass = Pass(self, model, TensorTrail(task.step, parts), None)
            return
        trail = task.watch.trail
        if trail is not None and (
            trail.has_backward
            or len(trail.entries) > _MOST_ENTRIES
            or not (task.has_steps or task.watch.judge.trains)
        ):
            task.watch.close_trail()
        trail = self._open_trail()
        if trail.parts & plan.OUTPUTS:
            current.thread.watched_pass = Pass(self, model, trail, self._handles)

    def end_pass(self, trail: TensorTrail) -> None:
        watch = self._task.watch
        if trail is not watch.trail and not torch.is_grad_enabled():
            watch.plan.seconds[plan.BLOCKS if trail.parts & plan.BLOCKS else plan.OUTPUTS] += (
                trail.device_seconds
            )
            watch.submit(trail)

    def _model(self, module: torch.nn.Module) -> Model | None:
        if (known := self._models.get(key := id(module))) is not None:
            return known[1]
        if getattr(module, "_is_replica", False):  # `DataParallel` makes them anew for each pass.
            return None
        has_weights = next(torch.nn.Module.parameters(module), None) is not None
        model, models = Model(module) if has_weights else None, self._models
        models[key] = weakref.ref(module, lambda _: models.pop(key, None)), model
        if model is not None:
            self._backwards_to_search = 0
            self._patch_scalers()
            blocks = sum(each.count(plan.BLOCKS) for each in self._known_models())
            for part in (plan.CHILDREN, plan.LEAVES) if blocks else ():
                modules = sum(each.count(part) for each in self._known_models())
                self._task.watch.plan.modules_per_block[part] = 2 * modules / blocks
        return model

    def _known_models(self) -> list[Model]:
        return [model for _, model in list(self._models.values()) if model is not None]

    def _open_trail(self) -> TensorTrail:
        task = self._task
        if not isinstance(trail := task.watch.trail, TensorTrail):
            step = task.step + self._update_has_ended_step()
            trail = task.watch.trail = TensorTrail(step, task.parts_to_watch(plan.BASIC))
            self._handles, self._loss_is_read = [], False
        return trail

    # Backward.

    def _with_backward_hook(self, original: Function) -> Function:
        def before_engine(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
            if not compat.is_compiling() and compat.current_graph_task() == -1:
                self._in_backward = False  # As under `torch.autograd.grad`.
                if sys._getframe(1).f_code.co_name == "backward":
                    self.run(plan.FIXED, self._begin_backward, outputs, gradients)
            return original(outputs, gradients, *args, **kwargs)

        return before_engine

    def _begin_backward(self, outputs: Any, gradients: Any) -> None:
        if not _runs_eagerly():
            return
        watch = self._task.watch
        if watch.trail is not None and watch.trail.has_backward and not self._loss_is_read:
            watch.close_trail()
        trail = self._open_trail()
        for output, gradient in zip(outputs, gradients, strict=False):
            if gradient is None and not self._loss_is_read and self._read_loss(trail, output):
                factor = compat.constant_factor(output)
                if factor is not None and factor.numel() == 1:
                    tensor = readable(factor.double() if factor.is_cpu else factor)
                    if tensor is not None:
                        trail.add_scalar(FACTOR, tensor)
        trail.has_backward, self._loss_is_read = True, False
        if compat.compiles_backward():
            trail.obstacle = _COMPILED_AUTOGRAD
            self._remove_gradient_hooks()
            return
        if self._backwards_to_search <= 0 and not compat.in_compiled_function():
            self._backwards_to_search = _BACKWARDS_PER_SEARCH
            self._parameters.find(self._known_models())
        self._backwards_to_search -= 1
        self._parameters.set_hooks(bool(trail.parts & plan.GRADIENTS))
        self._in_backward = True

    def backward_trail(self) -> TensorTrail | None:
        trail = self._task.watch.trail
        return trail if self._in_backward and isinstance(trail, TensorTrail) else None

    def _read_loss(self, trail: TensorTrail, loss: Any) -> bool:
        tensor = readable(loss)
        if tensor is None or tensor.numel() != 1 or not trail.add_scalar(LOSS, tensor):
            return False
        if not math.isfinite(trail.entries[-1][3]):  # A device's is not known yet.
            self._look_at_parameters(trail)
        return True

    def _look_at_parameters(self, trail: TensorTrail) -> None:
        """Read those that the last update has spoilt, if it was not read, or that came so."""
        last, watch = self._last, self._task.watch
        if (last and last.parts & plan.PARAMETERS) or watch.is_in_anomaly(trail.step):
            return
        # Only gradients that were read, and were finite, put the blame on the update.
        blamed = last is not None and last.step == trail.step - 1 and last.parts & plan.GRADIENTS
        found = TensorTrail(trail.step - bool(blamed), trail.parts)
        self._parameters.read_non_finite(
            found, self._known_models(), "optimizer" if blamed else "input"
        )
        if found.entries:
            found.entries[:0] = last.entries if last and blamed else ()
            watch.add_late(found)

    def _remove_gradient_hooks(self) -> None:
        self._parameters.set_hooks(False)
        while self._handles:
            self._handles.pop().remove()

    # Gradient scalers.

    def _patch_scalers(self) -> None:
        for scaler in compat.gradient_scalers():
            if "scale" in vars(scaler) and scaler not in self._scalers:
                self._scalers[scaler] = Patch(scaler, "scale", self._with_scale_hook)
                self._scalers[scaler].apply()

    def _with_scale_hook(self, original: Function) -> Function:
        def scale(scaler: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, outputs, *args, **kwargs)
            if not compat.is_compiling() and result is not outputs:
                self.run(plan.FIXED, self._read_scale, scaler, outputs)
            return result

        return scale

    def _read_scale(self, scaler: Any, loss: Any) -> None:
        if self._loss_is_read or not _runs_eagerly():  # A subclass has called its base.
            return
        if (trail := self._task.watch.trail) is not None and trail.has_backward:
            self._task.watch.close_trail()
        trail = self._open_trail()
        if (scale := readable(getattr(scaler, "_scale", None))) is not None:
            self._loss_is_read = self._read_loss(trail, loss)
            trail.add_scalar(SCALE, scale)

    # The update.

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        trail = self._task.watch.trail
        if trail is not None and trail.parts & plan.GRADIENTS and distributed.has_group():
            self.run(plan.GRADIENTS, self._parameters.read_gradients, trail, optimizer)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if compat.current_graph_task() != -1:  # An optimizer may run in a hook of backward.
            return
        trail = self._task.watch.trail
        if isinstance(trail, TensorTrail):
            self._last = trail
            if trail.parts & plan.PARAMETERS:
                self.run(plan.PARAMETERS, self._parameters.read_values, trail, optimizer)
        if not self._models and self._backwards_to_search == _BACKWARDS_PER_SEARCH - 1:
            self.run(plan.FIXED, self._parameters.find, (), of_optimizer(optimizer))


def _runs_eagerly() -> bool:
    """Whether the caller computes real values, and is not recomputing them for backward."""
    return not (
        compat.current_graph_task() != -1
        or compat.in_functorch_transform()
        or compat.tracing_state()
        or compat.in_compiler()
    )
