"""Reads each parameter's gradient as backward computes it, and again around the update."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import Point
from probe_agent.pytorch import compat
from probe_agent.pytorch.online.watch.models import Layer, Model
from probe_agent.pytorch.online.watch.passes import Reader
from probe_agent.pytorch.online.watch.tensors import TensorTrail, host_norm, readable


class _Gradient:
    """A parameter's hook, which runs before its gradient is accumulated and ranks mix it."""

    __torch_unserializable__ = True  # Or saving the tensor would warn.

    def __init__(self, reader: Reader, layer: Layer | None, name: str) -> None:
        self._reader, self._layer, self._name = reader, layer, name
        self._points: dict[int, Point] = {}

    def __call__(self, gradient: Any) -> None:
        if not compat.is_compiling():
            self._reader.run(plan.GRADIENTS, self._read, gradient)

    def _read(self, gradient: Any) -> None:
        trail = self._reader.backward_trail()
        if trail is None or (tensor := readable(gradient)) is None:
            return
        if (point := self._points.get(trail.parts)) is None:
            # It may be the first to show what went wrong anywhere since the last reading.
            around = self._layer.finest(trail.parts).output if self._layer else Point("", "", "")
            point = Point(
                "backward", around.module, "parameter_gradient", around.source, self._name
            )
            self._points[trail.parts] = point
        trail.add_norm(point, tensor)


class Parameters:
    """The hooks on the parameters, and their names.

    It holds no parameter, not even weakly: `torch.utils.swap_tensors` refuses one that is.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # By the id of a parameter's dictionary of hooks: a handle on it, and our hook.
        self._hooks: dict[int, tuple[Any, _Gradient]] = {}
        self._names: dict[int, tuple[str, str]] = {}  # By its id: its module, and its own.
        self._points: dict[tuple[int, str], Point] = {}
        self._are_in = False

    def find(self, models: Iterable[Model], others: Iterable[torch.Tensor] = ()) -> None:
        """Hook the parameters that have no hook yet. `others` are in no model."""
        self._hooks = {key: each for key, each in self._hooks.items() if each[0].hooks_dict_ref()}
        self._names, self._points = {}, {}
        for model in models:
            for layer, name, tensor in model.parameters(unsharded=True):
                self._names[id(tensor)] = layer.output.module, name
                self._hook(tensor, layer, name)
        for tensor in others:
            if tensor.requires_grad and id(tensor) not in self._names:
                self._hook(tensor, None, "")

    def set_hooks(self, wanted: bool) -> None:
        if wanted != self._are_in:
            self._are_in = wanted
            for handle, hook in self._hooks.values():
                if not wanted:
                    handle.remove()
                elif (hooks := handle.hooks_dict_ref()) is not None:
                    hooks[handle.id] = hook

    def read_gradients(self, trail: TensorTrail, optimizer: torch.optim.Optimizer) -> None:
        """Read them as the update gets them, which is after ranks have mixed them."""
        for parameter in of_optimizer(optimizer):
            if (tensor := readable(parameter.grad)) is not None:
                trail.add_norm(self._point(parameter, "backward", "reduced_gradient"), tensor)

    def read_values(self, trail: TensorTrail, optimizer: torch.optim.Optimizer) -> None:
        for parameter in of_optimizer(optimizer):
            if parameter.grad is not None and (tensor := readable(parameter)) is not None:
                trail.add_norm(self._point(parameter, "optimizer", "parameter"), tensor)

    def read_non_finite(self, trail: TensorTrail, models: Iterable[Model], phase: str) -> None:
        """Add the host's parameters that hold a NaN or an infinity."""
        for model in models:
            for layer, name, parameter in model.parameters():
                tensor = readable(parameter)
                if tensor is not None and tensor.is_cpu and not math.isfinite(host_norm(tensor)):
                    point = Point(phase, layer.output.module, "parameter", "", name)
                    trail.add_norm(point, tensor)

    def _point(self, parameter: torch.Tensor, phase: str, quantity: str) -> Point:
        if (point := self._points.get(key := (id(parameter), quantity))) is None:
            module, name = self._names.get(id(parameter), ("", ""))
            point = self._points[key] = Point(phase, module, quantity, "", name)
        return point

    def _hook(self, tensor: torch.Tensor, layer: Layer | None, name: str) -> None:
        # Megatron's kernels add to `main_grad` themselves, and hand autograd unwritten memory.
        if hasattr(tensor, "main_grad") or torch.nn.parameter.is_lazy(tensor):
            return
        if tensor.is_leaf and id(tensor._backward_hooks) not in self._hooks:
            hook = _Gradient(self._reader, layer, name)
            handle: Any = torch.Tensor.register_hook(tensor, hook)  # type: ignore[no-untyped-call]
            self._hooks[id(tensor._backward_hooks)] = handle, hook
            if not self._are_in:
                handle.remove()


def of_optimizer(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]
