"""Reads the loss and the gradients of each gradient function that MindSpore runs eagerly."""

import math
from collections.abc import Callable
from time import thread_time
from typing import Any

import numpy

from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.hooks.wrappers import registry
from probe_agent.online.gaps import Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import LOSS, SCALE, Point, Trail

_ON_A_DEVICE = "under MindSpore, a device's numbers cannot be read without a wait"
NOT_EAGER = "under MindSpore, only a gradient function that runs eagerly is read"


class GradientWatch:
    """The wrappers' listener. A gradient function returns its rank's own gradients."""

    def __init__(self, task: OnlineTask) -> None:
        self._task = task
        self._outputs: list[Any] = []
        self._scale: Any = None
        self._scales_loss = False  # Or only its gradient.

    def note_scale(self, scale: Any, scales_loss: bool) -> None:
        self._scale, self._scales_loss = scale, scales_loss

    def after_forward(self, outputs: Any) -> None:
        self._outputs = values.tensors_in(outputs)[:1]

    def after_backward(self, weights: Any, gradients: Any) -> None:
        task, outputs, self._outputs = self._task, self._outputs, []
        weights = values.tensors_in(weights)
        if not (weights and task.watches) or runtime.records_gradients():
            return
        if runtime.device_target() != "CPU":
            task.watch.obstacle = _ON_A_DEVICE
            return
        try:
            trail = Trail(task.step, task.parts_to_watch(plan.GRADIENTS))
            trail.has_backward = True
            runtime.wait()
            with registry.unseen():
                self._timed(plan.FIXED, lambda: self._read_loss(trail, outputs))
                if trail.parts & plan.GRADIENTS:
                    own = values.tensors_in(gradients)[-len(weights) :]
                    self._timed(plan.GRADIENTS, lambda: _read_gradients(trail, weights, own))
            task.watch.submit(trail)
        except Unreadable as reason:
            task.watch.obstacle = f"a loss or a gradient could not be read: {reason}"
        except Exception as error:
            task.stop_watch(error)
        self._scale = None

    def _timed(self, part: int, action: Callable[[], None]) -> None:
        began = thread_time()
        action()
        self._task.watch.plan.seconds[part] += thread_time() - began

    def _read_loss(self, trail: Trail, outputs: list[Any]) -> None:
        scale = None if self._scale is None else float(_array(self._scale).item())
        for output in outputs:
            if math.prod(output.shape) == 1:
                loss = float(_array(output).item()) / (scale if scale and self._scales_loss else 1)
                trail.entries.append((LOSS, output.dtype, loss, loss))
        if scale is not None:
            trail.entries.append((SCALE, None, scale, scale))


def _read_gradients(trail: Trail, weights: list[Any], gradients: list[Any]) -> None:
    for weight, gradient in zip(weights[::-1], gradients[::-1], strict=False):
        name, flat = str(getattr(weight, "name", "")), _array(gradient).reshape(-1)
        with numpy.errstate(all="ignore"):
            wide = flat.astype(numpy.float32) if flat.dtype == numpy.float16 else flat
            if (norm := float(numpy.linalg.norm(wide))) == math.inf:
                norm = float(numpy.abs(flat).max())
        point = Point("backward", name.rpartition(".")[0], "parameter_gradient", "", name)
        trail.entries.append((point, gradient.dtype, norm, norm))


def _array(tensor: Any) -> Any:
    return values.to_array(values.read(tensor))
