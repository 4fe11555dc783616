"""Reads what enters and leaves the modules of a forward pass, and later its gradients."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import Point
from probe_agent.pytorch import compat
from probe_agent.pytorch.online.watch.models import Layer, Model
from probe_agent.pytorch.online.watch.tensors import TensorTrail, readable

_MOST_TENSORS_OF_A_MODEL = 4  # Of its inputs, and of its outputs.
_DEEPEST_NESTING = 2
_COMPILED = "the model is compiled as a whole, so its blocks cannot be read"
_LOSS_GRADIENT = Point("backward", "", "input_gradient")


class Reader(Protocol):
    """What a pass needs of the hooks that began it."""

    def run(self, part: int, action: Callable[..., None], *args: Any) -> None:
        """Call `action` unseen, charge its time to the part, and contain its errors."""

    def backward_trail(self) -> TensorTrail | None:
        """Return the trail for the gradients of the running backward pass, if they are read."""

    def end_pass(self, trail: TensorTrail) -> None: ...


class _Gradient:
    """The hook that reads the gradient of one tensor, before the node that made it runs."""

    __slots__ = ("is_claimed", "number", "part", "point", "reader")

    def __init__(self, reader: Reader, part: int, point: Point, number: int) -> None:
        self.reader, self.part, self.point, self.number = reader, part, point, number
        self.is_claimed = False  # By the first module that takes the tensor.

    def __call__(self, gradients: Any) -> None:
        if not compat.is_compiling():
            self.reader.run(self.part, self._read, gradients[self.number])

    def _read(self, gradient: Any) -> None:
        trail = self.reader.backward_trail()
        if trail is not None and (tensor := readable(gradient)) is not None:
            trail.add_extremes(self.point, tensor)


class Pass:
    """One call of a model. `Module.__call__` tells it of the modules in `layers`."""

    def __init__(
        self, reader: Reader, model: Model, trail: TensorTrail, handles: list[Any] | None
    ) -> None:
        """The hooks for gradients go into `handles`. With None, there are none."""
        self.layers = model.read_by(trail.parts)
        self._reader = reader
        self._model = model
        self._trail = trail
        self._handles = handles if trail.parts & plan.BLOCKS else None
        self._has_blocks = False
        # By id: a tensor that was read, its version, its entry's index, and its gradient's hook.
        self._known: dict[int, tuple[weakref.ref[Any], int, int, _Gradient | None]] = {}

    def enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        layer = self.layers[id(module)]
        if layer.module() is module and not _is_compiled():
            self._reader.run(layer.part, self._read_inputs, layer, args, kwargs)

    def leave(self, module: torch.nn.Module, result: Any) -> None:
        layer = self.layers[id(module)]
        if layer.module() is module and not _is_compiled():
            self._reader.run(layer.part, self._read_outputs, layer, result)

    def _read_inputs(self, layer: Layer, args: Any, kwargs: Any) -> None:
        if (outer := layer.outer) is None:
            tensors = _first(_MOST_TENSORS_OF_A_MODEL, (*args, *kwargs.values()))
            for position, tensor in enumerate(tensors):
                self._read(layer, tensor, _at(self._model.input, position), layer.input_gradient)
            return
        for tensor in _first(1, args or tuple(kwargs.values())):
            known = self._find(tensor) or self._read(
                layer, tensor, outer.intermediate, layer.input_gradient
            )
            if known and (hook := known[3]) is not None and not hook.is_claimed:
                hook.point, hook.is_claimed = layer.input_gradient, True

    def _read_outputs(self, layer: Layer, result: Any) -> None:
        outer, trail = layer.outer, self._trail
        self._has_blocks |= outer is not None
        returned = []
        behind = outer.intermediate_gradient if outer else _LOSS_GRADIENT
        tensors = _first(1 if outer else _MOST_TENSORS_OF_A_MODEL, (result,))
        for position, tensor in enumerate(tensors):
            point = _at(layer.output, position)
            if (known := self._find(tensor)) is None:
                known = self._read(layer, tensor, point, behind)
            else:  # It passes on what a module inside it returned.
                if (hook := known[3]) is not None and not hook.is_claimed:
                    hook.point = behind if outer or not self._has_loss(result) else hook.point
                if outer is None:
                    known = (*known[:2], trail.repeat(known[2], point), known[3])
            if known and outer is None:
                returned.append(known[2])
        if outer is None:
            self._known.clear()
            if returned:
                trail.outputs.append(returned)
            if len(self.layers) > 1 and not self._has_blocks and compat.compiled_functions():
                trail.obstacle = _COMPILED
            self._reader.end_pass(trail)

    @staticmethod
    def _has_loss(result: Any) -> bool:
        return any(not tensor.dim() for tensor in _first(_MOST_TENSORS_OF_A_MODEL, (result,)))

    def _find(self, tensor: torch.Tensor) -> Any:
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor and known[1] == _version(tensor):
            return known
        return None

    def _read(self, layer: Layer, tensor: torch.Tensor, point: Point, behind: Point) -> Any:
        local, trail, hook = readable(tensor), self._trail, None
        if local is None or not trail.add_extremes(point, local):
            return None
        if self._handles is not None and (node := tensor.grad_fn) is not None:
            hook = _Gradient(self._reader, layer.part, behind, tensor.output_nr)
            self._handles.append(node.register_prehook(hook))
        known = weakref.ref(tensor), _version(tensor), len(trail.entries) - 1, hook
        self._known[id(tensor)] = known
        return known


def _at(point: Point, position: int) -> Point:
    return point._replace(position=position) if position else point


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _first(most: int, values: Any) -> list[torch.Tensor]:
    found = []
    for tensor in _floats_in(values, _DEEPEST_NESTING):
        found.append(tensor)
        if len(found) == most:
            break
    return found


def _floats_in(values: Any, depth: int) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype.is_floating_point:
                yield value
        elif not depth:
            continue
        elif isinstance(value, dict):  # Not by its own methods, which may compute.
            yield from _floats_in(dict.values(value), depth - 1)
        elif isinstance(value, tuple | list):
            yield from _floats_in(value[:_MOST_TENSORS_OF_A_MODEL], depth - 1)


def _is_compiled() -> bool:
    """An older compiler calls whole modules, on tensors that have no values."""
    return compat.in_compiled_function() or compat.in_compiler()
