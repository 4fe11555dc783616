"""Divides a model into blocks and finer modules, and finds its parameters."""

import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from probe_agent.online.watch import plan
from probe_agent.online.watch.trail import Point
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Places

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_FINER = {plan.BLOCKS: plan.CHILDREN, plan.CHILDREN: plan.LEAVES, plan.LEAVES: plan.LEAVES}
DEPTHS = plan.OUTPUTS | plan.BLOCKS | plan.CHILDREN | plan.LEAVES


class Layer(NamedTuple):
    """A module of a model, with the points that it stands for."""

    module: "weakref.ref[nn.Module]"
    part: int  # That reads it.
    outer: "Layer | None"
    output: Point
    input_gradient: Point
    # For a tensor that its own code has made, between the modules in it.
    intermediate: Point
    intermediate_gradient: Point

    def finest(self, parts: int) -> "Layer":
        """Return it, or the module around it at whose edges these parts read."""
        layer = self
        while layer.outer is not None and not layer.part & (parts | plan.BLOCKS):
            layer = layer.outer
        return layer


class Model:
    """A module that is called inside no other. It keeps no module and no tensor alive."""

    def __init__(self, root: nn.Module) -> None:
        self._paths = Places().paths_in(root)
        self.layers: dict[int, Layer] = {}
        self._half = _elements(root) / 2
        self._add(root, plan.OUTPUTS, None, is_item=False)
        self.root = self.layers[id(root)]
        self.input = Point("input", self.root.output.module, "input")
        self._by_depth: dict[int, dict[int, Layer]] = {}

    def read_by(self, parts: int) -> dict[int, Layer]:
        """Return the layers that these parts read, by their modules' ids."""
        if (layers := self._by_depth.get(depth := parts & DEPTHS)) is None:
            layers = {key: layer for key, layer in self.layers.items() if layer.part & depth}
            self._by_depth[depth] = layers
        return layers

    def has_changed(self) -> bool:
        """Return whether the job has added, wrapped or replaced a module since."""
        modules = [layer.module() for layer in self.layers.values()]
        known = {id(None), *self.layers}
        return not all(
            module is not None and known.issuperset(map(id, module._modules.values()))
            for module in modules
        )

    def count(self, part: int) -> int:
        return sum(layer.part == part for layer in self.layers.values())

    def parameters(self, unsharded: bool = False) -> Iterator[tuple[Layer, str, torch.Tensor]]:
        """Yield those that train. With `unsharded`, it is the ones that backward reaches."""
        seen = set()
        for layer in self.layers.values():
            if (module := layer.module()) is None:
                continue
            own: list[Any] = [(module, *item) for item in module._parameters.items()]
            for owner, name, tensor in compat.unsharded(module) + own if unsharded else own:
                if tensor is not None and tensor.requires_grad and id(tensor) not in seen:
                    seen.add(id(tensor))
                    path = self._paths.get(id(owner), "")
                    yield self.layers.get(id(owner), layer), f"{path}.{name}", tensor

    def _add(self, module: nn.Module, part: int, outer: Layer | None, is_item: bool) -> None:
        if id(module) in self.layers:
            return
        path, source = self._paths.get(id(module), ""), _source(module)
        layer = self.layers[id(module)] = Layer(
            weakref.ref(module),
            part,
            outer,
            Point("forward", path, "output", source),
            Point("backward", path, "input_gradient", source),
            Point("forward", path, "intermediate", source),
            Point("backward", path, "intermediate_gradient", source),
        )
        is_container = isinstance(module, _CONTAINERS)
        if outer is None or (part == plan.BLOCKS and self._holds_blocks(module, is_item)):
            inner = plan.BLOCKS
        else:
            inner = part if is_container and part != plan.BLOCKS else _FINER[part]
        # A list is never called, so its items are called by the module that has it.
        caller = outer if is_container and not isinstance(module, nn.Sequential) else layer
        for child in module._modules.values():
            if child is not None:
                self._add(child, inner, caller or layer, is_container)

    def _holds_blocks(self, module: nn.Module, is_item: bool) -> bool:
        """A block is an item of the model's list of layers, or a module beside that list."""
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return True
        has_list = any(isinstance(each, _CONTAINERS) for each in module.modules())
        return has_list and (not is_item or _elements(module) > self._half)


def _elements(module: nn.Module) -> int:
    weights = nn.Module.parameters(module)
    return sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))


def _source(module: nn.Module) -> str:
    """Return where its `forward` is, unless that is PyTorch's."""
    forward = getattr(type(module), "forward", None)
    while hasattr(forward, "__wrapped__"):
        forward = getattr(forward, "__wrapped__", None)
    code = getattr(forward, "__code__", None)
    if code is None or code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep):
        return ""
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
