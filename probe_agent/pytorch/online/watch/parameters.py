"""Reads the parameters, and their gradients before and after ranks mix them."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import Point
from probe_agent.pytorch import compat, distributed
from probe_agent.pytorch.online.watch.models import DEPTHS, Layer, Model
from probe_agent.pytorch.online.watch.passes import Reader
from probe_agent.pytorch.online.watch.tensors import TensorTrail, readable

_OWN, _REDUCED = "parameter_gradient", "reduced_gradient"


class _Hook:
    """A parameter's hook, which runs before its gradient is accumulated."""

    __torch_unserializable__ = True  # Or saving the tensor would warn.

    def __init__(self, parameters: "Parameters", reader: Reader, key: int) -> None:
        self._parameters, self._reader, self._key = parameters, reader, key

    def __call__(self, gradient: Any) -> None:
        if not compat.is_compiling():
            self._reader.run(plan.GRADIENTS, self._read, gradient)

    def _read(self, gradient: Any) -> None:
        trail = self._reader.backward_trail()
        if trail is not None and (tensor := readable(gradient)) is not None:
            trail.add_norms([self._parameters.point(self._key, _OWN, trail.parts)], [tensor])


class Parameters:
    """The parameters of a job's models and optimizers.

    Gradients are read together as backward ends, if they are this rank's own until then. Otherwise
    each parameter has a hook, which costs about twice as much.

    It holds no parameter, not even weakly: `torch.utils.swap_tensors` refuses one that is.
    """

    def __init__(self, reader: Reader) -> None:
        self.needs_hooks = False
        self._reader = reader
        self._models: list[Model] = []
        self._optimizers: dict[int, weakref.ref[torch.optim.Optimizer]] = {}
        # By the id of a parameter's dictionary of hooks: a handle on it, and our hook.
        self._hooks: dict[int, tuple[Any, _Hook]] = {}
        self._names: dict[int, tuple[Layer, str]] = {}  # By the parameter's id.
        self._points: dict[tuple[int, str, int], Point] = {}
        self._are_in = False

    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether it is new."""
        if (key := id(optimizer)) in (known := self._optimizers):
            return False
        known[key] = weakref.ref(optimizer, lambda _: known.pop(key, None))
        return True

    def find(self, models: list[Model]) -> None:
        """Learn their names, and hook those that need it."""
        self._models, self._names, self._points = models, {}, {}
        self._hooks = {key: each for key, each in self._hooks.items() if each[0].hooks_dict_ref()}
        if distributed.has_group() and not (models and all(map(_mixes_after_backward, models))):
            self.needs_hooks = True
        for model in models:
            for layer, name, tensor in model.parameters(unsharded=True):
                self._names[id(tensor)] = layer, name
                self._hook(tensor)
        for tensor in () if models else self._optimized():
            self._hook(tensor)

    def set_hooks(self, wanted: bool) -> None:
        if wanted != self._are_in:
            self._are_in = wanted
            for handle, hook in self._hooks.values():
                if not wanted:
                    handle.remove()
                elif (hooks := handle.hooks_dict_ref()) is not None:
                    hooks[handle.id] = hook

    def read_own_gradients(self, trail: TensorTrail) -> bool:
        """Read what has accumulated, last layer first. Return whether there was any gradient."""
        # One that no optimizer clears would keep an overflow for ever.
        names, parameters = self._names, self._optimized()
        if self._models:
            parameters = [each for each in parameters if id(each) in names] or [
                tensor for model in self._models for _, _, tensor in model.parameters()
            ]
        trail.accumulates = True
        return self._read(trail, _OWN, [(each, each.grad) for each in reversed(parameters)])

    def read_reduced_gradients(self, trail: TensorTrail, optimizer: torch.optim.Optimizer) -> None:
        self._read(trail, _REDUCED, [(each, each.grad) for each in _of_optimizer(optimizer)])

    def read_values(self, trail: TensorTrail, optimizer: torch.optim.Optimizer) -> None:
        updated = [(each, each) for each in _of_optimizer(optimizer) if each.grad is not None]
        self._read(trail, "parameter", updated)

    def read_non_finite(self, trail: TensorTrail, models: Iterable[Model], phase: str) -> None:
        """Add the host's parameters that hold a NaN or an infinity."""
        for model in models:
            for layer, name, parameter in model.parameters():
                if (tensor := readable(parameter)) is not None and tensor.is_cpu:
                    point = Point(phase, layer.output.module, "parameter", "", name)
                    trail.add_norms([point], [tensor])
                    if math.isfinite(trail.entries[-1][3]):
                        trail.entries.pop()

    def point(self, parameter: int, quantity: str, parts: int) -> Point:
        if (point := self._points.get(key := (parameter, quantity, parts & DEPTHS))) is None:
            layer, name = self._names.get(parameter, (None, ""))
            # A gradient may be the first to show what went wrong anywhere since the last reading.
            if layer is not None and quantity == _OWN:
                layer = layer.finest(parts)
            phase = "optimizer" if quantity == "parameter" else "backward"
            point = Point(phase, layer.output.module if layer else "", quantity, "", name)
            self._points[key] = point
        return point

    def _read(self, trail: TensorTrail, quantity: str, pairs: list[tuple[Any, Any]]) -> bool:
        points, tensors = [], []
        for parameter, value in pairs:
            if value is not None and (tensor := readable(value)) is not None:
                points.append(self.point(id(parameter), quantity, trail.parts))
                tensors.append(tensor)
        trail.add_norms(points, tensors)
        return bool(tensors)

    def _optimized(self) -> list[torch.Tensor]:
        optimizers = filter(None, [each() for each in list(self._optimizers.values())])
        return [parameter for each in optimizers for parameter in _of_optimizer(each)]

    def _hook(self, tensor: torch.Tensor) -> None:
        if not (self.needs_hooks and tensor.requires_grad and tensor.is_leaf):
            return
        # Megatron's kernels add to `main_grad` themselves, and hand autograd unwritten memory.
        if hasattr(tensor, "main_grad") or torch.nn.parameter.is_lazy(tensor):
            return
        if id(tensor._backward_hooks) not in self._hooks:
            hook = _Hook(self, self._reader, id(tensor))
            handle: Any = torch.Tensor.register_hook(tensor, hook)  # type: ignore[no-untyped-call]
            self._hooks[id(tensor._backward_hooks)] = handle, hook
            if not self._are_in:
                handle.remove()


def _of_optimizer(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _mixes_after_backward(model: Model) -> bool:
    """DDP sums copies, and writes them back in a callback that comes after ours."""
    module = model.root.module()
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return is_ddp and not getattr(module, "gradient_as_bucket_view", True)
