"""Follows a job's passes, backward passes and updates, and has each read into a trail."""

import math
import sys
import weakref
from collections.abc import Callable
from functools import cache
from time import thread_time
from typing import Any

import torch

from probe_agent.online.task import OnlineTask
from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import FACTOR, LOSS, SCALE
from probe_agent.pytorch import compat, distributed
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.watch.models import Model
from probe_agent.pytorch.online.watch.parameters import Parameters
from probe_agent.pytorch.online.watch.passes import Pass
from probe_agent.pytorch.online.watch.tensors import TensorTrail, readable
from probe_agent.runtime.patches import Function, Patch

# A job may thaw or replace parameters, so they are looked for again after this many passes.
_BACKWARDS_PER_SEARCH = 128
# A trail of passes that no backward follows is ended here.
_MOST_ENTRIES = 4096
_COMPILED_AUTOGRAD = "compiled autograd would trace the hooks that read gradients"
_DisableTorchFunction, _DisableDispatch = compat.DisableTorchFunction, compat.DisableDispatch


class WatchHooks:
    """`Capture` tells it of passes and updates. It has its own hooks on backward and on scalers."""

    def __init__(self, task: OnlineTask, update_has_ended_step: Callable[[], bool]) -> None:
        """`update_has_ended_step` says whether the next step is yet to be noticed."""
        self._task = task
        self._watch = task.watch
        self._update_has_ended_step = update_has_ended_step
        self._models: dict[int, tuple[weakref.ref[Any], Model | None]] = {}
        self._parameters = Parameters(self)
        self._handles: list[Any] = []  # Of the open trail's hooks on the graph.
        self._updated: TensorTrail | None = None  # The last that an update followed.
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
        if not self._is_on:
            return
        began, watch = thread_time(), self._watch
        try:
            with _DisableTorchFunction(), _DisableDispatch():
                if compat.in_compiled_function():
                    _call_without_dynamo()(action, *args)
                else:
                    action(*args)
        except Exception as error:
            self._task.stop_watch(error)
            self.set(False)
        watch.plan.seconds[part] += thread_time() - began + TensorTrail.take_device_seconds()

    # Forward.

    def before_pass(self, module: torch.nn.Module) -> None:
        """Each outermost module's call comes here, so one that is not read must cost little."""
        if not (self._is_on and (module._modules or module._parameters) and _runs_eagerly()):
            return
        if (key := id(module)) not in self._models and not compat.in_compiled_function():
            self.run(plan.FIXED, self._learn, module)
        if (model := self._models.get(key, (None, None))[1]) is None:
            return
        task, watch = self._task, self._watch
        if not torch.is_grad_enabled():
            if (parts := task.parts_to_watch(plan.OUTPUTS | plan.BLOCKS)) & plan.OUTPUTS:
                current.thread.watched_pass = Pass(self, model, TensorTrail(task.step, parts), None)
            return
        if (trail := watch.trail) is not None and (
            trail.has_backward
            or len(trail.entries) > _MOST_ENTRIES
            or not (task.has_steps or watch.judge.trains)
        ):
            self.run(plan.FIXED, watch.close_trail)
        if (trail := self._open_trail()).parts & plan.OUTPUTS:
            current.thread.watched_pass = Pass(self, model, trail, self._handles)

    def end_pass(self, trail: TensorTrail) -> None:
        if not trail.is_for_training:
            self._watch.submit(trail)

    def _learn(self, module: torch.nn.Module) -> None:
        if getattr(module, "_is_replica", False):  # `DataParallel` makes them anew for each pass.
            return
        has_weights = next(torch.nn.Module.parameters(module), None) is not None
        model, models, key = Model(module) if has_weights else None, self._models, id(module)
        models[key] = weakref.ref(module, lambda _: models.pop(key, None)), model
        if model is not None:
            self._backwards_to_search = 0
            self._patch_scalers()
            blocks = sum(each.count(plan.BLOCKS) for each in self._known_models())
            for part in (plan.CHILDREN, plan.LEAVES) if blocks else ():
                modules = sum(each.count(part) for each in self._known_models())
                self._watch.plan.tensors_per_block[part] = 2 * modules / blocks

    def _known_models(self) -> list[Model]:
        return [model for _, model in list(self._models.values()) if model is not None]

    def _forget_changed_models(self) -> None:
        for key, (_, model) in list(self._models.items()):
            if model is not None and model.has_changed():
                self._models.pop(key, None)

    def _open_trail(self) -> TensorTrail:
        if not isinstance(trail := self._watch.trail, TensorTrail):
            task = self._task
            step, parts = task.step + self._update_has_ended_step(), task.parts_to_watch(plan.BASIC)
            trail = self._watch.trail = TensorTrail(step, parts, is_for_training=True)
            self._handles, self._loss_is_read = [], False
        return trail

    # Backward.

    def _with_backward_hook(self, original: Function) -> Function:
        def before_engine(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
            if not compat.is_compiling() and compat.current_graph_task() == -1:
                self._in_backward = False  # As under `torch.autograd.grad`.
                if sys._getframe(1).f_code.co_name == "backward" and _runs_eagerly():
                    self.run(plan.FIXED, self._begin_backward, outputs, gradients)
            return original(outputs, gradients, *args, **kwargs)

        return before_engine

    def _begin_backward(self, outputs: Any, gradients: Any) -> None:
        if not self._loss_is_read and (trail := self._watch.trail) and trail.has_backward:
            self._watch.close_trail()
        trail = self._open_trail()
        for output, gradient in zip(outputs, gradients, strict=False):
            if gradient is None and not self._loss_is_read and self._read_loss(trail, output):
                factor = compat.constant_factor(output)
                if factor is not None and factor.numel() == 1:
                    trail.add_scalar(FACTOR, factor)
        trail.has_backward, self._loss_is_read = True, False
        if trail.parts & (plan.GRADIENTS | plan.BLOCKS) and compat.compiles_backward():
            trail.obstacle = _COMPILED_AUTOGRAD
            self._remove_gradient_hooks()
            return
        self._in_backward, parameters = True, self._parameters
        if not trail.parts & plan.GRADIENTS:
            parameters.set_hooks(False)
            return
        if self._backwards_to_search <= 0:
            self._backwards_to_search = _BACKWARDS_PER_SEARCH
            parameters.find(self._known_models())
            self._forget_changed_models()
        self._backwards_to_search -= 1
        parameters.set_hooks(parameters.needs_hooks)
        node = getattr(outputs[0], "grad_fn", None) if outputs else None
        if node and not parameters.needs_hooks:
            self._handles.append(node.register_prehook(self._await_gradients))

    def _await_gradients(self, _: object) -> None:
        if (trail := self.backward_trail()) is not None:
            compat.after_backward(lambda: self.run(plan.GRADIENTS, self._read_gradients, trail))

    def _read_gradients(self, trail: TensorTrail) -> None:
        # Hooks of the job's may have taken them away. A job with no module shows its own later.
        if not (trail.accumulates or self._parameters.read_own_gradients(trail)) and self._models:
            self._parameters.needs_hooks, self._backwards_to_search = True, 0

    def backward_trail(self) -> TensorTrail | None:
        trail = self._watch.trail
        return trail if self._in_backward and isinstance(trail, TensorTrail) else None

    def _read_loss(self, trail: TensorTrail, loss: Any) -> bool:
        tensor = readable(loss)
        if tensor is None or tensor.numel() != 1 or not trail.add_scalar(LOSS, tensor):
            return False
        if not math.isfinite(trail.entries[-1][3]):  # A device's is not known yet.
            self._look_closer(trail)
        return True

    def _look_closer(self, trail: TensorTrail) -> None:
        """Find the parameters that were not finite before this pass, unless they were just read."""
        last = self._updated
        if (last and last.parts & plan.UPDATE) or self._watch.is_in_anomaly(trail.step):
            return
        # The update is to blame only if the gradients that it got are known to have been finite.
        blamed = bool(last and last.step == trail.step - 1 and last.parts & plan.GRADIENTS)
        blamed &= not distributed.has_group()
        found = TensorTrail(trail.step - blamed, trail.parts)
        phase = "optimizer" if blamed else "input"
        self._parameters.read_non_finite(found, self._known_models(), phase)
        if found.entries:
            found.entries[:0] = last.entries if last and blamed else ()
            self._watch.add_late(found)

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
            if not compat.is_compiling() and result is not outputs and _runs_eagerly():
                self.run(plan.FIXED, self._read_scale, scaler, outputs)
            return result

        return scale

    def _read_scale(self, scaler: Any, loss: Any) -> None:
        if self._loss_is_read:  # A subclass has called its base.
            return
        if (trail := self._watch.trail) is not None and trail.has_backward:
            self._watch.close_trail()
        trail = self._open_trail()
        if (scale := readable(getattr(scaler, "_scale", None))) is not None:
            self._loss_is_read = self._read_loss(trail, loss)
            trail.add_scalar(SCALE, scale)

    # The update.

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if (trail := self._trail_of_update()) is not None and distributed.has_group():
            self.run(plan.UPDATE, self._parameters.read_reduced_gradients, trail, optimizer)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._parameters.note_optimizer(optimizer):
            self._backwards_to_search = 0
        if (trail := self._trail_of_update()) is not None:
            self.run(plan.UPDATE, self._parameters.read_values, trail, optimizer)

    def _trail_of_update(self) -> TensorTrail | None:
        """Return the trail, if it reads the update. An optimizer may also run inside backward."""
        trail = self._watch.trail
        if not isinstance(trail, TensorTrail) or compat.current_graph_task() != -1:
            return None
        self._updated, trail.has_update = trail, True
        return trail if trail.parts & plan.UPDATE else None


@cache
def _call_without_dynamo() -> Function:
    function: Function = compat.disable_dynamo(lambda action, *args: action(*args))
    return function


def _runs_eagerly() -> bool:
    """Whether the caller computes real values, and is not recomputing them for backward."""
    return not (
        compat.current_graph_task() != -1
        or compat.in_functorch_transform()
        or compat.tracing_state()
        or compat.in_compiler()
    )
